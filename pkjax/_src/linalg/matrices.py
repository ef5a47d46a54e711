"""Structured positive semi-definite matrices: operators, low-rank factors and block eigendecompositions."""

import abc
import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Array, Float, Int

from pkjax._src.core.control_flow import get_batch_maximum
from pkjax._src.core.devices import map_sharded, shard_along_axis
from pkjax._src.core.precision import get_unit_roundoff
from pkjax._src.core.pytree import Pytree
from pkjax._src.linalg.floating_point import sum_jointly
from pkjax._src.linalg.subspaces import Vector

RowVectors = Float[Array, "k n"]

_PIVOT_BLOCK_SIZE = 32

# Capacities for the largest group, relative to the mean group size.
_GROUP_CAPACITY_RATIOS = 1.04, 1.2, 1.5, 2.2


def multiply_rows(v: RowVectors, matrix: Array, *, transposed: bool = False) -> RowVectors:
    """Return `v @ matrix`, or `v @ matrix.T`. XLA is faster for a vector than for a matrix of one row."""
    if len(v) == 1:
        return (matrix @ v[0] if transposed else v[0] @ matrix)[None]
    return v @ (matrix.T if transposed else matrix)


class Operator(Pytree, abc.ABC):
    """A symmetric positive semi-definite matrix, which need not be stored.

    Example:
        >>> class Diagonal(pk.solvers.Operator):
        ...     entries: jax.Array
        ...
        ...     def __call__(self, v):
        ...         return v * self.entries
        ...
        ...     def compute_dense(self):
        ...         return jax.numpy.diag(self.entries)
        >>> Diagonal(np.array([2.0, 3.0])).compute_rows(np.array([1])).tolist()
        [[0.0, 3.0]]
    """

    @abc.abstractmethod
    def __call__(self, v: RowVectors) -> RowVectors:
        """Apply the matrix to each row of `v` [k, n]."""

    @abc.abstractmethod
    def compute_dense(self) -> Float[Array, "n n"]:
        """Return the whole matrix [n, n]."""

    def compute_rows(self, indices: Array) -> RowVectors:
        """Return the rows [k, n] at `indices` [k]."""
        return self.compute_dense()[indices]

    @property
    def dtype(self) -> np.dtype:
        return np.result_type(*(x.dtype for x in jax.tree.leaves(self) if x.dtype.kind == "f"))


class LowerTriangleOperator(Operator):
    """A symmetric matrix stored as square diagonal `blocks`, and the strip left of each but the first."""

    blocks: list[Array]
    strips: list[Array]

    def __call__(self, v: RowVectors) -> RowVectors:
        # XLA has a faster routine for a plain vector than for a matrix of one row.
        x = v[0] if len(v) == 1 else v
        result = (self.blocks[0] @ x[..., : len(self.blocks[0])].T).T
        for block, strip in zip(self.blocks[1:], self.strips, strict=True):
            row_count, start = strip.shape
            x_leading, x_block = x[..., :start], x[..., start : start + row_count]
            result = jnp.hstack([result + x_block @ strip, (strip @ x_leading.T + block @ x_block.T).T])
        return result.reshape(v.shape)

    def compute_dense(self) -> Array:
        result = self.blocks[0]
        for block, strip in zip(self.blocks[1:], self.strips, strict=True):
            result = jnp.block([[result, strip.T], [strip, block]])
        return result


class FactoredOperator(Operator):
    """The matrix `F F'`, as the Gram matrix of a kernel of finite rank is stored.

    Args:
        features: F, of shape [n, r].

    Example:
        >>> FactoredOperator(np.array([[1.0], [2.0]])).compute_dense().tolist()
        [[1.0, 2.0], [2.0, 4.0]]
    """

    features: Float[Array, "n r"]

    def __call__(self, v: RowVectors) -> RowVectors:
        return v @ self.features @ self.features.T

    def compute_dense(self) -> Array:
        return self.features @ self.features.T

    def compute_rows(self, indices: Array) -> RowVectors:
        return self.features[indices] @ self.features.T


def sample_weighted_indices(scores: Array, count: int, seed: Array | int) -> Int[Array, " count"]:
    """Draw `count` indices without replacement, in proportion to `scores`. `seed` determines the draw."""
    noise = jax.random.gumbel(jax.random.fold_in(jax.random.key(0), seed), scores.shape, jnp.float32)
    return jax.lax.top_k(jnp.log(scores).astype(jnp.float32) + noise, count)[1]


