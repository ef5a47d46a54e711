"""Find the points of a target that have no logged row near them."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import scipy
from jaxtyping import Bool, Float, Int, Shaped

from pkjax._src.core.rows import find_unique_rows
from pkjax._src.kernels.lengthscales import compute_weighted_std
from pkjax._src.measures import Measure, make_uniform_weights

# In one column, a logged value supports a distance equal to the span of this many rows behind it.
_NEIGHBOUR_COUNT = 16
# The limits on that distance, in standard deviations of the column.
_MIN_COLUMN_RADIUS, _MAX_COLUMN_RADIUS = 0.05, 1.0
# Between two logged values, the distance is at least this fraction of the median spacing of distinct values.
_GRID_FRACTION = 0.75
# Combinations of binary columns are always compared. Those of columns with more values are compared if at
# most `_MAX_SINGLETON_RATE` of the rows have a combination that occurs once.
_VALUE_COUNT_LIMITS = (2, 20, np.inf)
_MAX_SINGLETON_RATE = 0.02
# In all columns jointly, a row supports twice the 99th percentile of the nearest-neighbour distances, and at
# least this many standard deviations.
_MIN_JOINT_RADIUS = 0.5
_MAX_NEIGHBOUR_QUERIES = 500
# Separates points with different labels in the joint distance.
_LABEL_DISTANCE = 1e6
# Without a shift, one cause has at most the mass of this many rows and this many target points.
_MAX_CHANCE_ROWS, _MAX_CHANCE_POINTS = 10, 4
# Without a shift, all causes together exceed the leave-one-out rate by at most this many standard errors.
_MAX_CHANCE_STANDARD_ERRORS = 3


class Support(NamedTuple):
    """Masks of a target's points."""

    is_unsupported: Bool[np.ndarray, " t"]
    # The unsupported points, less those that a target distributed like the rows would have by chance.
    is_extrapolated: Bool[np.ndarray, " t"]


class _Criterion(NamedTuple):
    """The result of one test. A cause is a reason to lack data, such as one unseen category."""

    is_point_unsupported: Bool[np.ndarray, " t"]
    causes: Int[np.ndarray, " t"] | int
    # Whether each row would fail the test if it were left out.
    is_row_isolated: Bool[np.ndarray, " n"] | bool


def _compare_cells(x: Shaped[np.ndarray, "n k"], points: Shaped[np.ndarray, "t k"]) -> _Criterion:
    """Flag the points that equal no row."""
    cells = find_unique_rows(np.vstack([x, points]))[1]
    row_cells, point_cells = cells[: len(x)], cells[len(x) :]
    counts = np.bincount(row_cells, minlength=cells.max() + 1)
    return _Criterion(counts[point_cells] == 0, point_cells, counts[row_cells] == 1)


def _compare_column(column: Float[np.ndarray, " n"], values: Float[np.ndarray, " t"]) -> _Criterion:
    """Flag the values outside a standardized column's range or in a gap of it."""
    order = np.argsort(column)
    ordered = column[order]
    spacings = np.diff(np.unique(ordered))
    grid_radius = _GRID_FRACTION * np.median(spacings) if len(spacings) else 0

    def find_far_values(queries: np.ndarray, left: np.ndarray, right: np.ndarray) -> np.ndarray:
        is_far = np.ones(len(queries), bool)
        min_radius = np.where((left >= 0) & (right < len(column)), grid_radius, 0)
        for indices, direction in ((left, -1), (right, 1)):
            nearest = ordered.take(indices, mode="clip")
            span = abs(ordered.take(indices + direction * _NEIGHBOUR_COUNT, mode="clip") - nearest)
            radius = np.maximum(span.clip(_MIN_COLUMN_RADIUS, _MAX_COLUMN_RADIUS), min_radius)
            is_far &= (indices < 0) | (indices >= len(column)) | (abs(queries - nearest) > radius)
        return is_far

    ranks, positions = np.argsort(order), np.searchsorted(ordered, values)
    return _Criterion(
        find_far_values(values, positions - 1, positions), 0, find_far_values(column, ranks - 1, ranks + 1)
    )


