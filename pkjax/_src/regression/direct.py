"""The regression problem of eq. (16), and its direct solution in an eigenbasis."""

import abc
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Array, Bool, Float, Int

from pkjax._src.core.devices import map_sharded
from pkjax._src.core.precision import TripleFloat32, jit_highest_precision
from pkjax._src.core.pytree import Pytree, map_rows, static
from pkjax._src.core.rows import get_bucket_size, pad_with_copies, pad_with_zeros
from pkjax._src.core.validation import AnyArray, is_traced
from pkjax._src.kernels.base import Kernel, Points
from pkjax._src.kernels.operators import BlockPartition
from pkjax._src.kernels.tiles import RowCount, multiply_gram, sum_over_tiles
from pkjax._src.linalg.floating_point import safe_divide, safe_sqrt
from pkjax._src.linalg.matrices import compute_group_eigenpairs, compute_masked_whitener
from pkjax._src.linalg.ridge_selection import (
    CrossValidation,
    DegreesOfFreedom,
    TargetSpectrum,
    find_ridge_for_radius,
    mask_numerical_rank,
)
from pkjax._src.linalg.subspaces import Vector
from pkjax._src.measures import Measure, deduplicate_and_pad
from pkjax._src.solvers.ridge_solvers import Solver, compute_weighted_eigenpairs

# The smallest ridge that float64 can resolve, relative to the mean of k(z, z).
MIN_RELATIVE_RIDGE = 1e-10
# The number of targets that share each Gram product.
TARGET_BATCH_SIZE = 12


class UniquePoints(Pytree):
    """The n distinct points among N weighted rows."""

    points: Float[AnyArray, "n d"]
    # The index of each row's point, or None if the rows are the points.
    point_indices: Int[np.ndarray, " N"] | None
    # These sum to 1.
    row_weights: Float[AnyArray, " N"]

    @staticmethod
    def create(points: Float[AnyArray, "N d"], weights: Float[AnyArray, " N"]) -> "UniquePoints":
        """Deduplicate concrete `points`, and pad the points and the rows to bucket sizes with zero weights.

        The caller pads its targets with `pad_with_copies(y, len(unique_points.row_weights))`.
        """
        if is_traced(points):
            return UniquePoints(points, None, weights)
        padded, indices = deduplicate_and_pad(
            Measure._create_unchecked(points=points, weights=np.ones(len(points)))
        )
        row_count = get_bucket_size(len(points))
        return UniquePoints(
            padded.points,
            None if isinstance(indices, slice) else pad_with_copies(indices.astype(np.int32), row_count),
            pad_with_zeros(weights, row_count),
        )

    def block_constant_folding(self) -> "UniquePoints":
        """Add a barrier in a trace, where XLA would spend seconds constant-folding the weights."""
        return jax.lax.optimization_barrier(self) if is_traced(self) else self

    def select_centers(self, pivots: Int[AnyArray, " r"] | None) -> TripleFloat32:
        """Return the points at `pivots`, or all if that is None, in full precision."""
        if pivots is None or not is_traced(pivots):
            return TripleFloat32.from_array(self.points if pivots is None else self.points[pivots])
        return jax.tree.map(lambda part: jnp.asarray(part)[pivots], TripleFloat32.from_array(self.points))

    def sum_by_point(self, values: Float[AnyArray, " N"]) -> Float[Array, " n"]:
        if self.point_indices is None:
            return values  # type: ignore[return-value]
        return jax.ops.segment_sum(values, self.point_indices, len(self.points))

    @property
    def weights(self) -> Float[Array, " n"]:
        return self.sum_by_point(self.row_weights)

    @property
    def weighted_row_count(self) -> Float[Array, ""]:
        return (self.row_weights > 0).sum().astype(self.row_weights.dtype)

    def aggregate_targets(self, y: Float[Array, " N"]) -> tuple[Float[Array, " n"], Float[Array, ""]]:
        """Return the mean of `y` at each point, and the within-point variance, which no function explains."""
        if self.point_indices is None:
            return y, jnp.zeros((), y.dtype)
        means = safe_divide(self.sum_by_point(self.row_weights * y), self.weights)
        return means, jnp.matmul(self.row_weights, (y - means[self.point_indices]) ** 2)


