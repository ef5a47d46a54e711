"""Fit a `KernelDynamics` to a log's rows."""

import itertools
from typing import Any, NamedTuple

import numpy as np
import scipy
from jaxtyping import Bool, Float, Int

from pkjax._src.core.dataframes import get_category_groups
from pkjax._src.core.precision import jit_highest_precision, run_in_float64
from pkjax._src.core.pytree import take_rows
from pkjax._src.core.rows import find_unique_rows, pad_with_copies
from pkjax._src.core.validation import AnyArray
from pkjax._src.dynamics.base import get_log_fields
from pkjax._src.dynamics.gaussian_process import CENTER_COUNT, Cauchy, ProcessFit, fit_process, select_centers
from pkjax._src.dynamics.kernel_model import (
    DRAW_COUNT,
    PAIR_COLUMNS,
    STEP_COLUMNS,
    TREE_COUNT,
    EncodedKernel,
    InputEncoder,
    KernelDynamics,
    Predictor,
    build_split_features,
    evaluate_processes,
)
from pkjax._src.dynamics.residual_trees import NODE_COUNT, Tree, TreeData, grow_tree
from pkjax._src.dynamics.support import fit_support
from pkjax._src.dynamics.training_rows import TrainingRows, encode_action_features, extend_history
from pkjax._src.kernels.base import Kernel
from pkjax._src.kernels.binding import bind_and_check_kernel
from pkjax._src.kernels.lengthscales import compute_weighted_std
from pkjax._src.measures import make_uniform_weights

MAX_INPUT_COLUMNS = 256
_MAX_ROUNDED_STATES = 4096
# The residuals that each tree keeps as its noise, and the rows on which a draw's mean in a leaf is measured.
_NOISE_ROWS, _LEAF_MEAN_ROWS = 4096, 2048
_MAX_TEST_ROWS = 50_000
# A split on the smooth fit follows an oblique boundary, but extrapolates worse than splits on the columns.
_SMOOTH_SPLIT_WEIGHTS = 0.3, 0.3, 1.0, 0.3, 0.3, 0.3, 1.0, 0.3
# The smooth fit takes the step if that explains this fraction of an output's variance.
_MIN_STEP_SHARE = 0.01
_MIN_LAST_STEP_ROWS = 8
# An extreme value that occurs this often is a wall. Without one, observations are clipped far outside the
# log.
_MIN_BOUND_ROWS, _MAX_STANDARD_SCORE = 3, 100

_ELLIPSE_ROWS, _MIN_ELLIPSE_VALUES, _ELLIPSE_ATOL = 256, 12, 1e-4

_evaluate_processes = run_in_float64(jit_highest_precision(evaluate_processes))


class _Processes(NamedTuple):
    """The stacked `ProcessFit`s of outputs that share their rows."""

    centers: Float[np.ndarray, "m D"]
    fits: ProcessFit


def _compute_moments(columns: Float[np.ndarray, "n c"]) -> tuple[np.ndarray, Any]:
    """Return the means and the standard deviations, which are 0 for constant columns."""
    if not len(columns):
        return np.zeros(columns.shape[1]), np.zeros(columns.shape[1])
    return columns[0] + (columns - columns[0]).mean(0), compute_weighted_std(
        columns, make_uniform_weights(len(columns))
    )


def _fit_processes(
    kernel: Kernel,
    inputs: Float[np.ndarray, "n D"],
    is_indicator: Bool[np.ndarray, " D"],
    targets: Float[np.ndarray, "n o"],
    is_training: Bool[np.ndarray, " n"],
    is_robust: Bool[np.ndarray, " o"],
    rng: np.random.Generator,
) -> _Processes:
    centers = select_centers(inputs, is_indicator, rng)
    size = 1 + inputs.shape[1] + CENTER_COUNT
    constant_fit = ProcessFit(
        np.ones(inputs.shape[1]), np.zeros(size), np.zeros((DRAW_COUNT, size)), 0 * targets[:, 0]
    )
    fits = [
        fit_process(
            kernel,
            centers,
            inputs,
            is_indicator,
            column,
            rng,
            draw_count=DRAW_COUNT,
            is_training=is_training,
            is_robust=bool(flag),
        )
        if column[is_training].any()
        else constant_fit
        for column, flag in zip(targets.T, is_robust, strict=True)
    ]
    return _Processes(centers, ProcessFit._make(map(np.stack, zip(*fits, strict=True))))


