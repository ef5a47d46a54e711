"""Row operations on arrays: deduplication, matching, and padding to bucket sizes."""

import itertools
import math
from typing import Any, cast

import jax
import numpy as np
from jaxtyping import Float, Int, UInt32

from pkjax._src.core.validation import AnyArray, ArrayT, get_array_namespace, is_traced

# A column with a smaller relative range varies only by float64 rounding error.
_FLOAT64_RTOL = 1e-14

MIN_BUCKET_SIZE = 16
# Up to this, sizes are powers of two: the arithmetic on padding costs less than one dispatch.
MAX_POWER_OF_TWO_SIZE = 64


def find_unique_rows(rows: np.ndarray) -> tuple[np.ndarray, Int[np.ndarray, " n"]]:
    """Compute `np.unique(rows, axis=0, return_inverse=True)`, several times as fast."""
    order = np.lexsort(rows.T[::-1])
    sorted_rows = rows[order]
    inverse_indices = np.empty(len(rows), np.intp)
    is_new = np.append(True, (sorted_rows[1:] != sorted_rows[:-1]).any(1))
    inverse_indices[order] = is_new.cumsum() - 1
    return sorted_rows[is_new], inverse_indices


def _round_to_float32(values: np.ndarray) -> np.ndarray:
    with np.errstate(over="ignore"):
        return values.astype(np.float32)


def _match_rows(points: np.ndarray, table: np.ndarray, dtype: type) -> np.ndarray | None:
    rows = np.vstack([table, points])
    labels = find_unique_rows(_round_to_float32(rows) if dtype == np.float32 else rows.astype(dtype))[1]
    indices = np.unique(labels, return_index=True)[1][labels[len(table) :]]
    return indices if indices.max() < len(table) else None


def find_row_indices(points: np.ndarray, table: np.ndarray) -> np.ndarray | None:
    """Return each point's index in `table`, to float32 precision, or None if any is absent or ambiguous."""
    if points.shape[1] != table.shape[1]:
        return None
    if np.array_equal(points, table):
        return np.arange(len(table))
    if points.dtype != np.float32 and (indices := _match_rows(points, table, np.float64)) is not None:
        return indices
    if (indices := _match_rows(points, table, np.float32)) is None:
        return None
    labels = find_unique_rows(_round_to_float32(table))[1]
    matched_rows = table[indices]
    # Rounding may neither merge a matched row with another, nor explain a difference between two integers.
    is_merged = (table != table[np.unique(labels, return_index=True)[1][labels]]).any(1)
    is_rounded = (points == _round_to_float32(matched_rows)) | (matched_rows == _round_to_float32(points))
    is_close = is_rounded | (abs(points - matched_rows) < 1)
    return indices if is_close.all() and not np.isin(labels[indices], labels[is_merged]).any() else None


def is_resolved_in_float32(rows: np.ndarray, rtol: float) -> bool:
    """Return whether float32 keeps integers distinct, and each value within `rtol` of its column's range."""
    values = np.sort(np.asarray(rows, np.float64), axis=0)
    rounded = _round_to_float32(values)
    ranges = values[-1] - values[0]
    is_varying = ranges > _FLOAT64_RTOL * abs(values).max(0)
    is_shifted = is_varying & (abs(values - rounded).max(0) > rtol * ranges)
    is_merged = (rounded[1:] == rounded[:-1]) & (np.diff(values, axis=0) >= 1)
    return not (is_shifted.any() or is_merged.any())


def _hash_rows(rows: Float[AnyArray, "n d"]) -> UInt32[AnyArray, " n"]:
    # -0.0 equals 0.0, but has a different bit pattern.
    words = get_array_namespace(rows).where(rows == 0, 0, rows).ravel().view(np.uint32).reshape(len(rows), -1)
    salt = np.random.default_rng(0).integers(0, 2**32, words.shape[1], np.uint32)
    for shift, multiplier in ((16, 0x9E3779B1), (13, 0x85EBCA77)):
        words = ((words ^ (words >> shift)) + salt) * np.uint32(multiplier)
    return (words ^ (words >> 15)).sum(1, dtype=np.uint32)


def find_first_matches(
    table: Float[AnyArray, "n d"], *queries: Float[AnyArray, "_ d"]
) -> list[Int[Any, " _"]]:
    """Return, for each row of each query, the index of the first equal row of `table`, or -1.

    There are no false matches. A hash collision can hide a match, which loosens a bound but keeps it valid.
    """
    xp = get_array_namespace(table, queries)
    hashes = _hash_rows(table)
    order = xp.argsort(hashes, stable=True)
    sorted_hashes = xp.asarray(hashes)[order]

    def match_rows(rows: AnyArray) -> AnyArray:
        positions = xp.searchsorted(sorted_hashes, hashes if rows is table else _hash_rows(rows))
        indices = order[xp.minimum(positions, len(table) - 1)]
        return xp.where((xp.asarray(table)[indices] == rows).all(1), indices, -1)

    return list(map(match_rows, queries))


def find_first_match(rows: Float[AnyArray, "m d"], table: Float[AnyArray, "n d"]) -> Int[Any, " m"]:
    """Apply `find_first_matches` to the single query `rows`."""
    return find_first_matches(table, rows)[0]


def get_bucket_size(row_count: int) -> int:
    """Return the smallest bucket size that is at least `row_count`. There are at most four per doubling."""
    exponent = (max(row_count, MIN_BUCKET_SIZE) - 1).bit_length()
    spacing = 2**exponent if row_count <= MAX_POWER_OF_TWO_SIZE else 2 ** (exponent - 3)
    return max(-(-row_count // spacing), 1) * spacing


def get_fine_bucket_size(item_count: int) -> int:
    """Return a bucket size at most 25% above `item_count`, for costly items such as states or measures."""
    return -(-get_bucket_size(MAX_POWER_OF_TWO_SIZE * item_count) // MAX_POWER_OF_TWO_SIZE)


def pad_with_copies(rows: ArrayT, size: int) -> ArrayT:
    """Extend axis 0 to `size` with copies of rows, selected evenly from `rows` even if those are sorted.

    A kernel may be undefined at 0, and copies of a single row would enlarge that row's diagonal block.
    """
    if (row_count := len(rows)) == size:
        return rows
    # A coprime stride visits each row once before any twice, and the golden ratio spaces the visits evenly.
    stride = next(
        step for step in itertools.count(round(0.618 * row_count)) if math.gcd(step, row_count) == 1
    )
    indices = np.append(np.arange(row_count), np.arange(size - row_count) * stride % row_count)
    return cast(ArrayT, rows[indices])


def pad_with_zeros(rows: ArrayT, size: int, axis: int = 0) -> ArrayT:
    """Extend `axis` to `size` with zeros."""
    if rows.shape[axis] == size:
        return rows
    xp = get_array_namespace(rows)
    shape = list(rows.shape)
    shape[axis] = size - shape[axis]
    return xp.concatenate([rows, xp.zeros(shape, rows.dtype)], axis)


def pad_queries(*arrays: Any) -> list[Any]:
    """Pad concrete arrays of equal length to a bucket size with copies of rows. None stays None.

    A single row is not padded, since that would slow every step of a control loop.
    """
    row_count = len(arrays[0])
    size = row_count if row_count == 1 or is_traced(arrays) else get_bucket_size(row_count)
    return jax.tree.map(lambda rows: pad_with_copies(rows, size), list(arrays))
