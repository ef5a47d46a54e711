"""Nystrom fits of large data sets: center selection, and a float32 solver preconditioned by a subsample."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Array, Float, Int

from pkjax._src.core.precision import cast_floats, get_unit_roundoff, jit_highest_precision
from pkjax._src.core.pytree import map_rows, take_rows
from pkjax._src.core.validation import AnyArray, get_array_namespace
from pkjax._src.kernels.base import Kernel
from pkjax._src.kernels.tiles import multiply_gram, sum_over_tiles
from pkjax._src.linalg.floating_point import safe_divide, safe_sqrt
from pkjax._src.linalg.matrices import compute_masked_whitener, sample_weighted_indices
from pkjax._src.linalg.ridge_selection import (
    CrossValidation,
    DegreesOfFreedom,
    TargetSpectrum,
    find_ridge_for_radius,
)
from pkjax._src.linalg.subspaces import (
    SMALL_CAPACITY,
    DavidsonOptions,
    DavidsonProgress,
    Eigenbasis,
    Iterate,
    Subspace,
    solve_in_subspace,
)
from pkjax._src.regression.direct import (
    MIN_RELATIVE_RIDGE,
    RegressionProblem,
    RegressionSolution,
    UniquePoints,
    compute_feature_covariance,
    compute_nystrom_whitener,
)

_CENTER_BLOCK_SIZE = 128
# The number of candidate points per center, and its minimum in total.
_CANDIDATES_PER_CENTER, _MIN_CANDIDATES = 3, 3072
# The number of proposals per center, and of the candidates on which their gains are compared.
_PROPOSALS_PER_CENTER, _MAX_SCORING_POINTS = 3, 1024
_MAX_CORRECTION_STEPS = 23
# The size of the subsample that preconditions a Nystrom fit, per center.
SUBSAMPLE_POINTS_PER_CENTER = 12
# Cross-validation updates the ridge for this many passes over the data, after which it is fixed.
_VALIDATION_PASS_COUNT = 4


def _sample_stratified(
    weights: Float[Array, " n"], count: int
) -> tuple[Int[Array, " count"], Float[Array, " count"]]:
    """Sample an index from each of `count` strata of equal weight. Returns them with uniform weights."""
    offsets = jax.random.uniform(jax.random.key(0), (count,), jnp.float32)
    cumulative = weights.cumsum()
    indices = jnp.searchsorted(
        cumulative, (jnp.arange(count) + offsets).astype(cumulative.dtype) / count * cumulative[-1]
    )
    return jnp.minimum(indices, len(weights) - 1), jnp.full(count, 1 / count, weights.dtype)


def _accept_proposals(gram: Float[Array, "b b"], thresholds: Float[Array, " b"], capacity: Array) -> Array:
    """Accept, in order, up to `capacity` proposals whose conditional variance exceeds their threshold."""

    def accept_next(state: tuple[Array, Array], i: Array) -> tuple[tuple[Array, Array], Array]:
        schur_complement, capacity = state
        is_accepted = (schur_complement[i, i] > thresholds[i]) & (capacity > 0)
        row = jnp.where(is_accepted, schur_complement[i] * jax.lax.rsqrt(schur_complement[i, i]), 0)
        return (schur_complement - jnp.outer(row, row), capacity - is_accepted), is_accepted

    return jax.lax.scan(accept_next, (gram, capacity), jnp.arange(len(gram)))[1]


def _sort_points(unique_points: UniquePoints) -> Int[AnyArray, " n"]:
    """Return indices that sort the points, whatever the rows' order and each column's unit and origin."""
    if unique_points.point_indices is not None:
        # Deduplication has sorted them.
        return np.arange(len(unique_points.points), dtype=np.int32)
    xp = get_array_namespace(unique_points)
    points, weights = xp.asarray(unique_points.points), xp.asarray(unique_points.row_weights)
    # NumPy reduces contiguous columns several times as fast.
    points = np.asfortranarray(points) if xp is np else points
    low = points.min(0)
    ranges = points.max(0) - low
    cosines = np.cos(np.arange(1, len(low) + 1)).astype(points.dtype)
    projections = (points - low) @ (cosines / xp.where(ranges > 0, ranges, 1))
    # Keys are in [0, 1]. The weights break ties between equal points, and put the padding last.
    keys = xp.where(weights > 0, (projections + len(low) + weights / weights.max()) / (2 * len(low) + 2), 1)
    # One sort of integers whose low bits are the indices is several times as fast as `argsort`.
    dtype = np.dtype(f"i{keys.dtype.itemsize}")
    index_bits = len(keys).bit_length()
    packed = (keys * 2.0 ** (8 * dtype.itemsize - 2 - index_bits)).astype(dtype) << index_bits
    return (xp.sort(packed | xp.arange(len(keys), dtype=dtype)) % (1 << index_bits)).astype(np.int32)


@jax.default_matmul_precision("highest")
def select_pivots(kernel: Kernel, unique_points: UniquePoints, rank: int) -> Int[Array, " rank"]:
    """Return the indices of `rank` Nystrom centers, padded with -1, by blocked pivoted Cholesky.

    Each block keeps the random proposals that explain the most residual variance.
    """
    return _select_sorted_pivots(kernel, unique_points, _sort_points(unique_points), rank)


@functools.partial(jax.jit, static_argnums=3)
def _select_sorted_pivots(
    kernel: Kernel, unique_points: UniquePoints, order: Int[Array, " n"], rank: int
) -> Int[Array, " rank"]:
    points, weights = unique_points.points, unique_points.weights[order]
    max_candidates = max(_CANDIDATES_PER_CENTER * rank, _MIN_CANDIDATES)
    candidates, weights = (
        _sample_stratified(weights, max_candidates)
        if len(points) > max_candidates
        else (jnp.arange(len(points)), weights)
    )
    candidates = order[candidates]
    points = points[candidates]
    block_size = min(_CENTER_BLOCK_SIZE, rank, len(candidates))
    diagonal = kernel.diagonal(points)
    tolerance = get_unit_roundoff(diagonal) ** (2 / 3) * jnp.where(weights > 0, diagonal, 0).max()

    scoring_columns = slice(None, None, -(-len(candidates) // _MAX_SCORING_POINTS))

    def add_block(state: tuple[Array, ...]) -> tuple[Array, ...]:
        round_index, pivot_count, pivots, factor, variances = state

        def compute_residual_gram(rows: Array, columns: slice) -> Array:
            return kernel.block(points[rows], points[columns]) - factor[:, rows].T @ factor[:, columns]

        # An equal mixture of the data distribution and of its reweighting by the residual variance.
        probabilities = weights * jnp.where(variances > 0, 1 + variances / (weights @ variances), 0)
        proposed = sample_weighted_indices(
            probabilities, min(_PROPOSALS_PER_CENTER * block_size, len(candidates)), round_index
        )
        gains = safe_divide(
            compute_residual_gram(proposed, scoring_columns) ** 2 @ weights[scoring_columns],
            variances[proposed],
        )
        gains = jnp.where(probabilities[proposed] > 0, gains + (weights * variances)[proposed] / 100, 0)
        gains, best_indices = jax.lax.top_k(gains, block_size)
        proposed = proposed[best_indices]
        rows = compute_residual_gram(proposed, slice(None))
        # A proposal that the others nearly explain would make the factor ill-conditioned.
        thresholds = jnp.where(gains > gains[0] / 32, variances[proposed] / 8 + tolerance / 2, jnp.inf)
        is_accepted = _accept_proposals(rows[:, proposed], thresholds, rank - pivot_count)
        rows = compute_masked_whitener(rows[:, proposed], is_accepted) @ rows
        positions = jnp.where(is_accepted, pivot_count + is_accepted.cumsum() - 1, rank)
        variances = (variances - (rows**2).sum(0)).at[proposed].multiply(~is_accepted & is_accepted.any())
        pivots = pivots.at[positions].set(candidates[proposed].astype(np.int32))
        factor = factor.at[positions].set(rows)
        return (
            round_index + 1,
            pivot_count + is_accepted.sum(),
            pivots,
            factor,
            jnp.where(variances > tolerance, variances, 0),
        )

    def should_continue(state: tuple[Array, ...]) -> Array:
        round_index, pivot_count, _, _, variances = state
        return (pivot_count < rank) & (variances @ weights > 0) & (round_index <= len(candidates))

    factor = jnp.zeros((rank, len(candidates)), diagonal.dtype)
    initial_state: tuple[Array, ...] = (
        jnp.array(1),
        jnp.array(0),
        jnp.full(rank, -1, np.int32),
        factor,
        diagonal,
    )
    return jax.lax.while_loop(should_continue, add_block, initial_state)[2]


@jit_highest_precision
def solve_from_subsample(
    problem: RegressionProblem, pivots: Int[Array, " r"]
) -> tuple[RegressionSolution, Array]:
    """Solve eq. (16) on the centers at `pivots` in float32, preconditioned by the covariance of a subsample.

    Returns the solution, and the number of passes over the data for each target.
    """
    unique_points = problem.unique_points
    widest_dtype = problem.rtol.dtype
    scale = problem.mean_diagonal
    whitener = compute_nystrom_whitener(problem.kernel, unique_points.points, pivots)
    kernel, points, weights = cast_floats(
        (problem.kernel, unique_points.points, unique_points.weights), np.float32
    )
    centers = points[pivots]
    # The centers themselves are in the subsample, so that no feature is missing from it.
    rows, subsample_weights = _sample_stratified(weights, SUBSAMPLE_POINTS_PER_CENTER * len(pivots))
    subsample = jnp.append(rows, pivots)
    subsample_weights = jnp.append(subsample_weights, weights[pivots] * (pivots >= 0))
    moments = compute_feature_covariance(
        kernel, points[subsample], subsample_weights, centers, whitener.astype(np.float32)
    )
    eigenvalues, eigenvectors = cast_floats(jnp.linalg.eigh(moments), widest_dtype)
    eigenvalues = jnp.maximum(eigenvalues, 0)
    transform = eigenvectors.T @ whitener
    sqrt_eigenvalues = safe_sqrt(eigenvalues)
    validation = CrossValidation(
        DegreesOfFreedom.from_eigenvalues(eigenvalues, unique_points.weighted_row_count),
        MIN_RELATIVE_RIDGE * scale,
    )

    def run_pass(theta: Array, y: Array | None = None) -> Array:
        """Return the mean of k(centers, x) f(x) over the data, for the function f with weights `theta`.

        If `y` is given, append the mean of k(centers, x) (y - f(x)), and the mean of (y - f(x))^2.
        """
        coefficients = (theta @ transform).astype(np.float32)

        def sum_tile(kernel: Kernel, centers: Array, coefficients: Array, x: Array, rows: Array) -> Array:
            tile = kernel.block(centers, x)
            values = coefficients @ tile
            if y is None:
                return (tile @ (rows[0] * values)).astype(widest_dtype)
            residuals = rows[1] - values
            sums = (rows[0] * jnp.stack([values, residuals])) @ tile.T
            return jnp.append(sums, rows[0] @ residuals**2).astype(widest_dtype)

        rows = weights[None] if y is None else jnp.stack([weights, y])
        return sum_over_tiles(Partial(sum_tile, kernel, centers, coefficients), points, rows, len(pivots))

    def get_curvature(ridge: Array) -> Array:
        return eigenvalues + ridge + MIN_RELATIVE_RIDGE * scale

    def solve_target(y: Array, radius: Array | None) -> tuple[RegressionSolution, Array]:
        means, within_variance = unique_points.aggregate_targets(y)
        float32_means = means.astype(np.float32)
        weighted_means = subsample_weights * float32_means[subsample]
        embedding = multiply_gram(kernel, centers, points[subsample], weighted_means[None])[0]
        subsample_target = transform @ embedding.astype(widest_dtype)
        # Starting near the solution keeps the float32 errors proportional to the residual.
        initial_theta = subsample_target / (eigenvalues + jnp.median(eigenvalues) + 1e-6 * scale)
        sums = run_pass(initial_theta, float32_means)
        image, residual_sums = sums[:-1].reshape(2, -1) @ transform.T
        target = image + residual_sums
        initial_norm = jnp.linalg.norm(initial_theta)
        mean_square = sums[-1] + within_variance + initial_theta @ (target + residual_sums)

        def choose_ridge(basis: Eigenbasis, progress: DavidsonProgress, _: Array) -> Iterate:
            sqrt_ritz_values = safe_sqrt(basis.eigenvalues)
            spectrum = TargetSpectrum(
                basis.eigenvalues, safe_divide(basis.project(target), sqrt_ritz_values), jnp.zeros_like(scale)
            )
            ridge, is_interior = (
                (progress.ridge, jnp.array(True))
                if radius is None
                else find_ridge_for_radius(spectrum, radius)
            )
            coordinates = sqrt_ritz_values * spectrum.compute_solution(ridge)
            theta, image = basis.expand(coordinates), basis.multiply(coordinates)
            is_ridge_final = progress.basis_size > (_VALIDATION_PASS_COUNT if radius is None else 0)
            if radius is None:
                # The subsample's quadratic loss, shifted to match the full loss and its gradient at theta.
                gradient = safe_divide(target - image, sqrt_eigenvalues)
                residual_square = mean_square - theta @ (2 * target - image) - gradient @ gradient
                choice = validation.select_ridge(
                    TargetSpectrum(
                        eigenvalues,
                        gradient + sqrt_eigenvalues * theta,
                        jnp.maximum(residual_square, within_variance),
                    )
                )
                ridge, is_interior = jnp.where(is_ridge_final, ridge, choice.ridge), choice.is_interior
            residual = target - image - ridge * theta
            curvature = get_curvature(ridge)
            coefficients = theta @ transform
            noise = (
                coefficients @ coefficients * len(pivots)
                + sums[-1] * ((transform**2).sum(1) / curvature).sum()
            )
            rounding = (get_unit_roundoff(float32_means) * scale) ** 2 * noise / len(means)
            tolerance = problem.rtol**2 * (theta @ image)
            is_converged = is_ridge_final & (residual @ (residual / curvature) + rounding <= tolerance)
            solution = RegressionSolution(
                coefficients=coefficients,
                norm=jnp.linalg.norm(theta),
                ridge=ridge,
                is_interior=is_interior,
                is_converged=is_converged,
            )
            is_finished = is_converged | (is_ridge_final & ~(rounding < tolerance))
            return Iterate(
                result=solution,
                coordinates=coordinates,
                residual=residual,
                ridge=ridge,
                is_finished=is_finished,
            )

        subspace = Subspace.create(SMALL_CAPACITY, initial_theta)
        solution, step_count = solve_in_subspace(
            lambda theta: transform @ run_pass(theta),
            lambda residual, ridge: residual / get_curvature(ridge),
            choose_ridge,
            jnp.zeros(1),
            subspace.append(safe_divide(initial_theta, initial_norm), safe_divide(image, initial_norm)),
            DavidsonOptions(target, jnp.zeros_like(scale), _MAX_CORRECTION_STEPS),
        )
        return take_rows((solution, step_count + 1), 0)

    return map_rows(solve_target, problem.targets, problem.radius)