def _sum_by_leaf(leaves: Int[np.ndarray, " n"], values: Float[np.ndarray, "n c"]) -> Float[np.ndarray, "N c"]:
    return (
        scipy.sparse.csc_array(
            (np.ones(len(leaves)), leaves, np.arange(len(leaves) + 1)), (NODE_COUNT, len(leaves))
        )
        @ values
    )


def _average_by_leaf(leaves: np.ndarray, values: Any, weights: np.ndarray | None = None) -> np.ndarray:
    weights = np.ones(len(leaves)) if weights is None else weights
    totals = np.bincount(leaves, weights, NODE_COUNT)
    return _sum_by_leaf(leaves, weights[:, None] * values) / np.where(totals > 0, totals, 1)[:, None]


def _tabulate_noise(
    leaves: Int[np.ndarray, " n"], residuals: Float[np.ndarray, "n o"], rng: np.random.Generator
) -> dict[str, np.ndarray]:
    """Sample each leaf's centered `residuals`, and restore their mean and variance in the sample."""
    counts = np.bincount(leaves, minlength=NODE_COUNT)
    sizes = np.ceil(counts * min((_NOISE_ROWS - NODE_COUNT) / max(len(leaves), 1), 1)).astype(int)
    starts, sample_leaves = sizes.cumsum() - sizes, np.repeat(np.arange(NODE_COUNT), sizes)
    order = np.argsort(leaves + rng.random(len(leaves)))
    sample = residuals[order[(counts.cumsum() - counts - starts)[sample_leaves] + np.arange(sizes.sum())]]
    sample -= _average_by_leaf(sample_leaves, sample)[sample_leaves]
    variances = _average_by_leaf(leaves, residuals**2)
    sample *= np.sqrt(variances / _average_by_leaf(sample_leaves, sample**2).clip(1e-20))[sample_leaves]
    return {
        "noise": np.pad(sample, ((0, _NOISE_ROWS - len(sample)), (0, 0))),
        "noise_ranges": np.c_[starts, sizes].astype(np.int32),
        "noise_variances": variances,
    }


def _draw_offsets(
    tree: Tree,
    means: Float[np.ndarray, "N o"],
    clusters: Int[np.ndarray, " n"],
    smooth_deviations: AnyArray,
    rng: np.random.Generator,
) -> Float[np.ndarray, "N o"]:
    """Return one draw's deviation in the leaves' `means`, by a Bayesian bootstrap of the clusters.

    The bootstrap replaces the smooth fit's deviation in the leaf's mean, which would count its noise twice.
    """
    weights = rng.exponential(size=clusters.max(initial=0) + 1)[clusters]
    changes = _average_by_leaf(tree.leaves, tree.residuals, weights) - means
    rows = _select_evenly(len(clusters), _LEAF_MEAN_ROWS)
    return changes - tree.slopes[..., 0] * _average_by_leaf(tree.leaves[rows], smooth_deviations[: len(rows)])


def _select_evenly(row_count: int, max_count: int) -> Int[np.ndarray, " m"]:
    return np.linspace(0, row_count - 1, min(row_count, max_count)).round().astype(int)