class _SpectralFit(NamedTuple):
    # In the basis's coordinates.
    solution: Array
    norm: Float[Array, ""]
    ridge: Float[Array, ""]
    is_interior: Bool[Array, ""]
    # The approximate factor by which a relative error in the Gram matrix grows in the fitted values.
    error_amplification: Float[Array, ""]


def solve_in_spectrum(spectrum: TargetSpectrum, rule: Array | CrossValidation) -> _SpectralFit:
    """Solve eq. (16) in an eigenbasis. `rule` is the radius, or a `CrossValidation` to select the ridge."""
    ridge, is_interior = (
        rule.select_ridge(spectrum)
        if isinstance(rule, CrossValidation)
        else find_ridge_for_radius(spectrum, rule)
    )
    solution = spectrum.compute_solution(ridge)
    norm = spectrum.compute_norm(solution)
    # Past the largest ridge in the search range, a smaller radius only rescales the solution.
    shrinkage = 1 if isinstance(rule, CrossValidation) else jnp.where(norm <= rule, 1, rule / norm)
    max_eigenvalue = spectrum.eigenvalues.max()
    sensitivities = spectrum.coordinates / (spectrum.resolved_eigenvalues + ridge + 1e-16 * max_eigenvalue)
    amplification = safe_divide(
        max_eigenvalue * jnp.linalg.norm(sensitivities), jnp.linalg.norm(spectrum.coordinates)
    )
    return _SpectralFit(
        solution=solution * shrinkage,
        norm=norm * shrinkage,
        ridge=ridge,
        is_interior=is_interior,
        error_amplification=amplification,
    )


class RegressionBasis(Pytree, abc.ABC):
    """The eigenvectors and eigenvalues of sqrt(w) K sqrt(w), for point weights w and Gram matrix K."""

    eigenvalues: Float[Array, " k"]

    @abc.abstractmethod
    def compute_coordinates(self, y: Vector) -> Array:
        """Return the coordinates of sqrt(w) y, for values `y` at the points."""

    @abc.abstractmethod
    def compute_coefficients(self, solution: Array) -> Array:
        """Convert `solution` from coordinates to the coefficients of a kernel expansion on the centers."""

    def compute_unexplained_square(self, mean_square: Array, coordinates: Array) -> Array:
        """Return the part of `mean_square`, that of the targets, which lies outside the basis."""
        return jnp.zeros_like(mean_square)

    def make_cross_validation(self, unique_points: UniquePoints, min_ridge: Array) -> CrossValidation:
        return CrossValidation(
            DegreesOfFreedom.from_eigenvalues(self.eigenvalues, unique_points.weighted_row_count), min_ridge
        )

    def compute_spectrum(
        self, unique_points: UniquePoints, means: Vector, within_variance: Array, coordinates: Array
    ) -> TargetSpectrum:
        residual_square = within_variance + self.compute_unexplained_square(
            unique_points.weights @ means**2, coordinates
        )
        return TargetSpectrum(self.eigenvalues, coordinates, residual_square)


def _multiply_blocks(
    matrices: Float[Array, "G n n"], x: Float[Array, "G n"], *, transposed: bool = False
) -> Array:
    # XLA has a faster routine for one matrix and a plain vector than for a batch of them.
    if len(x) == 1:
        return (x[0] @ matrices[0] if transposed else matrices[0] @ x[0])[None]
    return jnp.einsum("gij,gi->gj" if transposed else "gij,gj->gi", matrices, x)


def _compute_block_eigenpairs(kernel: Kernel, points: Array, sqrt_weights: Vector) -> tuple[Array, Array]:
    return compute_weighted_eigenpairs(kernel.block(points, points), sqrt_weights)


def _compute_weighted_gram(kernel: Kernel, points: Array, sqrt_weights: Vector, rows: Array) -> Array:
    group_points = points[rows]
    return sqrt_weights[rows, None] * kernel.block(group_points, group_points) * sqrt_weights[rows]


