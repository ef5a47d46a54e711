"""Kernel balancing weights along the ridge path, and calibration of the noise and radius.

Let c be the number of rows at each unique point and W their total weight. The solver works with the scaled
weights W / sqrt(c), whose Euclidean norm equals that of the rows' weights, and the matrix sqrt(c) K sqrt(c).
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy
from jaxtyping import Array, Float, Int, Shaped

from pkjax._src.core.precision import (
    float64_context,
    jit_highest_precision,
    merge_float64,
    run_in_float64,
)
from pkjax._src.core.pytree import Pytree
from pkjax._src.core.rows import get_bucket_size, pad_with_copies, pad_with_zeros
from pkjax._src.core.validation import AnyArray
from pkjax._src.kernels.base import Kernel
from pkjax._src.kernels.operators import (
    BlockPartition,
    StreamedGram,
    compute_float64_blocks,
    matmul_block_diagonal,
    partition_points,
)
from pkjax._src.kernels.tiles import multiply_gram, multiply_symmetric_gram
from pkjax._src.linalg.floating_point import bound_rounding_error, safe_sqrt
from pkjax._src.linalg.matrices import NystromPreconditioner
from pkjax._src.linalg.subspaces import Eigenbasis, Subspace
from pkjax._src.measures import Measure, pad_measure
from pkjax._src.solvers.ridge_solvers import WeightedGram

# Relative to the largest eigenvalue. The endpoints act as 0 and infinity.
_RELATIVE_RIDGE_GRID = np.geomspace(1e-12, 1e6, 37)
# Up to this many points in a block, an eigendecomposition is faster than iterating.
MAX_DIRECT_POINTS = 1500
# Limits on the Nystrom preconditioner.
_MAX_RANK = 1024
_MAX_FACTOR_BYTES = 9e8
# Each pass adds two directions to the subspace.
_MAX_PASSES = 40
_SUBSPACE_CAPACITY = 96
# Refinement stops when two consecutive passes change the half-width by less than this fraction.
_HALF_WIDTH_RTOL = 2e-4
# The one-sided 95% limit on twice the log-likelihood ratio of a ridge to the maximum-likelihood ridge.
_LIKELIHOOD_RATIO_THRESHOLD = 2.7
# An outcome with more unique values than this is not treated as discrete.
_MAX_DISCRETE_VALUES = 20

# Coordinates in the (Ritz) eigenbasis of the matrix.
_Coordinates = Float[np.ndarray, " m"]


class RidgePath(Pytree):
    """The balancing problem in the eigenbasis, where the solution for any ridge costs O(m)."""

    _: dataclasses.KW_ONLY
    eigenvalues: Float[np.ndarray, " m"]
    # The coordinates of sqrt(c) times: 1, the target's mean embedding, and the mean of y at each point.
    ones_coordinates: _Coordinates
    target_coordinates: _Coordinates
    outcome_coordinates: _Coordinates
    target_squared_norm: Float[AnyArray, ""]
    target_mass: float
    # `(a, b)`: the rounding error of a squared MMD is at most (a + b * the norm of the weights)^2.
    rounding_coefficients: Float[np.ndarray, " 2"]

    @property
    def max_eigenvalue(self) -> float:
        return float(self.eigenvalues.max()) or 1.0

    def solve_constrained(self, rhs: _Coordinates, ridge: float, total: float) -> tuple[_Coordinates, float]:
        """Solve `(matrix + ridge) u + intercept * ones = rhs` and `<ones, u> = total`."""
        ones_solution = self.ones_coordinates / (self.eigenvalues + ridge)
        intercept = (ones_solution @ rhs - total) / (ones_solution @ self.ones_coordinates)
        return rhs / (self.eigenvalues + ridge) - intercept * ones_solution, intercept

    def compute_weights(self, ridge: float) -> _Coordinates:
        """Minimize `MMD^2 + ridge * |weights|^2` over the weights with the target's mass."""
        return self.solve_constrained(self.target_coordinates, ridge, self.target_mass)[0]

    def fit_outcomes(self, ridge: float) -> tuple[_Coordinates, float]:
        """Return the coefficients of the ridge regression of y, and its unpenalized intercept."""
        return self.solve_constrained(self.outcome_coordinates, ridge, 0)

    def bound_mmd(self, weights: _Coordinates) -> float:
        """Return an upper bound on the MMD between the weighted points and the target."""
        squared_mmd = self.target_squared_norm + weights @ (
            self.eigenvalues * weights - 2 * self.target_coordinates
        )
        rounding_error = self.rounding_coefficients @ [1, np.linalg.norm(weights)]
        return float(np.sqrt(max(squared_mmd, 0) + rounding_error**2))

    def minimize_over_ridge(self, loss: Callable[[float], float]) -> float:
        """Return the ridge that minimizes a unimodal `loss`."""
        log_ridges = np.log(self.max_eigenvalue * _RELATIVE_RIDGE_GRID)
        # Ties go to the larger ridge, whose weights are more uniform.
        best = (
            len(log_ridges) - 1 - int(np.argmin([loss(np.exp(log_ridge)) for log_ridge in log_ridges[::-1]]))
        )
        bounds = log_ridges[max(best - 1, 0)], log_ridges[min(best + 1, len(log_ridges) - 1)]
        result = scipy.optimize.minimize_scalar(
            lambda log_ridge: loss(np.exp(log_ridge)), bounds=bounds, options={"xatol": 1e-7}
        )
        return float(np.exp(result.x))

    def compute_half_width(self, ridge: float, radius: float, noise_margin: float) -> float:
        """`noise_margin` is the noise's standard deviation times the quantile of the confidence level."""
        weights = self.compute_weights(ridge)
        return radius * self.bound_mmd(weights) + noise_margin * float(np.linalg.norm(weights))

    def select_ridge(self, radius: float, noise_margin: float) -> float:
        return self.minimize_over_ridge(lambda ridge: self.compute_half_width(ridge, radius, noise_margin))