def _fit_predictor(
    kernel: Kernel,
    processes: _Processes,
    data: TreeData,
    clusters: Int[np.ndarray, " n"],
    rng: np.random.Generator,
) -> tuple[Predictor, Float[np.ndarray, "n o"]]:
    """Return the predictor, and the rows' residuals, averaged over its trees."""
    centers, fits = processes
    deviations = fits.deviations.swapaxes(0, 1)
    sample = data.inputs[_select_evenly(len(clusters), _LEAF_MEAN_ROWS)] if len(clusters) else centers
    smooth_deviations = _evaluate_processes(
        kernel, centers, fits.lengthscales, deviations, pad_with_copies(sample, _LEAF_MEAN_ROWS)[None]
    )
    offsets = np.zeros((DRAW_COUNT, NODE_COUNT, data.targets.shape[1]))
    mean_residuals = np.zeros_like(data.targets)
    tree_fields = []
    for index in range(TREE_COUNT):
        # A leaf of one or two rows may be a threshold or an outlier, so the trees differ in allowing it.
        tree = grow_tree(data, 1 + index, _SMOOTH_SPLIT_WEIGHTS[index], rng)
        means = _average_by_leaf(tree.leaves, tree.residuals)
        for draw in range(index, DRAW_COUNT // 2, TREE_COUNT):
            deviation = _draw_offsets(tree, means, clusters, smooth_deviations[draw], rng)
            offsets[[draw, draw + DRAW_COUNT // 2]] = means + deviation, means - deviation
        residuals = tree.residuals - means[tree.leaves]
        mean_residuals += residuals / TREE_COUNT
        fields = {
            "split_features": tree.features,
            "thresholds": tree.thresholds,
            "left": tree.left,
            "depths": tree.depths.max(),
            "slopes": tree.slopes,
        }
        tree_fields.append(fields | _tabulate_noise(tree.leaves, residuals, rng))
    predictor = Predictor(
        centers=centers,
        lengthscales=fits.lengthscales,
        coefficients=fits.mean_coefficients + deviations,
        offsets=offsets,
        **{name: np.stack([fields[name] for fields in tree_fields]) for name in tree_fields[0]},
    )
    return predictor, mean_residuals


def _measure_explained_share(
    residuals: Float[np.ndarray, "n o"], inputs: Float[np.ndarray, "n D"], extra: Float[np.ndarray, "n e"]
) -> float:
    """Return the largest significant variance of `residuals` that `extra` explains, given `inputs`."""
    residuals, inputs, extra = take_rows(
        (residuals, inputs, extra), _select_evenly(len(inputs), _MAX_TEST_ROWS)
    )
    means, scales = _compute_moments(extra)
    base = np.c_[np.ones(len(inputs)), inputs]
    variances = [
        np.square(residuals - features @ np.linalg.lstsq(features, residuals, rcond=1e-6)[0]).mean(0)
        for features in (base, np.c_[base, (extra - means) / np.where(scales > 0, scales, np.inf)])
    ]
    explained = variances[0] - variances[1]
    return float(np.max(explained * (len(inputs) * explained > (30 + 5 * extra.shape[1]) * variances[0])))


def _find_observation_limits(
    rows: TrainingRows, is_integer: np.ndarray, is_indicator: np.ndarray, scales: np.ndarray
) -> Float[np.ndarray, "2 d"]:
    values = np.vstack([rows.observations, rows.next_observations])
    extremes = np.stack([values.min(0), values.max(0)])
    counts = (rows.next_observations[rows.has_next_observation] == extremes[:, None]).sum(1)
    is_bound = is_indicator | ((counts >= _MIN_BOUND_ROWS) & ~is_integer)
    return extremes + ~is_bound * np.outer(
        [-1, 1], np.where(is_integer, np.ceil(scales), scales) * _MAX_STANDARD_SCORE
    )


def _find_reward_limits(rewards: Float[np.ndarray, " n"]) -> Float[np.ndarray, " 2"]:
    """Return the extreme rewards if they recur, and otherwise infinite limits."""
    extremes = np.quantile(rewards, [0, 1])
    return np.where((rewards == extremes[:, None]).sum(1) >= _MIN_BOUND_ROWS, extremes, [-np.inf, np.inf])


def _find_ellipses(observations: Float[np.ndarray, "n d"]) -> dict[str, Any]:
    """Find the disjoint pairs of columns that satisfy `x^2 = a + 2 b x - c y^2 + 2 e y` with c > 0."""
    sample = observations[_select_evenly(len(observations), _ELLIPSE_ROWS)]
    means, scales = _compute_moments(sample)
    candidates = [
        j for j, column in enumerate(sample.T) if scales[j] and len(np.unique(column)) >= _MIN_ELLIPSE_VALUES
    ]
    pairs: list[list[int]] = []
    frames = []
    for pair in map(list, itertools.combinations(candidates, 2)):
        x, y = ((sample[:, pair] - means[pair]) / scales[pair]).T
        features = np.c_[np.ones(len(x)), 2 * x, -(y**2), 2 * y]
        (a, b, c, shift), _, rank, _ = np.linalg.lstsq(features, x**2, rcond=1e-4)
        is_exact = rank == 4 and abs(features @ [a, b, c, shift] - x**2).max() < _ELLIPSE_ATOL
        if is_exact and c > _ELLIPSE_ATOL and not np.isin(pair, pairs).any():
            pairs.append(pair)
            axes = np.sqrt((a + b**2 + shift**2 / c) / np.array([1, c]))
            frames.append([means[pair] + scales[pair] * [b, shift / c], scales[pair] * axes])
    return {
        "ellipse_columns": np.reshape(pairs, (-1, 2)).astype(np.int32),
        "ellipse_frames": np.reshape(frames, (-1, 2, 2)).swapaxes(0, 1),
    }


def _find_atoms(columns: Float[np.ndarray, "n o"]) -> Bool[np.ndarray, "n a"]:
    """Return the rows of each column's two most common values, if those recur."""
    masks = [np.zeros((len(columns), 0), bool)]
    for column in columns.T:
        values, counts = np.unique(column, return_counts=True)
        common = np.argsort(-counts, kind="stable")[: min(len(values) - 1, 2)]
        masks.append(column[:, None] == values[common[counts[common] >= _MIN_BOUND_ROWS]])
    return np.hstack(masks)


def _build_encoder(rows: TrainingRows) -> tuple[InputEncoder, Bool[np.ndarray, " D"]]:
    """Return an encoder that includes the step, and the mask of the inputs that are indicators."""
    pairs = np.c_[rows.states, encode_action_features(rows.actions, rows.space)]
    if pairs.shape[1] > MAX_INPUT_COLUMNS:
        raise ValueError(
            f"the log has {pairs.shape[1]:,} observation and action columns, counting one for each discrete "
            f"action, past the limit of {MAX_INPUT_COLUMNS}; reduce the observations to fewer features"
        )
    # The longest episode always ends at the largest step, which is no evidence that every episode does.
    steps, counts = np.unique(rows.steps, return_counts=True)
    max_step = steps[counts >= min(_MIN_LAST_STEP_ROWS, counts.max())].max()
    is_indicator = np.r_[((pairs == 0) | (pairs == 1)).all(0), False, True, True]
    means, stds = _compute_moments(np.c_[pairs, rows.steps, np.zeros((len(pairs), 2))])
    scales = np.where(is_indicator | (stds == 0), 1, stds)
    return InputEncoder(
        space=rows.space, means=means, scales=scales, max_step=np.asarray(max_step, float)
    ), is_indicator


def _fit_predictors(
    rows: TrainingRows,
    kernel: Kernel,
    encoder: InputEncoder,
    is_indicator: Bool[np.ndarray, " D"],
    targets: Float[np.ndarray, "n d+2"],
    change_scales: Float[np.ndarray, " d"],
    is_integer: Bool[np.ndarray, " d"],
    rng: np.random.Generator,
) -> tuple[list[Predictor], Float[np.ndarray, "n d+2"]]:
    """Return the predictors of the change, the termination and the reward, and their residuals."""
    inputs = encoder.encode(rows.states, rows.actions, rows.steps)
    is_row, is_smooth = np.ones(len(inputs), bool), np.array([False])
    # The fit of the changes follows the majority of the rows, and leaves contacts to the trees.
    groups = [
        (inputs, slice(-2), rows.has_next_observation, ~is_integer),
        (inputs, slice(-2, -1), is_row, is_smooth),
        (np.c_[inputs[:, :-1], rows.terminated], slice(-1, None), is_row, is_smooth),
    ]
    processes = [
        _fit_processes(kernel, x, is_indicator, targets[:, columns], mask, is_robust, rng)
        for x, columns, mask, is_robust in groups
    ]
    smooth_values = [process.fits.held_out_means.T for process in processes]
    steps, change_ratios = (
        np.minimum(rows.steps, encoder.max_step),
        change_scales / encoder.scales[: len(change_scales)],
    )
    predictors, residuals = [], np.zeros_like(targets)
    for index, (x, columns, mask, _) in enumerate(groups):
        features = build_split_features(
            x, steps, smooth_values[0], smooth_values[max(index, 1)], change_ratios
        )
        features, y = features[mask], targets[mask, columns]
        data = TreeData(features, x[mask], smooth_values[index][mask], y, _find_atoms(y))
        predictor, residuals[mask, columns] = _fit_predictor(
            kernel, processes[index], data, rows.clusters[mask], rng
        )
        predictors.append(predictor)
        del data, features
    return predictors, residuals


def _depends_on_step(predictors: list[Predictor], residuals: np.ndarray, inputs: np.ndarray) -> bool:
    """Return whether most termination or reward trees split on the step, or the residuals need it."""
    if any((predictor.split_features == inputs.shape[1]).any(1).mean() > 0.5 for predictor in predictors[1:]):
        return True
    pairs = inputs[:, PAIR_COLUMNS]
    terms = inputs[:, STEP_COLUMNS.start, None] * np.c_[np.ones(len(pairs)), pairs]
    return _measure_explained_share(residuals, pairs, terms) > _MIN_STEP_SHARE


def fit_kernel_dynamics(rows: TrainingRows, kernel: Any, rng: np.random.Generator) -> KernelDynamics:
    """Fit the model. The smooth fit takes the step as an input only if the log depends on it."""
    step_encoder, is_indicator = _build_encoder(rows)
    inputs = step_encoder.encode(rows.states, rows.actions, rows.steps)
    pairs, feature_count = inputs[:, PAIR_COLUMNS], rows.observations.shape[1]
    if kernel is None:
        input_kernel: Kernel = Cauchy()
    else:
        kernel = bind_and_check_kernel(kernel, log=np.c_[rows.observations, rows.actions])
        input_kernel = EncodedKernel(kernel, step_encoder)
    outputs = np.c_[rows.next_observations - rows.observations, rows.terminated, rows.rewards]
    moments = _compute_moments(outputs[rows.has_next_observation, :-2]), _compute_moments(outputs[:, -2:])
    output_means, output_scales = np.hstack(moments)
    targets = (outputs - output_means) / np.where(output_scales > 0, output_scales, np.inf)
    del outputs
    both = rows.observations, rows.next_observations
    is_integer = np.all([(values % 1 == 0).all(0) for values in both], 0)
    is_binary = np.all([((values == 0) | (values == 1)).all(0) for values in both], 0)

    scales = np.array(step_encoder.scales)
    scales[STEP_COLUMNS] = np.inf
    # A reward or a termination at the last step is common, and finding it first saves a fit.
    has_final_effect = _measure_explained_share(targets[:, -2:], pairs, inputs[:, -2:-1]) > _MIN_STEP_SHARE
    for encoder in [step_encoder._replace(scales=scales), step_encoder][has_final_effect:]:
        predictors, residuals = _fit_predictors(
            rows, input_kernel, encoder, is_indicator, targets, output_scales[:-2], is_integer, rng
        )
        if encoder is step_encoder or not _depends_on_step(predictors, residuals, inputs):
            break
    history = extend_history(rows).states[:, rows.states.shape[1] :]
    states = find_unique_rows(np.vstack(both))[0] if rows.has_recurring_states else None
    return KernelDynamics(
        **get_log_fields(rows),
        history_share=np.asarray(_measure_explained_share(residuals, inputs, history)),
        kernel=input_kernel,
        encoder=encoder,
        transition=predictors[0],
        termination=predictors[1],
        reward=predictors[2],
        output_means=output_means,
        output_scales=output_scales,
        observation_limits=_find_observation_limits(rows, is_integer, is_binary, scales[:feature_count]),
        reward_limits=_find_reward_limits(rows.rewards),
        **_find_ellipses(rows.observations),
        is_integer=is_integer,
        is_indicator=is_binary,
        category_groups=tuple(tuple(group.tolist()) for group in get_category_groups(rows.column_names)),
        states=None if states is None or len(states) > _MAX_ROUNDED_STATES else states,
        support=fit_support(pairs, is_indicator[PAIR_COLUMNS], rows.clusters, rng),
    )
