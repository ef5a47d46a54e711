"""The backward recursion of Algorithm 3 on one factorization of the Gram matrix."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int
from numpy.typing import ArrayLike

from pkjax._src.core.control_flow import run_until_converged
from pkjax._src.core.precision import (
    TripleFloat32,
    cast_floats,
    cast_to_default,
    get_unit_roundoff,
    jit_highest_precision,
    run_in_float64,
)
from pkjax._src.core.progress import ProgressCallback, open_progress_callback
from pkjax._src.core.pytree import Pytree, static, take_rows
from pkjax._src.core.rows import (
    MIN_BUCKET_SIZE,
    find_unique_rows,
    get_bucket_size,
    pad_with_copies,
    pad_with_zeros,
)
from pkjax._src.core.validation import (
    AnyArray,
    as_bounded_float,
    as_positive_int,
    forbid_input_derivatives,
    get_array_namespace,
    is_traced,
)
from pkjax._src.domains import Box
from pkjax._src.kernels.base import Kernel, Points
from pkjax._src.kernels.binding import bind_and_check_kernel, is_in_float32_range, needs_float64
from pkjax._src.kernels.gram import Expansion, compute_max_point_norm
from pkjax._src.kernels.operators import BlockPartition, partition_points
from pkjax._src.kernels.stationary import StateAction
from pkjax._src.learning.censoring import ValueImputer, impute_censored_rows
from pkjax._src.learning.default_kernels import (
    build_default_kernel,
    build_default_log_kernel,
)
from pkjax._src.learning.q_function import (
    GreedyPolicy,
    QParameters,
    StateActionBasis,
    is_separable_kernel,
    maximize_q,
)
from pkjax._src.learning.query_design import Queries
from pkjax._src.linalg.floating_point import safe_divide
from pkjax._src.linalg.ridge_selection import CrossValidation
from pkjax._src.linalg.subspaces import SubspaceRecycler
from pkjax._src.logs.transitions import Transitions
from pkjax._src.mdp.conversion import ActionSpace, get_action_dim
from pkjax._src.mdp.oracle import Oracle, Outcome, Outcomes, StoredOutcomes
from pkjax._src.measures import make_uniform_weights
from pkjax._src.regression.direct import (
    MIN_RELATIVE_RIDGE,
    BlockDiagonalBasis,
    KroneckerBasis,
    NystromBasis,
    RegressionBasis,
    UniquePoints,
    solve_in_spectrum,
)
from pkjax._src.regression.fit import as_radius, as_rank
from pkjax._src.regression.low_rank import select_pivots
from pkjax._src.solvers.ridge_solvers import MAX_SPECTRAL_POINTS

# Values are shrunk by this multiple of their mean excess over the upper bound on the return.
_OVERSHOOT_DAMPING = 8
# The best action in a box may exceed every sampled reward, by about this fraction of the reward range.
_BOX_REWARD_MARGIN = 0.01
# A float32 pass is accepted if a conservative estimate of its relative error is at most this.
_FLOAT32_RTOL = 3e-3
# Above this many points in a block, float32 saves enough time to risk a second pass in float64.
_FLOAT32_BLOCK_THRESHOLD = 1024
# float32 resolves differences of this fraction of the largest reward to about four digits.
_MIN_RELATIVE_REWARD_RANGE = 1e-3
# On one batch, targets and solutions change slowly. Smaller relative changes reuse earlier steps' products.
_TARGET_RTOL = 2e-6
_NORM_RTOL = 2e-5
# Recycling saves no time up to these numbers of points and steps.
_RECYCLING_POINT_THRESHOLD = 2048
_RECYCLING_STEP_THRESHOLD = 20
# Smoothing bias compounds over the steps, so a larger ridge needs this much of twice a log-likelihood ratio.
_LIKELIHOOD_RATIO_THRESHOLD = 6
# The number of centers for a design that is too large to factorize.
_DEFAULT_NYSTROM_RANK = 2000
# Without a horizon, the backups continue until later rewards have this fraction of the discounted weight.
_MAX_TAIL_WEIGHT = 1e-5
# This takes 115,124 backups.
_MAX_STATIONARY_DISCOUNT = 0.9999


def compute_discounted_horizon(discount: Float[AnyArray, ""]) -> int:
    """Return the smallest H with `discount ** H <= _MAX_TAIL_WEIGHT`."""
    if is_traced(discount):
        raise TypeError("horizon is required with a traced discount; pass horizon=, or a concrete discount")
    if discount == 1:
        raise TypeError(
            "horizon is required with a log: the number of steps to plan for. For a stationary policy, pass "
            "a discount below 1 instead"
        )
    if np.float32(discount) > np.float32(_MAX_STATIONARY_DISCOUNT):
        raise ValueError(
            f"discount must be at most {_MAX_STATIONARY_DISCOUNT} without a horizon; got {discount}. "
            "Decrease it, or pass horizon="
        )
    return math.ceil(math.log(_MAX_TAIL_WEIGHT, max(float(discount), _MAX_TAIL_WEIGHT)))


class QIterationOptions(NamedTuple):
    """The validated arguments of `fitted_q`."""

    kernel: Any
    # The radius of each step's Q, and the `radius` argument that determined it. Both are None for "auto".
    radii: Float[AnyArray, " H"] | None
    stated_radius: Float[AnyArray, " *H"] | None
    discount: Float[AnyArray, ""]
    rank: int | None
    horizon: int
    progress: bool
    # Whether only step 0's Q is kept, for use at every step. `horizon` is then the number of backups.
    is_stationary: bool = False

    @staticmethod
    def from_arguments(
        horizon: int | None,
        *,
        kernel: Any = None,
        radius: ArrayLike | str = "auto",
        discount: Any = 1.0,
        rank: int | None = None,
        progress: bool = False,
    ) -> "QIterationOptions":
        """Expand a scalar `radius` B to the radii `B * (horizon - step)` of eq. (30).

        If `horizon` is None, the radii are B times the discounted number of remaining steps.
        """
        if is_traced(discount):
            discount = discount * jnp.where((discount >= 0) & (discount <= 1), 1.0, np.nan)
        else:
            discount = np.asarray(as_bounded_float(discount, "discount", 0, 1))
        is_stationary = horizon is None
        horizon = (
            compute_discounted_horizon(discount) if horizon is None else as_positive_int(horizon, "horizon")
        )
        if is_stationary and np.size(radius) > 1:
            raise ValueError('radius must be "auto" or one number without a horizon; got one for each step')
        radii = stated_radius = as_radius(radius, horizon, "step")
        if stated_radius is not None and stated_radius.ndim == 0:
            step_weights = discount ** np.arange(horizon) if is_stationary else np.ones(horizon, int)
            radii = stated_radius * step_weights.cumsum()[::-1]
        return QIterationOptions(
            kernel=kernel,
            radii=radii,
            stated_radius=stated_radius,
            discount=discount,
            rank=rank,
            horizon=horizon,
            progress=progress,
            is_stationary=is_stationary,
        )


class QIterationProblem(Pytree):
    """The padded inputs of the backward pass."""

    _: dataclasses.KW_ONLY
    kernel: Kernel
    unique_points: UniquePoints
    outcomes: Outcomes
    # If given, these replace the rewards of `outcomes`.
    rewards: Float[AnyArray, "H N"] | None
    # None to select each step's ridge by cross-validation.
    radii: Float[AnyArray, " H"] | None
    discount: Float[AnyArray, ""]
    # Exactly one of these three is set, and selects the factorization: block diagonal, Kronecker or Nystrom.
    blocks: BlockPartition | None
    grid_action_count: int = static()
    rank: int | None = static()
    space: ActionSpace = static()
    is_tabular: bool = static()
    horizon: int = static()
    is_stationary: bool = static()
    try_float32: bool = static()
    progress_callback: ProgressCallback
    # For a log with censored rows.
    imputer: ValueImputer | None = None

    def build_q_basis(self, centers: Points | TripleFloat32) -> StateActionBasis:
        return StateActionBasis(
            kernel=self.kernel,
            centers=centers,
            space=self.space,
            grid_action_count=self.grid_action_count,
            is_tabular=self.is_tabular,
        )


class QIterationResult(NamedTuple):
    policy: GreedyPolicy
    radii: Float[Array, " H"]
    rank: int | None
    observed_reward_range: Float[AnyArray, " 2"]
    # The maximum of sqrt(k(z, z)) over the design.
    max_feature_norm: Float[AnyArray, ""]


class _ReturnBounds(NamedTuple):
    """Bounds on the return from one step on, as implied by the observed rewards."""

    low: Float[Array, ""]
    high: Float[Array, ""]

    def propagate_backward(
        self, rewards: Float[Array, " N"], discounts: Float[Array, " N"], space: ActionSpace
    ) -> "_ReturnBounds":
        """Return the bounds one step earlier. `discounts` is 0 where the episode ends."""
        margin = _BOX_REWARD_MARGIN if isinstance(space, Box) else 0.0
        high = (rewards + discounts * self.high).max() + margin * jnp.ptp(rewards)
        return _ReturnBounds((rewards + discounts * self.low).min(), high)

    def constrain_values(
        self, values: Float[Array, " N"], valid_mask: Bool[Array, " N"], row_count: Array
    ) -> Float[Array, " N"]:
        """Shrink `values` towards `low` in proportion to their mean excess over `high`, and then clip them.

        Interpolation overshoots, and the maximum over actions compounds that from step to step. Clipping
        alone would make a large region constant, so the policy would not prefer its interior to its boundary.
        Shrinking first preserves the order. If all values are within the bounds, none changes.
        """
        overshoot = jnp.where(valid_mask, jnp.maximum(values - self.high, 0), 0).sum() / row_count
        shrinkage = safe_divide(
            _OVERSHOOT_DAMPING * overshoot, self.high - self.low + _OVERSHOOT_DAMPING * overshoot
        )
        return (values - shrinkage * (values - self.low)).clip(self.low, self.high)


class _BackupCarry(NamedTuple):
    """The state that step h + 1 passes to step h."""

    # The coefficients are coordinates in the regression basis.
    params: QParameters
    return_bounds: _ReturnBounds
    # Every step has the same rounded Gram matrix, so their relative errors add up.
    rounding_error: Float[Array, ""]
    # For the coordinates of the targets, and for the values at the next observations.
    target_recycler: SubspaceRecycler | None = None
    value_recycler: SubspaceRecycler | None = None


class _BackwardPassResult(NamedTuple):
    params: QParameters
    norms: Float[Array, " H"]
    # The minimum and maximum reward at each step.
    reward_ranges: Float[Array, "H 2"]
    is_accurate: Bool[Array, ""]


def _factorize_problem(
    problem: QIterationProblem, pivots: Int[Array, " rank"] | None
) -> tuple[RegressionBasis, StateActionBasis]:
    """Return the eigenbasis for the regressions, and the basis in which their solutions are evaluated."""
    kernel, space, blocks = problem.kernel, problem.space, problem.blocks
    points, weights = problem.unique_points.points, problem.unique_points.weights
    q_basis = problem.build_q_basis(points if pivots is None else points[pivots])
    if pivots is not None:
        return NystromBasis.create(kernel, points, weights, pivots), q_basis
    if blocks is not None:
        is_large_block = len(blocks.indices) == 1 and len(points) > _RECYCLING_POINT_THRESHOLD // 4
        if isinstance(space, int) and space > 1 and kernel.separating(points.shape[1])[-1] and is_large_block:
            return BlockDiagonalBasis.create_per_action(kernel, blocks, weights, space), q_basis
        return BlockDiagonalBasis.create(kernel, blocks, weights), q_basis
    assert isinstance(kernel, StateAction)
    states = points[:: problem.grid_action_count, : -kernel.action_dims]
    actions = points[: problem.grid_action_count, -kernel.action_dims :]
    grams = kernel.state_kernel.block(states, states), kernel.action_kernel.block(actions, actions)
    return KroneckerBasis.create(*grams, weights), q_basis


def _build_ridge_selector(basis: RegressionBasis, unique_points: UniquePoints) -> CrossValidation:
    min_ridge = max(MIN_RELATIVE_RIDGE, 32 * get_unit_roundoff(basis.eigenvalues)) * basis.eigenvalues.max()
    return basis.make_cross_validation(unique_points, min_ridge)._replace(
        margin=_LIKELIHOOD_RATIO_THRESHOLD / unique_points.weighted_row_count, has_likelihood_term=False
    )


def _apply_with_recycling(
    recycler: SubspaceRecycler | None, linear_map: Callable[[Array], Array], vector: Array, rtol: Array
) -> tuple[SubspaceRecycler | None, Array]:
    return (None, linear_map(vector)) if recycler is None else recycler(linear_map, vector, rtol)


@jit_highest_precision
def _run_backward_pass(problem: QIterationProblem, pivots: Int[Array, " rank"] | None) -> _BackwardPassResult:
    """Run Algorithm 3: for h from H - 1 to 0, regress `r + discount * max_a Q_(h+1)` on the design."""
    basis, q_basis = _factorize_problem(problem, pivots)
    unique_points = problem.unique_points
    dtype = problem.discount.dtype
    roundoff = get_unit_roundoff(problem.discount)
    zero = jnp.zeros((), dtype)
    is_auto_radius = problem.radii is None
    ridge_selector = _build_ridge_selector(basis, unique_points)
    # The Euclidean norm of `scales * solution` is the solution's RKHS norm.
    scales = jnp.sqrt(jnp.maximum(basis.eigenvalues, 0) + ridge_selector.min_ridge + jnp.finfo(dtype).tiny)
    carry = _BackupCarry(QParameters(jnp.zeros_like(scales), zero, zero), _ReturnBounds(zero, zero), zero)

    def make_evaluator(observations: AnyArray, store_gram: bool) -> Callable[[Array], Array]:
        evaluate_states = q_basis.make_state_evaluator(jnp.asarray(observations), store_gram=store_gram)
        return lambda scaled_solution: evaluate_states(basis.compute_coefficients(scaled_solution / scales))

    shared_evaluator = None
    if problem.outcomes.is_stationary and problem.horizon > _RECYCLING_STEP_THRESHOLD:
        shared_evaluator = make_evaluator(problem.outcomes.get_outcome(0).observations, store_gram=True)
        if len(unique_points.points) > _RECYCLING_POINT_THRESHOLD:
            carry = carry._replace(
                target_recycler=SubspaceRecycler.create(unique_points.weights, scales),
                value_recycler=SubspaceRecycler.create(scales, jax.eval_shape(shared_evaluator, scales)),
            )

    def apply_backup(
        carry: _BackupCarry, step: Array
    ) -> tuple[_BackupCarry, tuple[QParameters | None, Array, Array]]:
        rewards, observations, done = map(jnp.asarray, cast_floats(problem.outcomes.get_outcome(step), dtype))
        rewards = rewards if problem.rewards is None else jnp.asarray(problem.rewards[step])
        discounts = jnp.where(done | (step == problem.horizon - 1), 0, problem.discount)
        # Once a float32 pass has failed, an infinite tolerance skips its remaining Gram products.
        rtol_multiplier = jnp.where(problem.try_float32 & (carry.rounding_error > _FLOAT32_RTOL), jnp.inf, 1)
        evaluator = shared_evaluator or make_evaluator(observations, store_gram=False)
        value_recycler, state_terms = _apply_with_recycling(
            carry.value_recycler, evaluator, scales * carry.params.coefficients, rtol_multiplier * _NORM_RTOL
        )
        next_values = maximize_q(q_basis, carry.params, observations, state_terms)[0]
        if problem.imputer is not None:
            next_values = problem.imputer.impute_values(next_values)
        if is_auto_radius:
            next_values = carry.return_bounds.constrain_values(
                next_values, ~done & (unique_points.row_weights > 0), unique_points.weighted_row_count
            )
        y = rewards + discounts * next_values

        # With `radius="auto"`, subtract `y.min()` before the fit, so that Q tends to the smallest target far
        # from the data (a pessimistic prior mean).
        offset = y.min() if is_auto_radius else zero
        ridge_rule = ridge_selector if problem.radii is None else problem.radii[step]
        means, within_variance = unique_points.aggregate_targets(y - offset)
        target_recycler, coordinates = _apply_with_recycling(
            carry.target_recycler, basis.compute_coordinates, means, rtol_multiplier * _TARGET_RTOL
        )
        spectrum = basis.compute_spectrum(unique_points, means, within_variance, coordinates)
        fit = solve_in_spectrum(spectrum, ridge_rule)

        carry = _BackupCarry(
            params=QParameters(fit.solution, offset, y.min()),
            return_bounds=carry.return_bounds.propagate_backward(rewards, discounts, problem.space),
            # Cross-validation excludes the ridges at which rounding matters.
            rounding_error=zero
            if is_auto_radius
            else carry.rounding_error + roundoff * fit.error_amplification,
            target_recycler=target_recycler,
            value_recycler=value_recycler,
        )
        problem.progress_callback(1 / problem.horizon, fit.norm)
        params = None if problem.is_stationary else carry.params
        return carry, (params, fit.norm, jnp.stack([rewards.min(), rewards.max()]))

    steps = jnp.arange(problem.horizon)
    carry, records = jax.lax.scan(apply_backup, carry, steps, reverse=True)
    params, norms, reward_ranges = records
    params = take_rows(carry.params, np.newaxis) if params is None else params
    return _BackwardPassResult(
        params=params._replace(coefficients=jax.vmap(basis.compute_coefficients)(params.coefficients)),
        norms=norms,
        reward_ranges=reward_ranges,
        is_accurate=jnp.isfinite(norms).all() & (carry.rounding_error <= _FLOAT32_RTOL),
    )


@run_in_float64
def _run_mixed_precision_pass(problem: QIterationProblem) -> tuple[_BackwardPassResult, Array | None]:
    """Return the first accurate backward pass, and the indices of its centers if they are a subset."""
    full_dtype = problem.discount.dtype
    problem = problem._replace(unique_points=problem.unique_points.block_constant_folding())
    pivots = (
        None if problem.rank is None else select_pivots(problem.kernel, problem.unique_points, problem.rank)
    )

    def run_in_dtype(dtype: DTypeLike) -> _BackwardPassResult:
        cast_problem = cast_floats(problem, dtype)._replace(try_float32=dtype != full_dtype)
        return cast_floats(_run_backward_pass(cast_problem, pivots), full_dtype)

    dtypes = (
        [np.dtype(np.float32), full_dtype]
        if problem.try_float32 and full_dtype != np.float32
        else [full_dtype]
    )
    result = run_until_converged(
        lambda result: result.is_accurate, (functools.partial(run_in_dtype, dtype) for dtype in dtypes)
    )
    params = result.params._replace(coefficients=TripleFloat32.from_array(result.params.coefficients))
    return result._replace(params=params), pivots


class _Factorization(NamedTuple):
    """The unique points, and exactly one of the three fields of `QIterationProblem` that select a basis."""

    unique_points: UniquePoints
    blocks: BlockPartition | None = None
    grid_action_count: int = 0
    rank: int | None = None


def _find_product_grid(
    points: Float[np.ndarray, "N D"], weights: Float[AnyArray, " N"], action_dim: int, row_count: int
) -> _Factorization | None:
    """Return a state-major grid, if `weights` is a product measure on states and actions.

    Only the first `row_count` rows are data, and the others are padding.
    """
    actions, action_indices = find_unique_rows(points[:, -action_dim:])
    states, state_indices = find_unique_rows(points[:, :-action_dim])
    # A small design may be a product by coincidence, which would compile a second program and save nothing.
    if not MIN_BUCKET_SIZE < len(states) * len(actions) <= row_count or len(states) > MAX_SPECTRAL_POINTS:
        return None
    pair_indices = state_indices * len(actions) + action_indices
    table = np.bincount(pair_indices, weights, len(states) * len(actions)).reshape(len(states), -1)
    if not np.allclose(table, np.outer(table.sum(1), table.sum(0)), rtol=1e-9, atol=0):
        return None
    # If no state repeats, one bucket determines both the number of rows and the number of states.
    is_distinct = len(states) == row_count // len(actions)
    states = pad_with_copies(
        states, len(points) // len(actions) if is_distinct else get_bucket_size(len(states))
    )
    grid = np.hstack([np.repeat(states, len(actions), 0), np.tile(actions, (len(states), 1))])
    return _Factorization(
        UniquePoints(grid, pair_indices.astype(np.int32), weights), grid_action_count=len(actions)
    )


def _select_factorization(
    kernel: Kernel,
    points: Float[AnyArray, "N D"],
    weights: Float[AnyArray, " N"],
    space: ActionSpace,
    rank: int | None,
    capacity: int,
) -> _Factorization:
    """Prefer a Kronecker product, then exact diagonal blocks, then a Nystrom approximation."""
    row_count = len(points)
    if not is_traced(points):
        size = get_bucket_size(max(row_count, capacity))
        points, weights = pad_with_copies(points, size), pad_with_zeros(weights, size)
        if rank is None and is_separable_kernel(kernel, space):
            grid = _find_product_grid(np.asarray(points), weights, get_action_dim(space), row_count)
            if grid is not None:
                return grid
    unique_points = UniquePoints.create(points, weights)
    point_count = (
        row_count if unique_points.point_indices is None else int(unique_points.point_indices.max()) + 1
    )
    if rank is None:
        blocks = partition_points(kernel, [unique_points.points])[0]
        block_count, block_size = blocks.get_unpadded_shape(point_count)
        if block_count * block_size**3 <= MAX_SPECTRAL_POINTS**3:
            return _Factorization(unique_points, blocks=blocks)
    return _Factorization(
        unique_points, rank=as_rank(_DEFAULT_NYSTROM_RANK if rank is None else rank, point_count)
    )


def _can_use_float32(kernel: Kernel, points: Float[AnyArray, "n D"], outcomes: Outcomes) -> bool:
    """Return whether float32 has the range and the resolution for the points and for any stored rewards."""
    if isinstance(outcomes, StoredOutcomes) and not is_traced(rewards := outcomes.batches.rewards):
        magnitude = np.abs(rewards).max()
        if magnitude and not is_in_float32_range(magnitude):
            return False
        if 0 < np.ptp(np.asarray(rewards)) < _MIN_RELATIVE_REWARD_RANGE * magnitude:
            return False
    return not needs_float64(kernel, [points])


def _build_q_problem(
    points: Float[AnyArray, "N D"],
    weights: Float[AnyArray, " N"],
    outcomes: Outcomes,
    space: ActionSpace,
    options: QIterationOptions,
    *,
    is_tabular: bool = False,
    capacity: int = 0,
) -> QIterationProblem:
    """Concrete state-action `points` are padded to a bucket of at least `capacity` rows."""
    kernel = options.kernel
    if kernel is None:
        kernel = build_default_kernel(points[:, : -get_action_dim(space)], weights, space)
    kernel = bind_and_check_kernel(
        kernel,
        observations_and_actions=points,
        next_observations=np.empty((0, points.shape[1]), outcomes.dtype),
    )
    unique_points, blocks, grid_action_count, rank = _select_factorization(
        kernel, points, weights, space, options.rank, capacity
    )
    block_size = (
        len(unique_points.points) // max(grid_action_count, 1) if blocks is None else blocks.indices.shape[1]
    )
    is_large = rank is None and block_size > _FLOAT32_BLOCK_THRESHOLD
    return QIterationProblem(
        kernel=kernel,
        unique_points=unique_points,
        outcomes=outcomes.pad_rows(len(unique_points.row_weights)),
        rewards=None,
        radii=options.radii,
        discount=options.discount,
        blocks=blocks,
        grid_action_count=grid_action_count,
        rank=rank,
        space=space,
        is_tabular=is_tabular and rank is None,
        horizon=options.horizon,
        is_stationary=options.is_stationary,
        try_float32=is_large and _can_use_float32(kernel, unique_points.points, outcomes),
        progress_callback=ProgressCallback(),
    )


def build_q_problem_from_log(log: Transitions, options: QIterationOptions) -> QIterationProblem:
    next_observations, imputer = impute_censored_rows(log)
    batch = Outcome(log.rewards, next_observations, log.terminated)
    outcomes = StoredOutcomes(jax.tree.map(lambda column: column[None], batch))
    # A user's kernel alone determines how values generalize between states.
    is_tabular = log.is_tabular and options.kernel is None
    if options.kernel is None:
        options = options._replace(kernel=build_default_log_kernel(log))
    weights = make_uniform_weights(len(log))
    problem = _build_q_problem(
        log.points, weights, outcomes, log.action_space, options, is_tabular=is_tabular
    )
    row_count = len(problem.unique_points.row_weights)
    return problem if imputer is None else problem._replace(imputer=imputer.pad_rows(row_count))


def run_q_iteration(problem: QIterationProblem, progress: bool) -> QIterationResult:
    """Run Algorithm 3, check that the result is finite, and build its greedy policy."""
    unique_points = problem.unique_points
    description = f"fitting {np.count_nonzero(unique_points.row_weights):,} points"
    with open_progress_callback(description, 1, progress and not is_traced(problem)) as callback:
        message = "fitted_q has no derivative: apply jax.lax.stop_gradient to its inputs"
        inputs = forbid_input_derivatives(problem._replace(progress_callback=callback), message)
        result, pivots = _run_mixed_precision_pass(inputs)
    if not is_traced(result) and not np.isfinite(result.norms).all():
        step = np.flatnonzero(~np.isfinite(result.norms))[-1]
        raise ValueError(f"at step {step} a reward, a next observation or the kernel is NaN or infinite")
    policy = GreedyPolicy(
        basis=problem.build_q_basis(unique_points.select_centers(pivots)),
        values=result.params,
        features=unique_points.points.shape[1] - get_action_dim(problem.space),
        is_discounted=is_traced(problem.discount) or bool(problem.discount < 1),
        is_stationary=problem.is_stationary,
    )
    reward_range = get_array_namespace(result).stack([result.reward_ranges.min(), result.reward_ranges.max()])
    return QIterationResult(
        policy=policy,
        radii=cast_to_default(result.norms if problem.radii is None else problem.radii),
        rank=problem.rank,
        observed_reward_range=reward_range,
        max_feature_norm=compute_max_point_norm(problem.kernel, unique_points.points),
    )


def run_q_iteration_on_queries(
    oracle: Oracle,
    queries: Queries,
    outcomes: Outcomes,
    options: QIterationOptions,
    reward: Expansion | None = None,
) -> QIterationResult:
    """Run Algorithm 3 on the `outcomes` of simulator `queries`. If given, `reward` replaces their rewards."""
    points = queries.compute_points(oracle)
    problem = _build_q_problem(
        points, queries.weights, outcomes, oracle.space, options, capacity=queries.capacity
    )
    if reward is not None:
        padded_points = pad_with_copies(points, len(problem.unique_points.row_weights))
        problem = problem._replace(rewards=reward.evaluate_float64(padded_points))
    return run_q_iteration(problem, options.progress)