@run_in_float64
@jit_highest_precision
def _compute_target_embedding(
    kernel: Kernel, blocks: BlockPartition, target_blocks: BlockPartition, target_weights: Float[Array, " t"]
) -> tuple[Float[Array, " n"], Float[Array, ""], Float[Array, ""]]:
    """Return the target's mean embedding at `blocks.points`, its squared norm, and max sqrt(k(z, z))."""

    def embed_block(arrays: tuple[Array, Array, Array]) -> tuple[Array, Array]:
        x, y, weights = arrays
        embedding = multiply_gram(kernel, x, y, weights[None])[0]
        return embedding, multiply_symmetric_gram(kernel, y, weights[None])[0] @ weights

    x, y = blocks.points[blocks.indices], target_blocks.points[target_blocks.indices]
    embeddings, squared_norms = jax.lax.map(embed_block, (x, y, target_blocks.gather(target_weights)))
    max_diagonal = kernel.diagonal(blocks.points).max().clip(kernel.diagonal(target_blocks.points).max())
    return blocks.scatter(embeddings), squared_norms.sum(), safe_sqrt(max_diagonal)


def _compute_block_eigenpairs(
    matrices: Float[np.ndarray, "B b b"], sizes: Int[np.ndarray, " B"]
) -> tuple[Float[np.ndarray, "B b"], Float[np.ndarray, "B b b"]]:
    """A log's blocks differ in size, so each is factorized without its padding."""
    eigenvalues, eigenvectors = np.zeros(matrices.shape[:2]), np.zeros(matrices.shape)
    for size in np.unique(sizes):
        mask = sizes == size
        eigenvalues[mask, :size], eigenvectors[mask, :size, :size] = np.linalg.eigh(
            matrices[mask, :size, :size]
        )
    return eigenvalues, eigenvectors


