"""Tiled products with a Gram matrix in linear memory, with optional compensated summation."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Array, Float, Int

from pkjax._src.core.devices import (
    get_device_count,
    get_tile_size,
    map_sharded,
    shard_along_axis,
    sum_sharded,
)
from pkjax._src.core.precision import jit_highest_precision, run_in_float64
from pkjax._src.kernels.base import Kernel, Points
from pkjax._src.kernels.stationary import IS_CPU_TILE
from pkjax._src.linalg.floating_point import MAX_DIFFERENCE_COLUMNS, round_to_grid, safe_divide
from pkjax._src.linalg.matrices import RowVectors, multiply_rows

# The number of leading rows that are not padding. None means all of them.
RowCount = Int[Array, ""] | np.int32 | None
# Tiles hold points as columns, which lets XLA vectorise over them.
_Tiles = Float[Array, "count d size"]

# Smaller products are not worth sharding across devices.
_MIN_SHARDED_ENTRIES = 2**18
# Diagonal tiles are computed whole, so a symmetric product prefers many tiles, unless they get too small.
_SYMMETRIC_TILE_COUNT, _MAX_TILE_DIVISOR = 16, 5
# Their sum is below the 53 bits of float64, so products of the coarse parts add exactly in any order.
_KERNEL_BITS, _VECTOR_BITS = 20, 31


def _split_points(x: Points, tile_count: int) -> _Tiles:
    tile_size = len(x) if tile_count == 1 else -(-len(x) // (16 * tile_count)) * 16
    # Pad with copies of the last point, since the kernel may be undefined at 0.
    return (
        jnp.pad(x, ((0, tile_count * tile_size - len(x)), (0, 0)), mode="edge")
        .reshape(tile_count, tile_size, -1)
        .mT
    )


def _split_rows(v: RowVectors, tiles: _Tiles) -> Float[Array, "count k size"]:
    tile_count, _, tile_size = tiles.shape
    return (
        jnp.pad(v, ((0, 0), (0, tile_count * tile_size - v.shape[1])))
        .reshape(len(v), tile_count, tile_size)
        .swapaxes(0, 1)
    )


def _join_rows(tiles: Float[Array, "count k size"], row_count: int) -> RowVectors:
    return tiles.swapaxes(0, 1).reshape(tiles.shape[1], -1)[:, :row_count]


def _get_offsets(tiles: _Tiles) -> Int[Array, " count"]:
    return jnp.asarray(np.arange(len(tiles), dtype=np.int32) * tiles.shape[2])


def _scan_tiles(function: Callable[[Any, Any], Any], carry: Any, stacks: Any) -> Any:
    """Run `lax.scan`, recomputing each tile in the backward pass, and with no loop for a single tile."""
    if len(jax.tree.leaves(stacks)[0]) > 1:
        return jax.lax.scan(jax.checkpoint(function, prevent_cse=False), carry, stacks)
    carry, outputs = function(carry, jax.tree.map(lambda stack: stack[0], stacks))
    return carry, jax.tree.map(lambda output: output[None], outputs)


def _compute_tile(kernel: Kernel, x: Points, y: Points) -> Array:
    # On a GPU, XLA would fuse the kernel into the product's reduction, which can take minutes to compile.
    if jax.default_backend() != "cpu":
        return jax.lax.optimization_barrier(kernel.block(x, y))
    token = IS_CPU_TILE.set(True)
    try:
        return kernel.block(x, y)
    finally:
        IS_CPU_TILE.reset(token)


def _is_sharded(entry_count: int) -> bool:
    return get_device_count() > 1 and entry_count > _MIN_SHARDED_ENTRIES


def _sum_over_devices(function: Partial, x: Points, v: RowVectors) -> Array:
    shards = _split_points(x, get_device_count())
    return sum_sharded(function, shards.mT, _split_rows(v, shards))


def multiply_gram(
    kernel: Kernel,
    x: Points,
    y: Points,
    v: Float[Array, "k m"],
    row_counts: tuple[RowCount, RowCount] = (None, None),
) -> RowVectors:
    """Return the rows `K(x, y) @ v[i]`.

    Tiles past the `row_counts` of `x` and `y` are skipped, so `v` must be 0 there.
    """
    x_features, y_features = kernel.features(x), kernel.features(y)
    if x_features is not None and y_features is not None:
        return v @ y_features @ x_features.T
    if _is_sharded(len(x) * len(y)):
        if len(y) > len(x):
            return _sum_over_devices(Partial(multiply_gram, kernel, x), y, v)
        shards = map_sharded(
            Partial(multiply_gram, kernel, y=y, v=v), _split_points(x, get_device_count()).mT
        )
        return _join_rows(shard_along_axis(shards, None), len(x))
    # y's tiles do not grow when x is short, since `vmap` over x multiplies them by the batch size.
    y_tiles = _split_points(y, -(-len(y) // get_tile_size()))
    x_tiles = _split_points(x, -(-len(x) * y_tiles.shape[2] // get_tile_size() ** 2))
    x_count, y_count = (
        len(z) if count is None else count for z, count in zip((x, y), row_counts, strict=True)
    )
    zeros = jnp.zeros((len(v), x_tiles.shape[2]), x.dtype)

    # Without this checkpoint, the backward pass stores each intermediate tile as an output of the cond.
    @functools.partial(jax.checkpoint, prevent_cse=False)
    def multiply_tile(x_tile: Array, y_tile: Array, rows: Array) -> Array:
        return multiply_rows(rows, _compute_tile(kernel, y_tile.T, x_tile.T))

    def multiply_strip(_: None, strip: tuple[Array, Array]) -> tuple[None, Array]:
        def add_tile(total: Array, tile: tuple[Array, Array, Array]) -> tuple[Array, None]:
            # The cond also keeps XLA from fusing the slicing into the kernel, which stops vectorisation.
            is_used = (strip[0] < x_count) & (tile[0] < y_count)
            return total + jax.lax.cond(is_used, multiply_tile, lambda *_: zeros, strip[1], *tile[1:]), None

        stacks = _get_offsets(y_tiles), y_tiles, _split_rows(v, y_tiles)
        return None, _scan_tiles(add_tile, zeros, stacks)[0]

    if len(x_tiles) == len(y_tiles) == 1:
        return multiply_rows(v, _compute_tile(kernel, y, x))
    return _join_rows(_scan_tiles(multiply_strip, None, (_get_offsets(x_tiles), x_tiles))[1], len(x))


def _multiply_lower_triangle(
    kernel: Kernel, tiles: _Tiles, v: Array, row_count: Array, indices: Array
) -> Array:
    """Return the contribution [count, k, size] of the strips at `indices` and of their transposes."""
    tile_size = tiles.shape[2]
    zeros = jnp.zeros_like(v[0])

    def multiply_off_diagonal(x: Array, y: Array, x_rows: Array, y_rows: Array) -> tuple[Array, Array]:
        tile = _compute_tile(kernel, x.T, y.T)
        return multiply_rows(y_rows, tile, transposed=True), multiply_rows(x_rows, tile)

    def multiply_diagonal(x: Array, _: Array, rows: Array, __: Array) -> tuple[Array, Array]:
        points = x.T
        return multiply_rows(rows, _compute_tile(kernel, points, points)), zeros

    branches: list[Callable[..., tuple[Array, Array]]] = [lambda *_: (zeros, zeros), multiply_off_diagonal]
    if tiles.shape[1] > MAX_DIFFERENCE_COLUMNS:
        # On a diagonal tile, distances use a matrix product only if both arguments are the same array.
        branches.append(multiply_diagonal)

    def add_strip(total: Array, i: Array) -> tuple[Array, None]:
        x, x_rows = tiles[i], v[i]

        def add_tile(strip_total: Array, tile: tuple[Array, Array, Array]) -> tuple[Array, Array]:
            j, y, y_rows = tile
            branch = ((j <= i) & (i * tile_size < row_count)) * (1 + (j == i))
            direct, transposed = jax.lax.switch(branch, branches, x, y, x_rows, y_rows)
            return strip_total + direct, jnp.where(j == i, 0, transposed)

        direct, transposed = _scan_tiles(add_tile, zeros, (jnp.arange(len(tiles), dtype=i.dtype), tiles, v))
        return total + jnp.where((jnp.arange(len(tiles)) == i)[:, None, None], direct, transposed), None

    return _scan_tiles(add_strip, jnp.zeros_like(v), indices)[0]


def multiply_symmetric_gram(
    kernel: Kernel, x: Points, v: RowVectors, row_count: RowCount = None
) -> RowVectors:
    """Return `multiply_gram(kernel, x, x, v)`, reusing each tile for its transpose."""
    if kernel.finite or (len(x) <= get_tile_size() and _is_sharded(len(x) ** 2)):
        return multiply_gram(kernel, x, x, v)
    if len(x) <= get_tile_size():
        return multiply_rows(v, _compute_tile(kernel, x, x))
    tile_count = max(
        -(-len(x) // get_tile_size()),
        min(_SYMMETRIC_TILE_COUNT, len(x) * _MAX_TILE_DIVISOR // get_tile_size()),
    )
    strips_per_device = -(-tile_count // get_device_count())
    tiles = _split_points(x, strips_per_device * get_device_count())
    # Strips grow with their index, so they are assigned to devices round-robin.
    indices = jnp.asarray(np.arange(len(tiles), dtype=np.int32).reshape(strips_per_device, -1).T)
    row_count = np.int32(len(x)) if row_count is None else row_count
    multiply = Partial(_multiply_lower_triangle, kernel, tiles, _split_rows(v, tiles), row_count)
    return _join_rows(sum_sharded(multiply, indices), len(x))


def sum_over_tiles(function: Partial, x: Points, v: RowVectors, center_count: int) -> Array:
    """Sum `function(tile, rows)` over tiles of `x` and `v`. It is linear in `v`.

    `center_count` is the number of points with which `function` compares a tile, and sets the tile size.
    """
    if _is_sharded(len(x) * center_count):
        return _sum_over_devices(
            Partial(functools.partial(sum_over_tiles, center_count=center_count), function), x, v
        )
    tiles = _split_points(x, -(-len(x) * center_count // get_tile_size() ** 2))

    # Each step fetches the next one's operands: fused into the kernel, the slicing stops vectorisation.
    def add_tile(carry: tuple[Array, Any], next_operands: Any) -> tuple[tuple[Array, Any], None]:
        total, (columns, rows) = carry
        return (total + jax.checkpoint(function, prevent_cse=False)(columns.T, rows), next_operands), None

    stacks = tiles, _split_rows(v, tiles)
    total = jnp.zeros_like(jax.eval_shape(function, tiles[0].T, stacks[1][0]))
    first_operands = tuple(stack[0] for stack in stacks)
    shifted_stacks = tuple(jnp.roll(stack, -1, 0) for stack in stacks)
    return jax.lax.scan(add_tile, (total, first_operands), shifted_stacks)[0][0]


class _SplitKernel(Kernel):
    """The coarse or fine part of k(x, y) / sqrt(k(x, x) k(y, y)). A point's last column is 1 / sqrt(k)."""

    kernel: Kernel
    is_coarse: Array

    def block(self, x: Points, y: Points) -> Array:
        x_points = x[:, :-1]
        values = self.kernel.block(x_points, x_points if x is y else y[:, :-1]) * (x[:, -1:] * y[:, -1])
        coarse = jnp.round(values * 2.0**_KERNEL_BITS) / 2.0**_KERNEL_BITS
        return jnp.where(self.is_coarse, coarse, values - coarse)