def _compare_distances(x: Float[np.ndarray, "n d"], points: Float[np.ndarray, "t d"]) -> _Criterion:
    """Flag the standardized points that are much farther from the rows than the rows are from each other."""
    rows = find_unique_rows(x)[0]
    tree = scipy.spatial.KDTree(rows)
    distances = tree.query(rows[:: -(-len(rows) // _MAX_NEIGHBOUR_QUERIES)], 2)[0][:, 1]
    distances = distances[distances < _LABEL_DISTANCE / 2]
    radius = max(2 * np.quantile(distances, 0.99) if len(distances) else 0, _MIN_JOINT_RADIUS)
    # An approximate search clears most points, and is much faster with many columns.
    is_far = tree.query(points, eps=4)[0] > radius
    is_far[is_far] = tree.query(points[is_far], distance_upper_bound=radius)[0] > radius
    return _Criterion(is_far, 0, False)


def _apply_criteria(
    x: Float[np.ndarray, "n d"], points: Float[np.ndarray, "t d"], is_label: Bool[np.ndarray, " d"]
) -> Iterator[_Criterion]:
    # A value equals its float32 rounding if either argument is float32.
    dtype = np.float32 if np.float32 in (x.dtype, points.dtype) else np.float64
    stacked = np.vstack([x, points]).astype(np.float64)
    labels = np.zeros(len(stacked), int)
    if is_label.any():
        labels = find_unique_rows(stacked[:, is_label].astype(dtype))[1]
        yield _compare_cells(labels[: len(x), None], labels[len(x) :, None])
    if is_label.all():
        return
    stds = compute_weighted_std(x[:, ~is_label], make_uniform_weights(len(x)))
    stacked = stacked[:, ~is_label]
    origin = stacked[: len(x)].min(0)
    # In a constant column, any difference above float32's rounding error is out of range.
    scores = (stacked - origin) / np.where(stds > 0, stds, 1e-5 * abs(origin) + 1e-30)
    yield from map(_compare_column, scores[: len(x)].T, scores[len(x) :].T)

    stacked, scores = stacked[:, stds > 0].astype(dtype), scores[:, stds > 0]
    logged_values = [np.unique(column) for column in stacked[: len(x)].T]
    for limit in _VALUE_COUNT_LIMITS:
        columns = [index for index, values in enumerate(logged_values) if len(values) <= limit]
        if len(columns) + is_label.any() < 2:
            continue
        criterion = _compare_cells(*np.split(np.c_[labels, stacked[:, columns]], [len(x)]))
        if limit == 2 or np.mean(criterion.is_row_isolated) <= _MAX_SINGLETON_RATE:
            # A point between logged values is interpolated, and is not a missing combination.
            is_on_grid = np.all([np.isin(stacked[len(x) :, j], logged_values[j]) for j in columns], 0)
            yield criterion._replace(is_point_unsupported=criterion.is_point_unsupported & is_on_grid)
    if scores.shape[1] + is_label.any() > 1:
        yield _compare_distances(*np.split(np.c_[_LABEL_DISTANCE * labels, scores], [len(x)]))


def find_support(
    x: Float[np.ndarray, "n d"],
    target: Measure,
    is_label: Bool[np.ndarray, " d"],
    sample_size: float | None = None,
) -> Support:
    """Find the target's unsupported points. The columns `is_label` have no order, and must match exactly.

    `sample_size` is the number of independent draws in the target, or infinity if it is exact. By default the
    smallest weight is one draw.
    """
    shares = abs(np.asarray(target.weights, np.float64))
    is_weighted = shares > 0
    support = Support(np.zeros_like(is_weighted), np.zeros_like(is_weighted))
    if not is_weighted.any():
        return support
    shares = shares[is_weighted] / shares.sum()
    point_share = shares.min() if sample_size is None else 1 / sample_size
    max_chance_share = _MAX_CHANCE_ROWS / len(x) + _MAX_CHANCE_POINTS * point_share
    is_unsupported, is_extrapolated = np.zeros((2, len(shares)), bool)
    is_isolated = np.zeros(len(x), bool)
    for is_point_unsupported, causes, is_row_isolated in _apply_criteria(
        np.asarray(x), np.asarray(target.points)[is_weighted], is_label
    ):
        mask, causes = is_point_unsupported & ~is_unsupported, np.broadcast_to(causes, shares.shape)
        is_extrapolated |= mask & (np.bincount(causes, shares * mask)[causes] > max_chance_share)
        is_unsupported |= mask
        is_isolated |= is_row_isolated
    # The leave-one-out rate is the Good-Turing estimate of the mass that is unsupported without a shift.
    chance_rate = is_isolated.mean()
    row_variance = chance_rate * (1 - chance_rate)
    standard_error = np.sqrt(2 * row_variance / len(x) + (row_variance + 1 / len(x)) * point_share)
    remaining_share = shares[is_unsupported & ~is_extrapolated].sum()
    if remaining_share > chance_rate + _MAX_CHANCE_STANDARD_ERRORS * standard_error + 1e-9:
        is_extrapolated = is_unsupported
    support.is_unsupported[is_weighted] = is_unsupported
    support.is_extrapolated[is_weighted] = is_extrapolated
    return support


def compute_mass_fraction(target: Measure, mask: Bool[np.ndarray, " t"]) -> np.float64:
    """Return the fraction of the target's absolute weight that is on the points `mask`."""
    magnitudes = abs(np.asarray(target.weights, np.float64))
    return magnitudes[mask].sum() / (magnitudes.sum() or 1)