class BlockDiagonalBasis(RegressionBasis):
    """The eigenbasis of a block-diagonal Gram matrix, with separate eigenvectors for each block."""

    blocks: BlockPartition
    sqrt_weights: Float[Array, "G n"]
    eigenvectors: Float[Array, "G n n"]

    @staticmethod
    def create(kernel: Kernel, blocks: BlockPartition, weights: Vector) -> "BlockDiagonalBasis":
        sqrt_weights = jnp.sqrt(blocks.gather(weights))
        eigenvalues, eigenvectors = map_sharded(
            Partial(_compute_block_eigenpairs, kernel), blocks.points[blocks.indices], sqrt_weights
        )
        return BlockDiagonalBasis(
            eigenvalues=eigenvalues.ravel(),
            blocks=blocks,
            sqrt_weights=sqrt_weights,
            eigenvectors=eigenvectors,
        )

    @staticmethod
    def create_per_action(
        kernel: Kernel, single_block: BlockPartition, weights: Vector, action_count: int
    ) -> "BlockDiagonalBasis":
        """Build the basis of traced points, which can't be partitioned, if the kernel separates actions."""
        sqrt_weights = jnp.sqrt(weights)
        points = jnp.asarray(single_block.points)
        eigenvalues, eigenvectors = compute_group_eigenpairs(
            Partial(_compute_weighted_gram, kernel, points, sqrt_weights),
            points[:, -1].astype(int),
            action_count,
        )
        return BlockDiagonalBasis(
            eigenvalues=eigenvalues,
            blocks=single_block,
            sqrt_weights=sqrt_weights[None],
            eigenvectors=eigenvectors[None],
        )

    def compute_coordinates(self, y: Vector) -> Array:
        return _multiply_blocks(self.eigenvectors, self.sqrt_weights * self.blocks.gather(y)).ravel()

    def compute_coefficients(self, solution: Array) -> Array:
        solution = solution.reshape(self.sqrt_weights.shape)
        return self.blocks.scatter(
            self.sqrt_weights * _multiply_blocks(self.eigenvectors, solution, transposed=True)
        )


class KroneckerBasis(RegressionBasis):
    """The eigenbasis on a grid of n states by m actions, whose Gram matrix is a Kronecker product."""

    sqrt_weights: Float[Array, "n m"]
    state_eigenvectors: Float[Array, "n n"]
    action_eigenvectors: Float[Array, "m m"]

    @staticmethod
    def create(state_gram: Array, action_gram: Array, weights: Vector) -> "KroneckerBasis":
        """The points are state-major, and their weights are the product of their two marginals."""
        table = weights.reshape(len(state_gram), len(action_gram))
        sqrt_marginals = jnp.sqrt(table.sum(1)), jnp.sqrt(safe_divide(table.sum(0), table.sum()))
        state_values, state_vectors = compute_weighted_eigenpairs(state_gram, sqrt_marginals[0])
        action_values, action_vectors = compute_weighted_eigenpairs(action_gram, sqrt_marginals[1])
        return KroneckerBasis(
            eigenvalues=jnp.outer(action_values, state_values).ravel(),
            sqrt_weights=jnp.outer(*sqrt_marginals),
            state_eigenvectors=state_vectors,
            action_eigenvectors=action_vectors,
        )

    def compute_coordinates(self, y: Vector) -> Array:
        table = self.sqrt_weights * y.reshape(self.sqrt_weights.shape)
        return (self.action_eigenvectors @ table.T @ self.state_eigenvectors.T).ravel()

    def compute_coefficients(self, solution: Array) -> Array:
        solution = solution.reshape(len(self.action_eigenvectors), -1)
        table = self.action_eigenvectors.T @ solution @ self.state_eigenvectors
        return (self.sqrt_weights * table.T).ravel()


def compute_nystrom_whitener(kernel: Kernel, points: Points, pivots: Int[Array, " r"]) -> Float[Array, "r r"]:
    """Return the matrix that maps kernel values at `points[pivots]` to orthonormal features."""
    centers = points[pivots]
    return compute_masked_whitener(kernel.block(centers, centers), pivots >= 0)


def _compute_tile_moments(
    kernel: Kernel, centers: Points, whitener: Array, x: Points, weights: Array
) -> Array:
    features = whitener @ kernel.block(centers, x)
    return (features * weights) @ features.T


def compute_feature_covariance(
    kernel: Kernel, points: Points, weights: Vector, centers: Points, whitener: Array
) -> Array:
    """Return the features' second moments. Whitening after the sum would square the condition number."""
    return sum_over_tiles(
        Partial(_compute_tile_moments, kernel, centers, whitener), points, weights[None], len(centers)
    )