@jit_highest_precision
def _create_matrix(gram: StreamedGram, sqrt_counts: Array) -> tuple[WeightedGram, NystromPreconditioner]:
    matrix = WeightedGram(gram, gram.kernel.diagonal(gram.points), sqrt_counts)
    return matrix, matrix.create_preconditioner(min(_MAX_RANK, int(_MAX_FACTOR_BYTES / sqrt_counts.nbytes)))


@jit_highest_precision
def _precondition_residual(
    preconditioner: NystromPreconditioner,
    residual: Float[Array, " n"],
    ones: Float[Array, " n"],
    ridge: Array,
) -> Float[Array, " n"]:
    """Return a search direction that is orthogonal to `ones`, and so preserves the total weight."""
    direction, shift = jax.vmap(preconditioner.apply, (0, None))(jnp.stack([residual, ones]), ridge)
    return direction - (ones @ direction) / (ones @ shift) * shift


@jit_highest_precision
def _extend_subspace(
    matrix: WeightedGram, subspace: Subspace, directions: Float[Array, "2 n"]
) -> tuple[Subspace, Eigenbasis]:
    subspace = subspace.extend(directions, jax.vmap(matrix.multiply))
    return subspace, subspace.diagonalize()


class BalancingSolver:
    """Solve `(matrix + ridge) u = b` along the ridge path, for the target's mean embedding and for y.

    Each of the unique `points` has `counts` rows, whose mean outcome is `means`. The ridge minimizes the
    interval's width and is selected on the host, so this class runs the subspace iteration itself.
    """

    path: RidgePath

    def __init__(
        self,
        kernel: Kernel,
        points: Float[np.ndarray, "n d"],
        counts: Int[np.ndarray, " n"],
        means: Float[np.ndarray, " n"],
        target: Measure,
    ) -> None:
        self.kernel = kernel
        self.sqrt_counts = np.sqrt(counts)
        size = get_bucket_size(len(points))
        padded_points, padded_target = pad_with_copies(points, size), pad_measure(target)
        self._padded_sqrt_counts = pad_with_zeros(self.sqrt_counts, size)
        self.blocks, self._target_blocks = partition_points(kernel, [padded_points, padded_target.points])
        self._padded_means, self._width = pad_with_zeros(means, size), points.shape[1]
        self._embed_target(target.weights)
        self.is_direct = self.blocks.get_unpadded_shape(len(points))[1] <= MAX_DIRECT_POINTS
        if self.is_direct:
            sqrt_counts = self.blocks.gather(self._padded_sqrt_counts)
            matrices = (
                sqrt_counts[..., None] * compute_float64_blocks(kernel, self.blocks) * sqrt_counts[:, None]
            )
            eigenvalues, self._eigenvectors = _compute_block_eigenpairs(matrices, (sqrt_counts > 0).sum(1))
            self._build_direct_path(eigenvalues.ravel())
            return
        with float64_context():
            gram = merge_float64(StreamedGram(kernel, padded_points, np.int32(len(points))), np.float64)
            self._matrix, self._preconditioner = _create_matrix(gram, self._padded_sqrt_counts)
            self._subspace = Subspace(np.int32(0), *np.zeros((2, _SUBSPACE_CAPACITY, size)))  # type: ignore[arg-type]
            self._add_directions(self._right_hand_sides[:2])

    def _embed_target(self, weights: Float[np.ndarray, " t"]) -> None:
        """Set the right-hand sides, and the fields of the path that don't depend on the basis."""
        embedding, squared_norm, max_feature_norm = _compute_target_embedding(
            self.kernel,
            self.blocks,
            self._target_blocks,
            pad_with_zeros(weights, get_bucket_size(len(weights))),
        )
        if not np.isfinite([embedding.sum(), squared_norm, max_feature_norm]).all():
            raise ValueError("the kernel gave NaN or infinity; check it on repeated and extreme points")
        # The rows are: ones, the target's embedding, and the outcomes.
        self._right_hand_sides = self._padded_sqrt_counts * np.stack(
            [np.ones(len(embedding)), embedding, self._padded_means]
        )
        term_count = 4 * (len(self.sqrt_counts) + len(weights))
        error_per_weight = bound_rounding_error(embedding, term_count, self._width) ** 0.5 * max_feature_norm
        self._make_path = functools.partial(
            RidgePath,
            target_squared_norm=squared_norm,
            target_mass=weights.sum(dtype=np.float64),
            rounding_coefficients=error_per_weight
            * np.array([abs(weights).sum(), np.linalg.norm(self.sqrt_counts)]),
        )

    def set_target_weights(self, weights: Float[np.ndarray, " t"]) -> None:
        """Change the weights of the target's points, and keep the factorization or the subspace."""
        self._embed_target(weights)
        if self.is_direct:
            self._build_direct_path(self.path.eigenvalues)
        else:
            coordinates = self._right_hand_sides @ self._basis_vectors.T
            self.path = self._build_path(self.path.eigenvalues, coordinates)

    def _build_direct_path(self, eigenvalues: Float[np.ndarray, " m"]) -> None:
        coordinates = matmul_block_diagonal(self.blocks.gather(self._right_hand_sides), self._eigenvectors)
        self.path = self._build_path(eigenvalues, coordinates.reshape(3, -1))

    def _build_path(
        self, eigenvalues: Float[np.ndarray, " m"], coordinates: Float[np.ndarray, "3 m"]
    ) -> RidgePath:
        ones, target, outcomes = coordinates
        return self._make_path(
            eigenvalues=eigenvalues.clip(0),
            ones_coordinates=ones,
            target_coordinates=target,
            outcome_coordinates=outcomes,
        )

    def expand_coordinates(self, coordinates: _Coordinates) -> Float[np.ndarray, " n"]:
        """Map eigenbasis coordinates to a vector over the points."""
        if self.is_direct:
            rows = matmul_block_diagonal(
                coordinates.reshape(1, *self.blocks.indices.shape), self._eigenvectors.mT
            )
            return self.blocks.scatter(rows)[0, : len(self.sqrt_counts)]
        return coordinates @ self._basis_vectors[:, : len(self.sqrt_counts)]

    def multiply_coordinates(self, coordinates: _Coordinates) -> Float[np.ndarray, " n"]:
        """Return the matrix times `expand_coordinates(coordinates)`."""
        if self.is_direct:
            return self.expand_coordinates(self.path.eigenvalues * coordinates)
        return coordinates @ self._basis_products[:, : len(self.sqrt_counts)]

    def _add_directions(self, directions: Float[np.ndarray, "2 n"]) -> None:
        self._subspace, eigenbasis = _extend_subspace(self._matrix, self._subspace, directions)
        eigenvalues, rotation, vectors, products = jax.device_get(eigenbasis)
        self._basis_vectors, self._basis_products = rotation.T @ vectors, rotation.T @ products
        self.path = self._build_path(eigenvalues, self._right_hand_sides @ self._basis_vectors.T)

    def _compute_direction(
        self, rhs: Float[np.ndarray, " n"], coordinates: _Coordinates, ridge: float, total: float
    ) -> Float[np.ndarray, " n"]:
        """Return the preconditioned residual for `rhs`, whose eigenbasis coordinates are `coordinates`."""
        ones = self._padded_sqrt_counts
        solution, intercept = self.path.solve_constrained(coordinates, ridge, total)
        residual = rhs - intercept * ones - solution @ (self._basis_products + ridge * self._basis_vectors)
        return np.asarray(_precondition_residual(self._preconditioner, residual, ones, np.float64(ridge)))

    def refine_subspace(
        self, get_radius_and_margin: Callable[[], tuple[float, float]], fit_ridge: float | None
    ) -> None:
        """Extend the subspace until the half-width converges.

        The radius and the noise margin may depend on the regression of y, which is refined too if it has a
        `fit_ridge`.
        """
        _, target_rhs, outcome_rhs = self._right_hand_sides
        half_widths = [np.inf, np.inf]
        for _ in range(0 if self.is_direct else _MAX_PASSES):
            path = self.path
            radius, noise_margin = get_radius_and_margin()
            ridge = path.select_ridge(radius, noise_margin)
            half_widths.append(path.compute_half_width(ridge, radius, noise_margin))
            is_full = int(self._subspace.size) + 2 > _SUBSPACE_CAPACITY
            if is_full or np.ptp(half_widths[-3:]) <= _HALF_WIDTH_RTOL * half_widths[-1]:
                break
            with float64_context():
                direction = self._compute_direction(
                    target_rhs, path.target_coordinates, ridge, path.target_mass
                )
                if fit_ridge is None:
                    fit_direction = 0 * direction
                else:
                    fit_direction = self._compute_direction(
                        outcome_rhs, path.outcome_coordinates, fit_ridge, 0
                    )
                self._add_directions(np.stack([direction, fit_direction]))


