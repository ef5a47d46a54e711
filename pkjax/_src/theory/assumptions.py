"""Check the paper's assumptions: Bellman closure, eq. (28), and concentrability, eq. (40)."""

import dataclasses
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Float, Int
from numpy.typing import ArrayLike

from pkjax._src.core.dataframes import check_column_order, get_column_names
from pkjax._src.core.precision import jit_highest_precision, run_in_float64
from pkjax._src.core.pytree import Pytree
from pkjax._src.core.rows import find_unique_rows, pad_queries
from pkjax._src.core.validation import AnyArray, as_key, as_positive, check_concrete, check_same_width
from pkjax._src.kernels.base import Kernel, KernelLike
from pkjax._src.kernels.binding import bind_and_check_kernel
from pkjax._src.kernels.gram import compute_max_point_norm
from pkjax._src.kernels.operators import (
    BlockPartition,
    compute_float64_blocks,
    matmul_block_diagonal,
    partition_points,
)
from pkjax._src.mdp.finite_mdp import FiniteMDP, as_finite_mdp
from pkjax._src.mdp.planning import (
    Dynamics,
    bound_two_copy_means,
    compute_deterministic_occupancies,
    compute_max_means,
    compute_optimal_action_values,
    plan_for_step,
)
from pkjax._src.measures import Measure, as_probability
from pkjax._src.search.density_ratio import DensityRatio, as_exponent, compute_tilted_weights
from pkjax._src.search.families import FamilyPart, Listed, Points, as_family_parts, get_family_points
from pkjax._src.solvers.ridge_solvers import MAX_SPECTRAL_POINTS
from pkjax._src.theory.spherical_harmonics import evaluate_kernel_pairs

_POWER_ITERATION_STARTS = 64
_POWER_ITERATION_STEPS = 40
_MAX_CENTERED_BOUND_PAIRS = 2000
# A norm up to 1 plus this tolerance satisfies eq. (28).
_NORM_TOLERANCE = 1e-6
# A function within this relative distance of the kernel's span counts as in the span.
_SPAN_RTOL = 1e-9
_ROUNDING_MARGIN = 1e-9
# For each step, the number of ascents that start from a reward on a single pair.
_ASCENT_TARGET_COUNT = 8
_ASCENT_STEPS = 8

_BoundPair = tuple[float, float]

_compute_action_values_float64 = run_in_float64(compute_optimal_action_values)
_compute_max_means_float64 = run_in_float64(jit_highest_precision(compute_max_means))
_bound_two_copy_means_float64 = run_in_float64(jit_highest_precision(bound_two_copy_means))


class BellmanCheck(Pytree):
    """The result of `bellman_check`. Eq. (28) holds if and only if both norms below are at most 1.

    Attributes:
        expansion: Lower and upper bounds on the largest factor by which `g -> E max_a g(s', a)` multiplies
            a norm, shape `[2]`.
        reward_norm: Lower and upper bounds on the largest norm of a step's reward, shape `[2]`.
        worst: A function `[S, A]` of norm at most 1, whose image has norm at least `expansion[0]`.
        step: The step whose transitions give that image.
        optimal_norms: Bounds `[H, 2]` on the norms of the optimal action values, eq. (29). These are the
            radii that `fitted_q` needs.

    Example:
        >>> merge = pk.FiniteMDP([[[1.0], [1.0]]], [1.0], 2, rewards=[[0.0, 0.5]])
        >>> check = pk.theory.bellman_check(merge, kernel=pk.kernels.Delta(), key=jax.random.key(0))
        >>> check.holds, check.optimal_norms.shape
        (False, (2, 2))
    """

    _: dataclasses.KW_ONLY
    expansion: Float[np.ndarray, "2"]
    reward_norm: Float[np.ndarray, "2"]
    worst: Float[np.ndarray, "S A"]
    step: np.integer
    optimal_norms: Float[np.ndarray, "H 2"]

    @property
    def holds(self) -> bool | None:
        """Whether eq. (28) holds, or None if the bounds are inconclusive."""
        may_hold, must_hold = np.maximum(self.expansion, self.reward_norm) <= 1 + _NORM_TOLERANCE
        return None if may_hold and not must_hold else bool(must_hold)

    def __repr__(self) -> str:
        template = "expansion=[{:.6g}, {:.6g}], reward_norm=[{:.6g}, {:.6g}]"
        return f"BellmanCheck(holds={self.holds}, {template.format(*self.expansion, *self.reward_norm)})"