class NystromBasis(RegressionBasis):
    """The eigenbasis of the Nystrom approximation on r centers."""

    kernel: Kernel
    points: Points
    weights: Vector
    centers: Points
    # Maps kernel values at the centers to the principal features.
    transform: Float[Array, "r r"]

    @staticmethod
    def create(kernel: Kernel, points: Points, weights: Vector, pivots: Int[Array, " r"]) -> "NystromBasis":
        centers = points[pivots]
        whitener = compute_nystrom_whitener(kernel, points, pivots)
        eigenvalues, eigenvectors = jnp.linalg.eigh(
            compute_feature_covariance(kernel, points, weights, centers, whitener)
        )
        eigenvalues = jnp.where(mask_numerical_rank(eigenvalues), eigenvalues, 0)
        return NystromBasis(
            eigenvalues=eigenvalues,
            kernel=kernel,
            points=points,
            weights=weights,
            centers=centers,
            transform=eigenvectors.T @ whitener,
        )

    def compute_coordinates(self, y: Vector) -> Array:
        means = multiply_gram(self.kernel, self.centers, self.points, (self.weights * y)[None])[0]
        return safe_divide(self.transform @ means, safe_sqrt(self.eigenvalues))

    def compute_coefficients(self, solution: Array) -> Array:
        return (safe_sqrt(self.eigenvalues) * solution) @ self.transform

    def compute_unexplained_square(self, mean_square: Array, coordinates: Array) -> Array:
        return jax.nn.relu(mean_square - coordinates @ coordinates)


class RegressionProblem(Pytree):
    """Eq. (16) for T targets on N rows."""

    kernel: Kernel
    unique_points: UniquePoints
    targets: Float[Array, "T N"]
    # None selects the ridge by cross-validation.
    radius: Float[Array, " T"] | None
    rtol: Float[Array, ""]
    # The points past this many have weight 0.
    row_count: RowCount
    # None selects a solver for each attempt.
    solver: Solver | None
    rank: int | None = static()
    # Whether there are too many points to factorize at once.
    is_iterative: bool = static()
    try_float32: bool = static()

    @property
    def mean_diagonal(self) -> Float[Array, ""]:
        return self.unique_points.weights @ self.kernel.diagonal(self.unique_points.points)


class RegressionSolution(NamedTuple):
    coefficients: Float[Array, "T centers"]
    norm: Float[Array, " T"]
    ridge: Float[Array, " T"]
    is_interior: Bool[Array, " T"]
    is_converged: Bool[Array, " T"]

    @staticmethod
    def from_spectral_fit(
        fit: _SpectralFit, coefficients: Array, is_converged: Array
    ) -> "RegressionSolution":
        return RegressionSolution(
            coefficients=coefficients,
            norm=fit.norm,
            ridge=fit.ridge,
            is_interior=fit.is_interior,
            is_converged=is_converged,
        )


def _solve_in_basis(problem: RegressionProblem, basis: RegressionBasis) -> RegressionSolution:
    unique_points = problem.unique_points

    def solve_target(y: Array, radius: Array | None) -> RegressionSolution:
        rule = (
            basis.make_cross_validation(unique_points, MIN_RELATIVE_RIDGE * problem.mean_diagonal)
            if radius is None
            else radius
        )
        means, within_variance = unique_points.aggregate_targets(y)
        spectrum = basis.compute_spectrum(
            unique_points, means, within_variance, basis.compute_coordinates(means)
        )
        fit = solve_in_spectrum(spectrum, rule)
        return RegressionSolution.from_spectral_fit(
            fit, basis.compute_coefficients(fit.solution), jnp.isfinite(fit.norm)
        )

    return map_rows(solve_target, problem.targets, problem.radius)


@jit_highest_precision
def solve_eigh(problem: RegressionProblem, blocks: BlockPartition) -> RegressionSolution:
    """Solve eq. (16) by an eigendecomposition of each of the diagonal `blocks` of the Gram matrix."""
    return _solve_in_basis(
        problem, BlockDiagonalBasis.create(problem.kernel, blocks, problem.unique_points.weights)
    )


@jit_highest_precision
def solve_nystrom(problem: RegressionProblem, pivots: Int[Array, " r"]) -> RegressionSolution:
    """Solve eq. (16) in the span of the kernel functions centered on the points at `pivots`."""
    points, weights = problem.unique_points.points, problem.unique_points.weights
    return _solve_in_basis(problem, NystromBasis.create(problem.kernel, points, weights, pivots))