def compute_pivoted_cholesky(
    get_rows: Callable[[Array], Array], diagonal: Float[Array, " n"], rank: int
) -> tuple[Float[Array, "r n"], Float[Array, " n"]]:
    """Return a factor L of about `rank` rows with L'L close to a matrix, and the residual's diagonal.

    `get_rows` maps indices to rows of the matrix. Pivots are drawn in blocks, in proportion to the residual
    diagonal, until that is only rounding error.
    """
    max_block_size = _PIVOT_BLOCK_SIZE if rank <= 8 * _PIVOT_BLOCK_SIZE else 2 * _PIVOT_BLOCK_SIZE
    block_size = min(max_block_size, rank, len(diagonal))
    block_count = -(-rank // block_size)
    jitter = 4 * _PIVOT_BLOCK_SIZE * get_unit_roundoff(diagonal) * diagonal
    # Priority sampling, with multiples of the golden ratio modulo 1 in place of uniform draws.
    multiples = jnp.arange(1, len(diagonal) + 1, dtype=jnp.uint32) * np.uint32(0x9E3779B1)
    thresholds = multiples.astype(diagonal.dtype) * 2.0**-32

    def should_continue(state: tuple[Array, Array, Array]) -> Array:
        block_index, _, residual_diagonal = state
        return (block_index < block_count) & (residual_diagonal @ thresholds > 0)

    def add_block(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        block_index, factor, residual_diagonal = state
        pivots = jax.lax.top_k((residual_diagonal / thresholds).astype(jnp.float32), block_size)[1]
        block = get_rows(pivots) - factor[:, pivots].T @ factor
        # The jitter keeps the block positive definite if pivots are duplicate points.
        whitener = compute_masked_whitener(
            block[:, pivots] + jnp.diag(jitter[pivots]), residual_diagonal[pivots] > 0
        )
        block = jnp.where(jnp.isfinite(whitener), whitener, 0) @ block
        residual_diagonal -= jnp.ones(block_size, block.dtype) @ block**2
        factor = jax.lax.dynamic_update_slice_in_dim(factor, block, block_index * block_size, 0)
        return block_index + 1, factor, jnp.where(residual_diagonal > 2 * jitter, residual_diagonal, 0)

    state = jnp.array(0), jnp.zeros((block_count * block_size, len(diagonal)), diagonal.dtype), diagonal
    return jax.lax.while_loop(should_continue, add_block, state)[1:]


def compute_masked_whitener(gram: Float[Array, "r r"], mask: Array) -> Float[Array, "r r"]:
    """Return the inverse Cholesky factor of `gram` on the rows in `mask`, and 0 elsewhere."""
    eye = jnp.eye(len(gram), dtype=gram.dtype)
    factor = jnp.linalg.cholesky(jnp.where(mask[:, None] & mask, gram, eye))
    return jax.scipy.linalg.solve_triangular(factor, eye * mask, lower=True)


class NystromPreconditioner(NamedTuple):
    """The approximation `factor' factor + shift I` of a positive semi-definite matrix A.

    Attributes:
        factor: A pivoted Cholesky factor, of shape [rank, n].
        eigenvalues: Those of `factor factor'`, of shape [rank].
        eigenvectors: The corresponding columns, of shape [rank, rank].
        shift: The mean of the residual's diagonal, plus a floor that limits cancellation in `apply`.

    Example:
        >>> matrix = jax.numpy.ones((2, 2))
        >>> preconditioner = NystromPreconditioner.create(lambda rows: matrix[rows], matrix.diagonal(), 1)
        >>> np.asarray(preconditioner.apply(np.ones(2), 2.0), float).round(3).tolist()
        [0.5, 0.5]
    """

    factor: Float[Array, "rank n"]
    eigenvalues: Float[Array, " rank"]
    eigenvectors: Float[Array, "rank rank"]
    shift: Float[Array, ""]

    @staticmethod
    def create(get_rows: Callable[[Array], Array], diagonal: Vector, rank: int) -> "NystromPreconditioner":
        """Factorize the matrix with this `diagonal` [n], whose rows `get_rows` returns for given indices."""
        factor, residual_diagonal = compute_pivoted_cholesky(get_rows, diagonal, min(rank, len(diagonal)))
        eigenvectors, eigenvalues = jax.lax.linalg.eigh(factor @ factor.T, symmetrize_input=False)
        residual_trace, nonzero_count, trace = sum_jointly(residual_diagonal, jnp.sign(diagonal), diagonal)
        shift = residual_trace / jnp.maximum(nonzero_count, 1) + get_unit_roundoff(trace) ** (2 / 3) * trace
        return NystromPreconditioner(
            factor=factor, eigenvalues=eigenvalues, eigenvectors=eigenvectors, shift=shift
        )

    def apply(self, vector: Vector, ridge: Array, *, square_root: bool = False) -> Vector:
        """Approximate `(shift + ridge) (A + ridge)^-1 vector`, or apply that matrix's `square_root`."""
        eigenvalues = jnp.maximum(self.eigenvalues, 0)
        shift = (self.shift + ridge).astype(self.shift.dtype)
        gains = 1 / (eigenvalues + shift)
        if square_root:
            gains /= 1 + jnp.sqrt(shift * gains)
        coordinates = self.factor @ vector.astype(shift.dtype) @ self.eigenvectors
        return vector - self.eigenvectors @ (gains * coordinates) @ self.factor


def _decompose_padded_groups(
    capacity: int, group_count: int, get_submatrix: Partial, labels: Int[Array, " n"]
) -> tuple[Array, Array]:
    """`compute_group_eigenpairs` for groups of at most `capacity` rows."""
    is_member = labels == jnp.arange(group_count)[:, None]
    group_sizes = is_member.sum(1)
    local_indices = (is_member * (is_member.cumsum(1) - 1)).sum(0)
    rows = jnp.zeros((group_count, capacity), local_indices.dtype)
    rows = rows.at[labels, local_indices].set(jnp.arange(len(labels), dtype=local_indices.dtype))
    is_valid = jnp.arange(capacity) < group_sizes[:, None]

    def decompose_group(get_submatrix: Partial, rows: Array, is_valid: Array) -> tuple[Array, Array]:
        # Padding gets negative eigenvalues, which sort first and can't mix with the matrix's null space.
        matrix = get_submatrix(rows)
        padding = -matrix.diagonal().max() * jnp.eye(capacity, dtype=matrix.dtype)
        return _compute_row_eigenpairs(jnp.where(is_valid[:, None] & is_valid, matrix, padding))

    eigenvalues, eigenvectors = map_sharded(Partial(decompose_group, get_submatrix), rows, is_valid)
    eigenpair_indices = local_indices + (capacity - group_sizes)[labels]
    eigenvectors = shard_along_axis(eigenvectors[labels, eigenpair_indices])[:, local_indices]
    return eigenvalues[labels, eigenpair_indices], jnp.where(labels[:, None] == labels, eigenvectors, 0)


def _compute_row_eigenpairs(matrix: Array) -> tuple[Array, Array]:
    eigenvalues, eigenvectors = jnp.linalg.eigh(matrix, symmetrize_input=False)
    return eigenvalues, eigenvectors.T


def compute_group_eigenpairs(
    get_submatrix: Partial, labels: Int[Array, " n"], group_count: int
) -> tuple[Float[Array, " n"], Float[Array, "n n"]]:
    """Return the eigenvalues, and the eigenvectors as rows, of a matrix that is 0 between groups.

    `get_submatrix` maps indices to the matrix on those rows and columns. `labels` gives the group of each
    row, from 0 to `group_count - 1`.
    """
    row_count = len(labels)
    ratios = [ratio for ratio in _GROUP_CAPACITY_RATIOS if ratio**3 < group_count**2]
    capacities = [math.ceil(ratio * row_count / group_count) for ratio in ratios]
    branches = [
        functools.partial(_decompose_padded_groups, capacity, group_count, get_submatrix, labels)
        for capacity in capacities
    ]
    is_too_small = jnp.bincount(labels, length=group_count).max() > jnp.array(capacities)
    eigenvalues, eigenvectors = jax.lax.switch(
        get_batch_maximum(is_too_small.sum()),
        [*branches, lambda: _compute_row_eigenpairs(get_submatrix(jnp.arange(row_count)))],
    )
    return eigenvalues, shard_along_axis(eigenvectors)