class _InterpolationNorm:
    """The minimum RKHS norm of a function with given values on the pairs. Each row is one function."""

    def __init__(self, blocks: BlockPartition, gram: Float[np.ndarray, "blocks n n"]) -> None:
        self.blocks = blocks
        eigenvalues, self.eigenvectors = np.linalg.eigh(gram)
        roundoff = 8 * gram.shape[1] ** 0.5 * np.finfo(float).eps * eigenvalues.max() + 1e-300
        self.eigenvalue_lower = (eigenvalues - roundoff).clip(0)
        self.eigenvalue_upper = eigenvalues.clip(0) + roundoff
        self.rank_mask = eigenvalues > 100 * roundoff

    def compute_coordinates(self, values: np.ndarray) -> np.ndarray:
        return matmul_block_diagonal(self.blocks.gather(values), self.eigenvectors)

    def compute_values(self, coordinates: np.ndarray) -> np.ndarray:
        return self.blocks.scatter(matmul_block_diagonal(coordinates, self.eigenvectors.mT))

    def whiten_values(self, values: np.ndarray) -> np.ndarray:
        """Return rows whose Euclidean norms are lower bounds on the functions' norms."""
        return (self.compute_coordinates(values) / np.sqrt(self.eigenvalue_upper)).reshape(len(values), -1)

    def bound_operator_norm(self, values: np.ndarray) -> float:
        """Return an upper bound on the norm of `x @ values` over all unit vectors x."""
        coordinates = self.compute_coordinates(values)
        if np.linalg.norm(coordinates[:, ~self.rank_mask]) > _SPAN_RTOL * np.linalg.norm(values):
            return np.inf
        rows = coordinates[:, self.rank_mask] / np.sqrt(self.eigenvalue_lower[self.rank_mask])
        return float(np.linalg.eigvalsh(rows @ rows.T).max() ** 0.5)

    def bound_norm(self, table: Float[AnyArray, "S A"]) -> _BoundPair:
        row = np.reshape(table, (1, -1))
        return float(np.linalg.norm(self.whiten_values(row))), self.bound_operator_norm(row)