def count_exact_roundings(point_count: int) -> int:
    """Return the effective number of roundings in `multiply_exactly`, whose fine parts sum inexactly."""
    return 8 + (point_count >> _KERNEL_BITS) + (point_count**2 >> _VECTOR_BITS)


def multiply_exactly(
    multiply: Callable[[Kernel, Points, RowVectors], RowVectors],
    kernel: Kernel,
    x: Points,
    norms: Array,
    v: RowVectors,
) -> RowVectors:
    """Return `multiply(kernel, x, v)` with almost no summation error, in float64 at about twice the cost.

    `norms` is sqrt(k(z, z)) for each row z of `x`. `multiply` is any product with a submatrix of the Gram
    matrix of `x`, in which `v` and the result have one column per row of `x`.
    """
    x = jnp.hstack([x, safe_divide(1, norms)[:, None]])
    v = v * norms
    coarse = round_to_grid(v, _VECTOR_BITS)
    parts = jnp.vstack([coarse, v - coarse])
    products = jax.lax.map(
        lambda is_coarse: multiply(_SplitKernel(kernel, is_coarse), x, parts), np.array([True, False])
    )
    exact, *remainders = products.reshape(4, len(v), -1)
    return (exact + sum(remainders)) * norms


@jit_highest_precision
def compute_gram(kernel: Kernel, x: Points) -> Float[Array, "n n"]:
    """Return the dense Gram matrix of `x` under a bound kernel."""
    return kernel.block(x, x)


compute_float64_gram: Callable[..., np.ndarray] = run_in_float64(compute_gram)  # type: ignore[arg-type]
