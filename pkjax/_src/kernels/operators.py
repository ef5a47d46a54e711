"""Gram operators for repeated products: streamed, stored and block-diagonal."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Sequence
from types import ModuleType

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from pkjax._src.core.devices import get_max_stored_bytes
from pkjax._src.core.precision import jit_highest_precision, run_in_float64
from pkjax._src.core.pytree import Pytree
from pkjax._src.core.rows import MIN_BUCKET_SIZE, find_unique_rows, get_bucket_size
from pkjax._src.core.validation import AnyArray, ArrayT, is_traced
from pkjax._src.kernels.base import Kernel, Points
from pkjax._src.kernels.tiles import RowCount, compute_gram, multiply_symmetric_gram
from pkjax._src.linalg.floating_point import MAX_DIFFERENCE_COLUMNS, safe_sqrt
from pkjax._src.linalg.matrices import FactoredOperator, LowerTriangleOperator, Operator, RowVectors

# Groups are padded to one size. If that multiplies the row count by more than this ratio, the points are
# partitioned only when the blocks take under half the work of the whole matrix to factorize.
_MAX_PADDING_RATIO = 3
# Below this mean number of rows in a group, empty groups cost little to factorize.
SMALL_GROUP_ROWS = 128
# More strips use less memory, and take longer to compile.
_SMALL_STRIP_COUNT, _LARGE_STRIP_COUNT, _MAX_SMALL_STRIP_COUNT_ROWS = 4, 8, 3072
# Up to this size the whole matrix is as fast as its triangle.
_MAX_DENSE_ROWS = 1024


class BlockPartition(Pytree):
    """Z points partitioned into G groups, padded to n rows each, between which the kernel is 0.

    Attributes:
        points: The points, in their original order.
        indices: The index into `points` of each row of each group.
        valid_mask: False for padding.
        inverse_indices: The position of each point in the flattened `indices`.
    """

    points: Float[AnyArray, "Z d"]
    indices: Int[np.ndarray, "G n"]
    valid_mask: Bool[np.ndarray, "G n"]
    inverse_indices: Int[np.ndarray, " Z"]

    def gather(self, x: Float[ArrayT, "*batch Z"]) -> Float[ArrayT, "*batch G n"]:
        """Arrange the last axis of `x` by group, with 0 for the padding."""
        xp: ModuleType = np if isinstance(x, np.ndarray) and not is_traced(self) else jnp
        return xp.where(self.valid_mask, x[..., self.indices], 0)

    def scatter(self, x: Float[ArrayT, "*batch G n"]) -> Float[ArrayT, "*batch Z"]:
        """Invert `gather`."""
        return x.reshape(*x.shape[:-2], -1)[..., self.inverse_indices]  # type: ignore[return-value]

    def get_unpadded_shape(self, row_count: int | None = None) -> tuple[int, int]:
        """Return the number of non-empty groups and the largest one's size, in the first `row_count` rows."""
        sizes = np.bincount(self.inverse_indices[:row_count] // self.indices.shape[1])
        return int(np.count_nonzero(sizes)), int(sizes.max())

    def check_size(self, name: str, max_size: int, row_count: int | None = None) -> None:
        """Raise if a block has over `max_size` points, or all blocks have over `4 * max_size**2` entries."""
        group_count, block_size = self.get_unpadded_shape(row_count)
        if block_size > max_size or group_count * block_size**2 > 4 * max_size**2:
            raise ValueError(
                f"{name} has {block_size:,} points to factorize together, in each of {group_count:,} "
                f"group(s), past the limit of {min(max_size, int(max_size * (4 / group_count) ** 0.5)):,}; "
                "use fewer points"
            )

    def multiply_blocks(
        self, function: Callable[[Array, Array], Array], v: Float[Array, "k Z"]
    ) -> Float[Array, "k Z"]:
        """Multiply `v` by the Gram matrix, given each block's product `function(indices, block_v)`."""
        products = jax.lax.map(lambda pair: function(*pair), (self.indices, self.gather(v).swapaxes(0, 1)))
        return self.scatter(products.swapaxes(0, 1))

    def compute_gram(self, kernel: Kernel, other: "BlockPartition") -> Float[Array, "G n m"]:
        return jax.lax.map(
            lambda pair: kernel.block(*pair), (self.points[self.indices], other.points[other.indices])
        )

    def compute_point_norms(self, kernel: Kernel) -> Float[Array, "G n"]:
        """Return sqrt(k(z, z)) for each point z, by group."""
        return self.gather(safe_sqrt(kernel.diagonal(self.points)))


def matmul_block_diagonal(
    x: Float[ArrayT, "B G n"], matrices: Float[AnyArray, "G n m"]
) -> Float[ArrayT, "B G m"]:
    """Multiply the rows `x` by the block-diagonal matrix whose blocks are `matrices`."""
    return (x.swapaxes(0, 1) @ matrices).swapaxes(0, 1)  # type: ignore[return-value]


def get_padded_block_size(max_group_size: int, group_count: int, row_count: int) -> int:
    """Return a size of at least `max_group_size` that rarely changes between samples of `row_count` rows."""
    if max_group_size <= 2:
        # Distinct points, and at most one padding copy of each.
        return min(2, row_count)
    # With balanced groups, the counts are binomial. This is 3.5 standard deviations above their mean.
    mean = row_count / group_count
    balanced_size = max(math.ceil(mean + 3.5 * math.sqrt(mean * (1 - 1 / group_count))), MIN_BUCKET_SIZE)
    return min(
        balanced_size if max_group_size <= balanced_size else get_bucket_size(max_group_size), row_count
    )


def _build_partition(
    points: Float[AnyArray, "Z d"], labels: np.ndarray, group_count: int, padded: bool = False
) -> BlockPartition:
    order = np.argsort(labels, kind="stable")
    sizes = np.bincount(labels, minlength=group_count)
    block_size = get_padded_block_size(int(sizes.max()), group_count, len(labels)) if padded else sizes.max()
    valid_mask = np.arange(block_size) < sizes[:, None]
    indices = np.zeros(valid_mask.shape, np.int32)
    indices[valid_mask] = order
    inverse = np.zeros(len(labels), np.int32)
    inverse[order] = np.flatnonzero(valid_mask)
    return BlockPartition(points=points, indices=indices, valid_mask=valid_mask, inverse_indices=inverse)


def _should_partition(labels: np.ndarray, group_count: int) -> bool:
    row_count = len(labels)
    block_size = int(np.bincount(labels).max())
    padded_count = group_count * block_size
    return padded_count <= _MAX_PADDING_RATIO * row_count + 256 or (
        padded_count <= 32 * row_count and 2 * padded_count * block_size**2 <= row_count**3
    )


def partition_points(
    kernel: Kernel,
    point_sets: Sequence[Float[AnyArray, "Z d"]],
    *,
    together: bool = False,
    padded: bool | Sequence[bool] = True,
) -> list[BlockPartition]:
    """Partition each of `point_sets` into the same groups, or into one if `together` is set or any is traced.

    `padded` says, for all sets or for each, whether to round its block size up so that samples share compiled
    code. Pass False for a fixed set, such as the pairs of a finite MDP.
    """
    columns = kernel.separating(point_sets[0].shape[1])
    if columns.any() and not together and not is_traced(point_sets):
        # Grouping in float32 never separates points that the kernel, in either precision, treats as equal.
        keys = np.vstack(point_sets)[:, columns].astype(np.float32)
        unique_keys, all_labels = find_unique_rows(keys)
        label_sets = np.split(all_labels, np.cumsum([len(points) for points in point_sets])[:-1])
        group_count = len(unique_keys)
        if all(_should_partition(labels, group_count) for labels in label_sets):
            is_padded = np.broadcast_to(padded, len(point_sets))
            # The number of small groups, such as the pairs in a tabular log, varies between samples too.
            has_small_groups = len(keys) < group_count * SMALL_GROUP_ROWS
            if is_padded.all() and group_count > MIN_BUCKET_SIZE and has_small_groups:
                group_count = get_bucket_size(group_count)
            return list(
                map(_build_partition, point_sets, label_sets, itertools.repeat(group_count), is_padded)
            )
    return [_build_partition(points, np.zeros(len(points), int), 1) for points in point_sets]


@run_in_float64
@jit_highest_precision
def compute_float64_blocks(kernel: Kernel, blocks: BlockPartition) -> Float[np.ndarray, "G n n"]:
    """Return the diagonal blocks of the Gram matrix of concrete points in float64, with 0 for the padding."""
    mask = blocks.valid_mask
    return blocks.compute_gram(kernel, blocks) * mask[..., None] * mask[:, None]  # type: ignore[return-value]


class StreamedGram(Operator):
    """A Gram matrix that is recomputed in tiles for every product.

    Rows past `row_count` are padding, and the kernel is 0 between different groups of `blocks`.
    """

    kernel: Kernel
    points: Points
    row_count: RowCount = None
    blocks: BlockPartition | None = None

    def __call__(self, v: RowVectors) -> RowVectors:
        if self.blocks is None:
            return multiply_symmetric_gram(self.kernel, self.points, v, self.row_count)
        return self.blocks.multiply_blocks(
            lambda rows, v: multiply_symmetric_gram(self.kernel, self.points[rows], v), v
        )

    def compute_dense(self) -> Array:
        return self.kernel.block(self.points, self.points)

    def compute_rows(self, indices: Array) -> RowVectors:
        return self.kernel.block(self.points[indices], self.points)


class _StoredGram(StreamedGram):
    _: dataclasses.KW_ONLY
    matrix: LowerTriangleOperator

    def __call__(self, v: RowVectors) -> RowVectors:
        return self.matrix(v)


class _BlockDiagonalGram(StreamedGram):
    """Stores only the diagonal blocks."""

    _: dataclasses.KW_ONLY
    matrices: Float[Array, "G n n"]

    def __call__(self, v: RowVectors) -> RowVectors:
        assert self.blocks is not None
        return self.blocks.scatter(matmul_block_diagonal(self.blocks.gather(v), self.matrices))


def build_gram_operator(
    kernel: Kernel, x: Points, row_count: RowCount = None, blocks: BlockPartition | None = None
) -> Operator:
    """Return the Gram matrix of `x` as an operator, which stores the matrix if it fits in memory."""
    if (features := kernel.features(x)) is not None:
        return FactoredOperator(features)
    max_entries = get_max_stored_bytes() / x.dtype.itemsize
    if blocks is not None and blocks.indices.size * blocks.indices.shape[1] <= max_entries:
        return _BlockDiagonalGram(kernel, x, blocks=blocks, matrices=blocks.compute_gram(kernel, blocks))
    if blocks is not None or len(x) ** 2 / 2 > max_entries:
        return StreamedGram(kernel, x, row_count=row_count, blocks=blocks)
    strip_count = _SMALL_STRIP_COUNT if len(x) <= _MAX_SMALL_STRIP_COUNT_ROWS else _LARGE_STRIP_COUNT
    strip_size = len(x) if len(x) <= _MAX_DENSE_ROWS else -(-len(x) // strip_count)
    starts = range(0, len(x), strip_size)
    diagonal_blocks = [kernel.block(strip, strip) for strip in (x[i : i + strip_size] for i in starts)]
    lower_strips = [kernel.block(x[i : i + strip_size], x[:i]) for i in starts[1:]]
    return _StoredGram(kernel, x, matrix=LowerTriangleOperator(diagonal_blocks, lower_strips))


# As outputs of a compiled call, the strips are separate buffers that the allocator can reuse. As temporaries
# they would be one new memory mapping, which incurs page faults on every call.
_build_gram_operator_jitted = jit_highest_precision(build_gram_operator)


def select_gram_operator(
    kernel: Kernel,
    x: Points,
    row_count: RowCount,
    blocks: BlockPartition | None,
    *,
    has_few_products: bool = False,
    vector_count: int = 1,
) -> Operator:
    """Return the fastest Gram operator of `x` for products with `vector_count` vectors at a time.

    If `has_few_products`, a CPU streams the matrix, since page faults cost more than recomputing it.
    """
    blocks = blocks and blocks._replace(points=x)
    if (
        has_few_products
        and jax.default_backend() == "cpu"
        and x.shape[1] <= MAX_DIFFERENCE_COLUMNS
        and not kernel.finite
    ):
        return StreamedGram(kernel, x, row_count=row_count, blocks=blocks)
    # A triangle needs products with transposed strips, which XLA computes slowly for several vectors.
    fits_dense = len(x) ** 2 * x.dtype.itemsize <= get_max_stored_bytes()
    if vector_count > 1 and fits_dense and blocks is None and not kernel.finite:
        return _StoredGram(kernel, x, matrix=LowerTriangleOperator([compute_gram(kernel, x)], []))
    return _build_gram_operator_jitted(kernel, x, row_count, blocks)