def _compute_expansion_lower_bound(
    norm: _InterpolationNorm, transitions: Float[np.ndarray, "S pairs"], x: np.ndarray
) -> tuple[float, Float[np.ndarray, "S A"]]:
    """Run a power iteration through the greedy actions from coordinates `x`. Return the bound and its g."""
    whitened = norm.whiten_values(transitions)
    gram = whitened @ whitened.T
    sqrt_eigenvalues = np.sqrt(norm.eigenvalue_lower)
    best_squared_norm = -1.0
    best_g = np.zeros((len(transitions), transitions.shape[1] // len(transitions)))
    for _ in range(_POWER_ITERATION_STEPS):
        x = x / (np.linalg.norm(x, axis=(1, 2), keepdims=True) + 1e-300)
        g = norm.compute_values(sqrt_eigenvalues * x).reshape(len(x), *best_g.shape)
        gradient = g.max(2) @ gram
        if (squared_norms := (g.max(2) * gradient).sum(1)).max() > best_squared_norm:
            best_squared_norm, best_g = squared_norms.max(), g[squared_norms.argmax()]
        is_greedy = g.argmax(2)[..., None] == np.arange(g.shape[2])
        x = sqrt_eigenvalues * norm.compute_coordinates((is_greedy * gradient[..., None]).reshape(len(x), -1))
    return float(np.linalg.norm(best_g.max(1) @ whitened)), best_g


def _compute_expansion_upper_bound(
    norm: _InterpolationNorm, transitions: Float[np.ndarray, "S pairs"]
) -> float:
    """Apply |max_a g(s, a)| <= |g(s, .)|_2 to g, and to g minus its mean over actions."""
    transition_norm = norm.bound_operator_norm(transitions)
    feature_norm = float(np.sqrt(norm.eigenvalue_upper.max()))
    uncentered_bound = transition_norm * feature_norm
    # With a block-diagonal kernel the mean over actions is far from the maximum, so centering gains little.
    if len(norm.eigenvectors) > 1 and transitions.shape[1] > _MAX_CENTERED_BOUND_PAIRS:
        return uncentered_bound
    coordinates = np.diag(np.sqrt(norm.eigenvalue_upper).ravel())[norm.rank_mask.ravel()]
    features = norm.compute_values(coordinates.reshape(-1, *norm.rank_mask.shape))
    features = features.reshape(len(features), len(transitions), -1)
    mean = features.mean(2)
    centered_norm = float(np.linalg.norm((features - mean[..., None]).reshape(len(features), -1), 2))
    centered_term = transition_norm * centered_norm if centered_norm > _SPAN_RTOL * feature_norm else 0
    return min(uncentered_bound, norm.bound_operator_norm(mean @ transitions) + centered_term)


def bellman_check(mdp: FiniteMDP, *, kernel: KernelLike, key: Array) -> BellmanCheck:
    """Check Bellman closure, assumption (28) of Theorem 4.

    Args:
        mdp: The MDP. If it has no rewards, they are taken to be 0.
        kernel: A kernel on the MDP's state-action pairs.
        key: A JAX random key, for the starting points of the power iteration.

    Returns:
        Bounds on the norms in eqs. (28) and (29).

    Raises:
        ValueError: If `kernel` is NaN, infinite or all zero on `mdp.points`, or there are too many pairs.

    Example:
        >>> merge = pk.FiniteMDP([[[1.0], [1.0]]], [1.0], 2)
        >>> bellman_check(merge, kernel=pk.kernels.Delta(), key=jax.random.key(0))
        BellmanCheck(holds=False, expansion=[1.41421, 1.41421], reward_norm=[0, 0])
    """
    check_concrete("mdp, kernel and key", mdp, kernel, key)
    points = as_finite_mdp(mdp).points
    kernel = bind_and_check_kernel(kernel, mdp=points)
    blocks = partition_points(kernel, [points], padded=False)[0]
    blocks.check_size("mdp", MAX_SPECTRAL_POINTS)
    gram = compute_float64_blocks(kernel, blocks)
    if not np.isfinite(gram).all() or not gram.any():
        raise ValueError("the kernel is NaN, infinite or all zero on the MDP's pairs; check it on mdp.points")
    norm = _InterpolationNorm(blocks, gram)
    starts = np.asarray(jax.random.normal(as_key(key), (_POWER_ITERATION_STARTS, *gram.shape[:2])), float)
    transitions = np.asarray(mdp.transitions).reshape(-1, len(points), mdp.shape[0]).mT
    lower_bounds, maximizers = zip(
        *(_compute_expansion_lower_bound(norm, matrix, starts) for matrix in transitions), strict=True
    )
    upper_bound = max(_compute_expansion_upper_bound(norm, matrix) for matrix in transitions)
    step = np.argmax(lower_bounds)
    rewards = np.zeros(mdp.shape) if mdp.rewards is None else mdp.rewards.astype(np.float64)
    action_values = _compute_action_values_float64(mdp.dynamics, rewards)
    return BellmanCheck(
        expansion=np.array([lower_bounds[step], upper_bound]),
        reward_norm=np.max([norm.bound_norm(table) for table in rewards.reshape(-1, *mdp.shape)], 0),
        worst=maximizers[step],
        step=step,
        optimal_norms=np.array([norm.bound_norm(q) for q in action_values]),
    )


class Concentrability(Pytree):
    """Bounds on the coefficient M of eq. (40). Both are infinite if a member has mass where nu has none.

    Attributes:
        lower: A lower bound on M.
        upper: An upper bound on M.
        p: The exponent of the norm.

    Example:
        >>> arms, nu = pk.families.Points([0, 1]), pk.Measure([0, 1], [3, 1])
        >>> round(float(pk.theory.concentrability(arms, nu, p=2).lower), 4)
        2.0
    """

    _: dataclasses.KW_ONLY
    lower: np.float64
    upper: np.float64
    p: np.float64


def _match_points_to_nu(points: Float[AnyArray, "n d"], nu: Measure) -> tuple[np.ndarray, np.ndarray]:
    """Return a label for each point, shared by equal points, and nu's weight on each label."""
    check_same_width(family=points, nu=nu.points)
    dtype = min(points.dtype, nu.points.dtype, key=lambda dtype: dtype.itemsize)
    joint_labels = find_unique_rows(np.vstack([points, nu.points]).astype(dtype))[1]
    used_labels, labels = np.unique(joint_labels[: len(points)], return_inverse=True)
    return labels, np.bincount(joint_labels[len(points) :], nu.weights, joint_labels.max() + 1)[used_labels]


def _compute_density_ratios(weights: np.ndarray, nu_weights: np.ndarray) -> np.ndarray:
    with np.errstate(divide="ignore"):
        return abs(weights) / np.where(weights == 0, 1, nu_weights)


def _compute_density_norm(weights: np.ndarray, nu_weights: np.ndarray, p: float) -> float:
    """Return the Lp(nu) norm of `weights / nu_weights`."""
    ratios = _compute_density_ratios(weights, nu_weights)
    if (max_ratio := ratios.max()) in (0, np.inf) or np.isinf(p):
        return max_ratio
    return max_ratio * (nu_weights @ (ratios / max_ratio) ** p) ** (1 / p)


@run_in_float64
@jit_highest_precision
def _maximize_density_moment(
    dynamics: Dynamics,
    rewards: Float[Array, "S A starts"],
    steps: Int[Array, "starts"],
    labels: Int[Array, "pairs"],
    inverse_nu: Float[Array, "labels"],
    p: Float[Array, ""],
) -> Float[Array, ""]:
    """Iterate best responses to the gradient of sum rho^p nu^(1 - p), which is convex in rho."""

    def run_best_response(rewards: Array, _: None) -> tuple[Array, Array]:
        actions = plan_for_step(dynamics, rewards, steps)
        rho = compute_deterministic_occupancies(dynamics, actions, steps)
        weights = jax.ops.segment_sum(rho.reshape(len(labels), -1), labels, len(inverse_nu))
        gradient = (weights * inverse_nu[:, None]) ** (p - 1)
        return gradient[labels].reshape(rho.shape) + 1e-6 * rewards, (weights * gradient).sum(0)

    return jax.lax.scan(run_best_response, rewards, length=_ASCENT_STEPS)[1].max()


def _bound_mdp_concentrability(mdp: FiniteMDP, nu: Measure, p: float) -> _BoundPair:
    labels, nu_weights = _match_points_to_nu(mdp.points, nu)
    state_count, action_count = mdp.shape
    dynamics = mdp.dynamics
    is_same_state = labels[::action_count, None] == labels[::action_count]
    # The largest probability that any policy gives each pair at each step.
    max_probabilities = np.repeat(
        _compute_max_means_float64(dynamics, 1.0 * is_same_state[:, None]), action_count, 1
    )
    ratio_bounds = _compute_density_ratios(max_probabilities, nu_weights[labels])
    if np.isinf(max_ratio := ratio_bounds.max()) or np.isinf(p):
        return max_ratio, max_ratio
    gradients = (ratio_bounds / max_ratio) ** (p - 1)
    moment_bounds = _compute_max_means_float64(dynamics, gradients.T.reshape(*mdp.shape, -1)).diagonal()
    upper = max_ratio ** (1 - 1 / p) * moment_bounds ** (1 / p)
    inverse_nu = 1 / np.where(nu_weights > 0, nu_weights, np.inf)
    if p <= 2:
        # M_2^2 is a mean over two copies of the chain, and Jensen's inequality extends the bound to p < 2.
        collision_rewards = is_same_state * inverse_nu[labels].reshape(state_count, action_count).max(1)
        upper = np.minimum(upper, _bound_two_copy_means_float64(dynamics, collision_rewards) ** (1 - 1 / p))

    target_pairs = np.argsort(-max_probabilities * gradients)[:, :_ASCENT_TARGET_COUNT]
    is_target = labels[target_pairs][..., None] == labels
    rewards = np.hstack([gradients[:, None], is_target + 1e-3 * gradients[:, None]])
    steps = np.arange(mdp.horizon).repeat(rewards.shape[1])
    rewards = rewards.reshape(-1, len(labels)).T.reshape(*mdp.shape, -1)
    moment = _maximize_density_moment(dynamics, rewards, steps, labels, inverse_nu / max_ratio, np.float64(p))
    return max_ratio ** (1 - 1 / p) * moment ** (1 / p), upper.max()


def _bound_ratio_concentrability(family: DensityRatio, nu: Measure, p: float) -> _BoundPair:
    labels, nu_weights = _match_points_to_nu(family.points, nu)
    base_weights = np.bincount(labels, family.base.weights)
    if np.isinf(max_base_ratio := _compute_density_ratios(base_weights, nu_weights).max()):
        return np.inf, np.inf
    # A member's density against the family's base has norm at most `family.bound`, which bounds its maximum.
    in_support = base_weights > 0
    min_base_weight = base_weights[in_support].min()
    max_density = min(family.bound * min_base_weight ** (-1 / family.p), 1 / min_base_weight)
    exponent = 1 if p <= family.p else family.p / p
    upper = max_base_ratio ** (1 - 1 / p) * family.bound**exponent * max_density ** (1 - exponent)
    lower = 0.0
    scores = _compute_density_ratios(1.0 * in_support, nu_weights)
    scores = scores * (1 + 1e-3 * np.linspace(0, 1, len(scores)))
    for _ in range(_ASCENT_STEPS):
        weights = np.bincount(labels, compute_tilted_weights(family, scores[labels] / scores.max()))
        lower = max(lower, _compute_density_norm(weights, nu_weights, p))
        ratios = _compute_density_ratios(weights, nu_weights)
        scores = (ratios / ratios.max()) ** min(p - 1, 50)
    return lower, min(upper, nu_weights[in_support].min() ** (1 / p - 1))


def _compute_measure_concentrability(measure: Measure, nu: Measure, p: float) -> float:
    labels, nu_weights = _match_points_to_nu(measure.points, nu)
    return _compute_density_norm(np.bincount(labels, measure.weights), nu_weights, p)


def _bound_part_concentrability(part: FamilyPart, nu: Measure, p: float) -> _BoundPair:
    match part:
        case FiniteMDP():
            return _bound_mdp_concentrability(part, nu, p)
        case DensityRatio():
            return _bound_ratio_concentrability(part, nu, p)
        case Points():
            min_nu_weight = _match_points_to_nu(part.points, nu)[1].min(keepdims=True)
            norm = _compute_density_norm(np.ones(1), min_nu_weight, p)
        case Listed():
            norm = max(_compute_measure_concentrability(measure, nu, p) for measure in part.measures)
        case _:
            raise TypeError(
                "family must be supported on listed points to have a density against nu; got a "
                f"{type(part).__name__}. pk.worst_case needs no density"
            )
    return norm, norm


def _validate_family_and_nu(family: Any, nu: Measure) -> tuple[tuple[FamilyPart, ...], Measure]:
    check_concrete("family and nu", family, nu)
    parts = as_family_parts(family)
    nu = as_probability(nu, "nu", get_column_names(*parts))
    check_column_order(nu, parts, "nu")
    return parts, nu


def _compute_concentrability(parts: tuple[FamilyPart, ...], nu: Measure, p: float) -> Concentrability:
    lower, upper = np.max([_bound_part_concentrability(part, nu, p) for part in parts], 0)
    return Concentrability(
        lower=min(lower, upper) * (1 - _ROUNDING_MARGIN),
        upper=upper * (1 + _ROUNDING_MARGIN),
        p=np.float64(p),
    )


def concentrability(family: Any, nu: Measure, *, p: float = 2) -> Concentrability:
    """Bound the largest Lp(nu) norm of a member's density against `nu`, eq. (40).

    Args:
        family: A `FiniteMDP`, `Listed`, `Points` or `DensityRatio`, or a `Union` of them.
        nu: The sampling distribution.
        p: The exponent of the norm: above 1, or infinite.

    Returns:
        Lower and upper bounds on the coefficient.

    Raises:
        TypeError: If `family` is not supported on finitely many points.

    Example:
        >>> round(float(concentrability(pk.families.Points([0, 1]), pk.Measure([0, 1], [3, 1])).upper), 6)
        2.0
    """
    return _compute_concentrability(*_validate_family_and_nu(family, nu), as_exponent(p))


def _bound_rounding_distance(kernel: Kernel, points: Float[AnyArray, "n d"]) -> float:
    """Return an upper bound on the RKHS distance between each point and its float32 rounding."""
    rounded = points.astype(np.float32).astype(points.dtype)
    if np.array_equal(points, rounded):
        return 0.0
    x, y = pad_queries(points, rounded)
    k_xx, k_yy, k_xy = evaluate_kernel_pairs(kernel, np.vstack([x, y, x]), np.vstack([x, y, y])).reshape(
        3, -1
    )
    # The second term bounds the cancellation error of the first.
    return float(np.sqrt((abs(k_xx + k_yy - 2 * k_xy) + 2.0**-48 * (k_xx + k_yy)).max()))


def concentrability_bound(
    family: Any, nu: Measure, *, kernel: KernelLike, eps: ArrayLike, p: float = 2
) -> Float[np.ndarray, "*k"]:
    """Bound the family's response under `nu` from above, by eq. (41) without its factor 2.

    The bound is `M eps^(2 - 2/p)` if k(z, z) is at most 1. Where float32 points are matched to float64
    points, it also includes the RKHS distance between them.

    Args:
        family: As for `concentrability`.
        nu: The sampling distribution.
        kernel: A kernel or a function of two points.
        eps: A positive number or a 1-D array.
        p: The exponent, above 1. A value above 2 is replaced by 2, since it can't give a smaller bound.

    Returns:
        The bound in float64, with the shape of `eps`.

    Raises:
        TypeError: If `family` is not supported on finitely many points.

    Example:
        >>> arms, nu = pk.families.Points([0, 1]), pk.Measure([0, 1], [3, 1])
        >>> round(float(concentrability_bound(arms, nu, kernel=pk.kernels.Delta(), eps=0.1)), 6)
        0.2
    """
    check_concrete("kernel and eps", kernel, eps)
    eps_values = as_positive(eps, "eps", max_ndim=1).astype(np.float64)
    p = min(as_exponent(p), 2)
    parts, nu = _validate_family_and_nu(family, nu)
    coefficient = _compute_concentrability(parts, nu, p).upper
    narrowest_points = min(map(get_family_points, parts), key=lambda points: points.dtype.itemsize)
    kernel = bind_and_check_kernel(kernel, family=narrowest_points, nu=nu.points)
    max_norm = compute_max_point_norm(kernel, *pad_queries(nu.points))
    members: list[Any] = [
        member for part in parts for member in (part.measures if isinstance(part, Listed) else [part])
    ]
    nu_distance = family_error = 0.0
    if any(member.points.dtype != nu.points.dtype for member in members):
        # M is that of the rounded points, and rounding changes f(z) by at most the distance times |f|.
        max_mass = max(
            abs(member.weights).sum(dtype=float) if isinstance(member, Measure) else 1 for member in members
        )
        nu_distance = _bound_rounding_distance(kernel, nu.points)
        member_points = np.vstack([member.points for member in members])
        family_error = max_mass * _bound_rounding_distance(kernel, member_points)
    scale = coefficient * (max_norm + nu_distance) ** (2 / p - 1)
    return scale * (eps_values + nu_distance) ** (2 - 2 / p) + family_error