class Calibration(NamedTuple):
    """The hyperparameters of a Gaussian process fitted to y."""

    noise: float
    # The residuals' degrees of freedom.
    residual_dof: float
    # The smallest ridge that the likelihood-ratio test accepts, and the process's standard deviation there.
    ridge: float
    amplitude: float


def calibrate_hyperparameters(path: RidgePath, within_sum_squares: float, row_count: int) -> Calibration:
    """Estimate the noise and the amplitude by restricted maximum likelihood.

    `path` must have every eigenvector. `within_sum_squares` is y's variation among rows that share a point.
    """

    def estimate_noise_variance(ridge: float) -> float:
        solution, intercept = path.fit_outcomes(ridge)
        penalized_error = ridge * solution @ (path.outcome_coordinates - intercept * path.ones_coordinates)
        return max(within_sum_squares + penalized_error, 1e-300) / (row_count - 1)

    def compute_deviance(ridge: float) -> float:
        residual_gains = ridge / (path.eigenvalues + ridge)
        return (
            (row_count - 1) * np.log(estimate_noise_variance(ridge))
            - np.log(residual_gains).sum()
            + np.log(residual_gains @ path.ones_coordinates**2)
        )

    best_ridge = path.minimize_over_ridge(compute_deviance)

    def compute_excess_deviance(log_ridge: float) -> float:
        return (
            compute_deviance(np.exp(log_ridge)) - compute_deviance(best_ridge) - _LIKELIHOOD_RATIO_THRESHOLD
        )

    log_ridge = np.log(min(1e-12 * path.max_eigenvalue, best_ridge))
    if compute_excess_deviance(log_ridge) > 0:
        log_ridge = scipy.optimize.brentq(compute_excess_deviance, log_ridge, np.log(best_ridge))
    ridge = np.exp(log_ridge)
    residual_dof = row_count - 1 - (path.eigenvalues / (path.eigenvalues + best_ridge)).sum()
    return Calibration(
        noise=estimate_noise_variance(best_ridge) ** 0.5,
        residual_dof=max(residual_dof, 3),
        ridge=ridge,
        amplitude=(estimate_noise_variance(ridge) / ridge) ** 0.5,
    )


def compute_prior_variances(
    y: Float[AnyArray, " N"], counts: Shaped[np.ndarray, " n"]
) -> Float[np.ndarray, " n"]:
    """Return a prior noise variance for each point: 0 unless y is mostly one value or has few values.

    A few equal samples of such an outcome do not imply that it is noiseless. So each point gets two
    pseudo-observations, with the largest variance that y's range allows.
    """
    frequencies = np.unique(y, return_counts=True)[1]
    is_discrete = 2 * frequencies.max() >= len(y) or len(frequencies) <= min(
        len(y) // 5, _MAX_DISCRETE_VALUES
    )
    return is_discrete * (np.ptp(y.astype(np.float64)) / 2) ** 2 * 2 / (counts + 1)
