"""`fit`, eq. (16): its defaults, validation and choice of solver."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int
from numpy.typing import ArrayLike

from pkjax._src.core.control_flow import run_until_converged
from pkjax._src.core.dataframes import check_same_index, encode_categories, get_column_names
from pkjax._src.core.devices import get_device_count, run_on_input_mesh
from pkjax._src.core.precision import (
    TripleFloat32,
    cast_to_default,
    copy_to_host,
    get_unit_roundoff,
    is_x64_enabled,
    jit_highest_precision,
    merge_float64,
    run_in_float64,
    split_float64,
)
from pkjax._src.core.pytree import Pytree, format_array, take_rows
from pkjax._src.core.rows import pad_with_copies
from pkjax._src.core.validation import (
    AnyArray,
    as_float_array,
    as_points,
    as_positive,
    as_positive_int,
    get_array_namespace,
    is_traced,
)
from pkjax._src.kernels.base import Kernel, KernelLike
from pkjax._src.kernels.binding import bind_and_check_kernel, needs_float64
from pkjax._src.kernels.dot_product import Constant
from pkjax._src.kernels.gram import Expansion
from pkjax._src.kernels.lengthscales import (
    compute_std_lengthscale,
    compute_weighted_mean,
    compute_weighted_std,
)
from pkjax._src.kernels.operators import BlockPartition, partition_points
from pkjax._src.kernels.stationary import Matern32
from pkjax._src.linalg.subspaces import SMALL_CAPACITY
from pkjax._src.measures import Measure, clip_unweighted_rows
from pkjax._src.regression.direct import (
    TARGET_BATCH_SIZE,
    RegressionProblem,
    RegressionSolution,
    UniquePoints,
    solve_eigh,
    solve_nystrom,
)
from pkjax._src.regression.implicit_diff import solve_implicit
from pkjax._src.regression.iterative import solve_iteratively, solve_with_validation
from pkjax._src.regression.low_rank import SUBSAMPLE_POINTS_PER_CENTER, select_pivots, solve_from_subsample
from pkjax._src.response.response import ConvergenceError
from pkjax._src.solvers.ridge_solvers import (
    MAX_SPECTRAL_POINTS,
    IterativeSolver,
    Krylov,
    Solver,
    SolverStats,
    Spectral,
    as_solver,
    check_spectral_size,
    select_iterative_solver,
)

# The largest intercept that the constant kernel represents, in standard deviations of y. A larger constant
# would dominate the Gram matrix, and the other term would lose digits.
_MAX_STANDARDIZED_MEAN = 10
# A trace reserves the memory of every attempt, used or not.
_MAX_TRACED_SPECTRAL_POINTS = 4000
# Up to this many points, one exact pass over them costs less than iterating from a subsample.
_MIN_SUBSAMPLED_POINTS = 5000
# The rounding error, relative to the largest target, above which a derivative is NaN.
_MAX_DERIVATIVE_ERROR = 3e-3
# Up to this many points in a block factorizing is faster than iterating, with and without a radius.
_MAX_DIRECT_POINTS, _MAX_DIRECT_VALIDATED_POINTS = 512, 2048
# An exact fit to this many distinct points takes about ten seconds for each product.
_MAX_EXACT_FIT_POINTS = 200_000


def as_radius(radius: ArrayLike, count: int, item_name: str) -> Float[AnyArray, "*count"] | None:
    """Validate a radius that is one number or one for each of `count` items. Returns None for "auto"."""
    if isinstance(radius, str) and radius == "auto":
        return None
    if radius is None or isinstance(radius, str):
        raise ValueError(f'radius must be "auto" or positive; got {radius!r}')
    radius = as_positive(radius, "radius", max_ndim=1, max_magnitude=math.inf)
    if radius.shape not in ((), (count,)):
        raise ValueError(
            f"radius must be one number, or one for each {item_name} ({count}); got {len(radius)}"
        )
    return radius


def _make_default_kernel(x: Float[AnyArray, "N d"], weights: Float[AnyArray, " N"]) -> Kernel:
    return Matern32(compute_std_lengthscale(x, weights))


def _make_intercept_kernel(
    y: Float[AnyArray, "N T"], weights: Float[AnyArray, " N"]
) -> tuple[Kernel, Float[AnyArray, " T"]]:
    """Return a constant kernel in which the clipped mean of `y` has a small norm, and the remainder."""
    xp = get_array_namespace(y, weights)
    mean, std = compute_weighted_mean(y, weights), compute_weighted_std(y, weights)
    intercept = xp.clip(mean, -_MAX_STANDARDIZED_MEAN * std, _MAX_STANDARDIZED_MEAN * std)
    return (1 + ((intercept / xp.where(std > 0, std, 1)) ** 2).max()) * Constant(), mean - intercept


def as_rank(rank: int | None, point_count: int) -> int | None:
    if rank is None:
        return None
    if (rank := min(as_positive_int(rank, "rank"), point_count)) > MAX_SPECTRAL_POINTS:
        raise ValueError(f"rank must be at most {MAX_SPECTRAL_POINTS:,}; got {rank:,}")
    return rank


class _FitSolution(NamedTuple):
    coefficients: TripleFloat32
    norm: Float[Array, " T"]
    ridge: Float[Array, " T"]
    is_interior: Bool[Array, " T"]
    is_converged: Bool[Array, " T"]
    stats: SolverStats
    # The indices of the Nystrom centers, or None for an exact fit.
    pivots: Int[Array, " r"] | None


class _SolverAttempt(NamedTuple):
    solver_name: str
    dtype: DTypeLike
    # Returns the solution, and each target's step count.
    run: Callable[[], tuple[RegressionSolution, Int[AnyArray, " T"]]]


def _list_attempts(
    problem: RegressionProblem, blocks: BlockPartition, pivots: Array | None
) -> Iterator[_SolverAttempt]:
    """Yield the solvers to try, in order of increasing cost."""
    widest_dtype = problem.rtol.dtype
    point_count = len(problem.unique_points.points)
    zero_steps = np.zeros(len(problem.targets), np.int32)
    if pivots is not None:
        min_point_count = 4 * SUBSAMPLE_POINTS_PER_CENTER * len(pivots)
        if problem.try_float32 and point_count > min_point_count > _MIN_SUBSAMPLED_POINTS:
            yield _SolverAttempt("Nystrom", np.float32, lambda: solve_from_subsample(problem, pivots))
        yield _SolverAttempt("Nystrom", widest_dtype, lambda: (solve_nystrom(problem, pivots), zero_steps))
        return
    direct = _SolverAttempt("Spectral", widest_dtype, lambda: (solve_eigh(problem, blocks), zero_steps))
    if not problem.is_iterative:
        yield direct
        return

    def make_iterative_attempt(dtype: DTypeLike, max_steps: int | None = None) -> _SolverAttempt:
        solver = problem.solver or select_iterative_solver(point_count, dtype, has_large_ridge=True)
        assert isinstance(solver, IterativeSolver)
        max_steps = max_steps or (solver.default_max_steps if dtype == widest_dtype else solver.capacity)
        run = functools.partial(solve_iteratively, problem, solver, dtype, max_steps)
        return _SolverAttempt(type(solver).__name__, dtype, run)

    if problem.radius is None:
        yield _SolverAttempt(
            type(problem.solver or Krylov()).__name__, widest_dtype, lambda: solve_with_validation(problem)
        )
        return
    if problem.try_float32 and widest_dtype != np.float32:
        yield make_iterative_attempt(np.float32)
    block_size = blocks.indices.shape[1]
    max_size = _MAX_TRACED_SPECTRAL_POINTS if is_traced(problem) else MAX_SPECTRAL_POINTS
    # A factorization would put the whole Gram matrix on one device.
    if problem.solver is not None or block_size > max_size or get_device_count() > 1:
        yield make_iterative_attempt(widest_dtype)
    else:
        # This number of products costs about as much as the factorization.
        yield make_iterative_attempt(widest_dtype, SMALL_CAPACITY + block_size // 8)
        yield direct


@run_in_float64
@jit_highest_precision
def _compute_mean_diagonal(problem: RegressionProblem) -> Float[Array, ""]:
    return problem.mean_diagonal


def _get_target_scales(problem: RegressionProblem) -> Float[Array, " T"]:
    """Return the largest magnitude of each target on the rows of positive weight, or 1 if that is 0."""
    xp = get_array_namespace(problem.targets, problem.unique_points.row_weights)
    magnitudes = xp.where(problem.unique_points.row_weights > 0, xp.abs(problem.targets), 0).max(1)
    return xp.where(magnitudes > 0, magnitudes, 1)


@run_in_float64
def _run_attempts(problem: RegressionProblem, blocks: BlockPartition) -> _FitSolution:
    # The solvers square the targets, some in float32, so the targets are scaled to at most 1.
    scales = _get_target_scales(problem)
    problem = problem._replace(
        unique_points=problem.unique_points.block_constant_folding(),
        targets=problem.targets / scales[:, None],
        radius=None if problem.radius is None else problem.radius / scales,
    )
    pivots = None
    if problem.rank is not None:
        pivots = copy_to_host(select_pivots(problem.kernel, problem.unique_points, problem.rank))
    attempts = list(_list_attempts(problem, blocks, pivots))
    names = tuple(attempt.solver_name for attempt in attempts)

    def run_attempt(index: int) -> tuple[RegressionSolution, SolverStats]:
        solution, step_count = copy_to_host(attempts[index].run())
        return solution, SolverStats.create(step_count, index, attempts[index].dtype, names)

    runs = (functools.partial(run_attempt, index) for index in range(len(attempts)))
    solution, stats = run_until_converged(lambda result: result[0].is_converged.all(), runs)
    return _FitSolution(
        coefficients=TripleFloat32.from_array(solution.coefficients * scales[:, None]),
        norm=solution.norm * scales,
        ridge=solution.ridge,
        is_interior=solution.is_interior,
        is_converged=solution.is_converged,
        stats=stats,
        pivots=pivots,
    )


def _scale_rows(coefficients: TripleFloat32, factors: Float[Array, " T"]) -> TripleFloat32:
    return jax.tree.map(lambda part: part * factors[:, None], coefficients)


_solve_differentiably = jax.custom_jvp(_run_attempts)


@_solve_differentiably.defjvp
def _compute_fit_jvp(primals: Any, tangents: Any) -> tuple[_FitSolution, _FitSolution]:
    problem, blocks = jax.lax.stop_gradient(primals)
    # Implicit differentiation needs an accurate ridge, which the float32 attempts don't guarantee.
    rtol = jax.tree.map(lambda part: part / 100, problem.rtol)
    solution = _run_attempts(problem._replace(rtol=rtol, try_float32=False), blocks)

    def solve_at_ridge(problem: RegressionProblem) -> tuple[TripleFloat32, Array, Array]:
        return solve_implicit(problem, solution.pivots, solution.ridge, solution.is_interior)

    outputs, output_tangents = jax.jvp(solve_at_ridge, primals[:1], tangents[:1])
    coefficients, norm, ridge = outputs
    coefficient_tangent, norm_tangent, ridge_tangent = output_tangents
    if not is_x64_enabled():
        # Tangents are rounded to float32, where cancellation between large coefficients would dominate them.
        coefficient_norms = jnp.linalg.norm(coefficients.high, axis=1)
        errors = coefficient_norms * get_unit_roundoff(solution.norm) * _compute_mean_diagonal(problem)
        max_errors = _MAX_DERIVATIVE_ERROR * jnp.abs(merge_float64(problem.targets, np.float32)).max(1)
        coefficient_tangent = _scale_rows(coefficient_tangent, jnp.where(errors <= max_errors, 1, jnp.nan))
    zeros = jax.tree.map(jax.custom_derivatives.zero_from_primal, solution)
    return (
        solution._replace(coefficients=coefficients, norm=norm, ridge=ridge),
        zeros._replace(coefficients=coefficient_tangent, norm=norm_tangent, ridge=ridge_tangent),
    )


class Fit(Pytree):
    """The result of `fit`. Call it on points [m, d] for values [m], or [m, k] if `y` had k columns.

    The numeric attributes are scalars, or have shape [k] if `y` had k columns.

    Attributes:
        function: The kernel expansion, with `points` and `coefficients`.
        offset: The constant added to `function`. It is 0 unless `kernel` and `radius` are the defaults and
            the mean of `y` is more than 10 standard deviations from 0.
        norm: The RKHS norm of `function`.
        radius: The limit on the norm. For `radius="auto"` it equals `norm`.
        ridge: The multiplier of the constraint: the fit minimizes the mean squared error plus
            `ridge * norm**2`.
        converged: Whether the solver reached `rtol`.
        stats: The solver that produced the fit, and its step count. None for a fit loaded from a file that
            does not record them.

    Example:
        >>> f = pk.fit([1, 2], [2, 4], kernel=pk.kernels.Linear(), radius=5)
        >>> round(float(f([3])[0]), 3)
        6.0
    """

    _: dataclasses.KW_ONLY
    function: Expansion
    offset: Float[AnyArray, "*k"]
    norm: Float[AnyArray, "*k"]
    radius: Float[AnyArray, "*k"]
    ridge: Float[AnyArray, "*k"]
    converged: Bool[AnyArray, "*k"]
    stats: SolverStats | None = None

    @property
    def kernel(self) -> Kernel:
        """The kernel of `function`."""
        return self.function.kernel

    def __call__(self, x: ArrayLike) -> Float[Array, "m *k"]:
        """Evaluate the fit at the points `x` [m, d]."""
        return cast_to_default(self.function.evaluate_float64(x).T + self.offset)

    def predict(self, x: ArrayLike) -> Float[Array, "m *k"]:
        """Evaluate the fit, as calling it does.

        Args:
            x: Points [m, d]. A DataFrame's columns are matched by name.

        Returns:
            The values [m], or [m, k] if `y` had k columns.

        Example:
            >>> f = pk.fit([1, 2], [2, 4], kernel=pk.kernels.Linear(), radius=5)
            >>> round(float(f.predict([3])[0]), 3)
            6.0
        """
        return self(x)

    def score(self, x: ArrayLike, y: ArrayLike, weights: ArrayLike | None = None) -> Float[Array, ""]:
        """Compute the coefficient of determination R^2, averaged over the columns of `y`.

        As in scikit-learn, a constant column scores 1 if it is predicted exactly and 0 otherwise, and a
        single row scores NaN.

        Args:
            x: Points [m, d].
            y: Targets [m], or [m, k] if the fit has k columns.
            weights: Non-negative row weights [m]. They are uniform by default.

        Returns:
            One minus the ratio of the mean squared error to the variance of `y`.

        Raises:
            ValueError: If the shape of `y` or `weights` does not match the predictions.

        Example:
            >>> f = pk.fit([1, 2], [2, 4], kernel=pk.kernels.Linear(), radius=5)
            >>> round(float(f.score([1, 3], [2, 7])), 3)
            0.92
        """
        check_same_index(x=x, y=y, weights=weights)
        predictions = self.function.evaluate_float64(x).T + self.offset
        predictions = predictions.reshape(row_count := len(predictions), -1)
        targets = _as_targets(y, row_count).reshape(row_count, -1)
        if targets.shape != predictions.shape:
            raise ValueError(
                f"y must have the fit's {predictions.shape[1]} column(s); got {targets.shape[1]}"
            )
        weights = Measure(np.zeros(row_count), weights).weights
        xp = get_array_namespace(predictions, targets, weights)
        errors = compute_weighted_mean(clip_unweighted_rows(targets - predictions, weights) ** 2, weights)
        variances = compute_weighted_std(clip_unweighted_rows(targets, weights), weights) ** 2
        scores = xp.where(variances > 0, 1 - errors / xp.where(variances > 0, variances, 1), errors == 0)
        return cast_to_default(scores.mean() * (1 if row_count > 1 else np.nan))

    def __repr__(self) -> str:
        return (
            f"Fit(norm={format_array(self.norm)}, radius={format_array(self.radius)}, kernel={self.kernel})"
        )


def _as_targets(y: ArrayLike, row_count: int) -> Float[AnyArray, "N *k"]:
    y = as_float_array(y, "y", may_round=True)
    if y.ndim not in (1, 2) or len(y) != row_count or y.size == 0:
        raise ValueError(
            f"y must have a row for each point of x, shape ({row_count},) or ({row_count}, k); got {y.shape}"
        )
    return y


@run_on_input_mesh
def fit(
    x: ArrayLike,
    y: ArrayLike,
    *,
    kernel: KernelLike | None = None,
    radius: ArrayLike | Literal["auto"] = "auto",
    weights: ArrayLike | None = None,
    rank: int | None = None,
    solver: Solver | None = None,
    rtol: float = 1e-3,
    throw: bool = True,
) -> Fit:
    """Fit the function of norm at most `radius` with the least weighted squared error, eq. (16).

    Args:
        x: Points [n, d], or [n] for one column.
        y: Targets [n], or [n, k] for k separate fits that share their work.
        kernel: A `Kernel`, or a function of two points. The default is `Matern32` with lengthscales from
            `x`, plus a constant kernel if `radius` is "auto".
        radius: A positive number, one for each column of `y`, or "auto" for generalized cross-validation.
        weights: Non-negative row weights [n]. They are uniform by default.
        rank: If given, restricts the fit to the span of this many centers.
        solver: A solver from `pk.solvers`, by default chosen by the problem size. It excludes `rank`.
        rtol: The relative tolerance of the fitted function.
        throw: What happens if `rtol` is not reached. If True, a concrete call raises, and a traced call
            returns NaN. If False, both return the best fit, with `converged=False`.

    Returns:
        A `Fit`, which is callable on new points.

    Raises:
        ConvergenceError: If a concrete call does not reach `rtol`, and `throw` is True.
        ValueError: If an argument is invalid, or `x` has over 200,000 distinct points and `rank` is None.

    Example:
        >>> f = fit([0, 0], [0, 2], kernel=pk.kernels.Gaussian(), radius=0.5)
        >>> round(float(f([0])[0]), 6), round(float(f.norm), 6)
        (0.5, 0.5)
    """
    if as_solver(solver) is not None and rank is not None:
        raise ValueError(f"a fit with rank={rank} has its own solver, so pass only one of rank and solver")
    check_same_index(x=x, y=y, weights=weights)
    x = encode_categories(x, "x") if kernel is None else x
    column_names = get_column_names(x)
    sample = Measure(as_points(x, "x"), weights)
    x, weights = clip_unweighted_rows(sample.points, sample.weights), sample.weights
    y = _as_targets(y, len(x))
    rtol = as_positive(rtol, "rtol")
    targets = clip_unweighted_rows(y.reshape(len(x), -1), weights)
    target_count = targets.shape[1]
    radii = as_radius(radius, target_count, "column of y")
    if radii is not None:
        radii = get_array_namespace(radii).broadcast_to(radii, target_count)
    offset: AnyArray = np.zeros(target_count)
    if kernel is None:
        kernel = _make_default_kernel(x, weights)
        if radii is None:
            constant_kernel, offset = _make_intercept_kernel(targets, weights)
            kernel = kernel + constant_kernel
            targets = targets - offset
    kernel = bind_and_check_kernel(kernel, x=x)
    unique_points = UniquePoints.create(x, weights)
    targets = pad_with_copies(targets, len(unique_points.row_weights))
    indices = unique_points.point_indices
    point_count = len(x) if indices is None else int(indices.max()) + 1
    rank = as_rank(rank, point_count)
    if rank is None and point_count > _MAX_EXACT_FIT_POINTS:
        raise ValueError(
            f"x has {point_count:,} points, past the limit of {_MAX_EXACT_FIT_POINTS:,} for an exact fit; "
            "pass a rank, such as rank=1000"
        )
    blocks = None if rank else partition_points(kernel, [unique_points.points])[0]
    # The cost of iterating grows with the number of target batches, while one factorization serves them all.
    batch_count = 1 + target_count // TARGET_BATCH_SIZE
    max_size = (_MAX_DIRECT_VALIDATED_POINTS if radii is None else _MAX_DIRECT_POINTS) * batch_count
    is_iterative = blocks is not None and blocks.indices.shape[1] > min(max_size, MAX_SPECTRAL_POINTS)
    if blocks is not None and solver is not None:
        check_spectral_size(solver, min(point_count, blocks.indices.shape[1]), "x")
        is_iterative = not isinstance(solver, Spectral)
    try_float32 = (
        (is_iterative or bool(rank))
        and target_count <= TARGET_BATCH_SIZE
        and not needs_float64(kernel, [unique_points.points])
    )
    row_count = None if is_traced(unique_points) else np.int32(point_count)
    problem = RegressionProblem(
        kernel=kernel,
        unique_points=unique_points,
        targets=targets.T,
        radius=radii,
        rtol=rtol,
        row_count=row_count,
        solver=solver,
        rank=rank,
        is_iterative=is_iterative,
        try_float32=try_float32,
    )

    if is_traced(problem):
        solution = _solve_differentiably(*split_float64((problem, blocks)))
        # Multiplying, unlike selecting, makes the gradient NaN too.
        mask = jnp.where(solution.is_converged | (not throw), 1, jnp.nan)
        coefficients = _scale_rows(solution.coefficients, mask)
        solution = solution._replace(coefficients=coefficients, norm=solution.norm * mask)
    else:
        solution = _run_attempts(problem, blocks)
        if not np.isfinite(solution.norm).all():
            raise ValueError("the kernel gave NaN or infinity on x; check it on repeated and extreme points")
        if throw and not solution.is_converged.all():
            raise ConvergenceError(
                f"fit did not converge to rtol={rtol:g} in {solution.stats.step_count.max()} steps on "
                f"{point_count:,} points. {'Raise rtol' if radii is None else 'Decrease radius'}, "
                f"{'set rank' if solver is None else 'raise max_steps of the solver'}, or pass throw=False"
            )

    def match_y_shape(tree: Any) -> Any:
        return tree if y.ndim == 2 else jax.tree.map(lambda leaf: leaf[0], tree)

    centers = unique_points.select_centers(solution.pivots)
    coefficients = solution.coefficients
    if rank is None and not is_traced(problem):
        centers = take_rows(centers, slice(point_count))
        coefficients = take_rows(coefficients, np.s_[:, :point_count])
    return Fit(
        function=Expansion(
            kernel=kernel, points=centers, coefficients=match_y_shape(coefficients), column_names=column_names
        ),
        offset=match_y_shape(offset),
        norm=cast_to_default(match_y_shape(solution.norm)),
        radius=cast_to_default(match_y_shape(solution.norm if radii is None else radii)),
        ridge=cast_to_default(match_y_shape(solution.ridge)),
        converged=match_y_shape(solution.is_converged),
        stats=match_y_shape(solution.stats),
    )
