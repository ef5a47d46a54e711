"""Test whether a log's rewards or transitions depend on the step, and partition the steps if they do."""

import numpy as np
from jaxtyping import Float, Int

# A split with a higher score is accepted without permutations. It is 5.2 standard errors for Gaussian noise.
_ACCEPTANCE_SCORE = 15.0
# A split with a lower score is rejected without permutations. It is 2.1 standard errors.
_REJECTION_SCORE = 2.0
# Between the two, a split must outscore this many permutations, so the test has level 1/200.
_PERMUTATION_COUNT = 199
# With more target values than this, only `_ACCEPTANCE_SCORE` is used.
_MAX_PERMUTED_VALUES = 50_000
# Differences below this fraction of a column's range are rounding errors.
_RANGE_RTOL = 1e-6


def _find_best_split(
    groups: Int[np.ndarray, " n"],
    steps: Int[np.ndarray, " n"],
    targets: Float[np.ndarray, "k n"],
    permute: bool,
) -> int | None:
    """Return the first step after the best significant split. The rows are sorted by group, then by step.

    Let S be the sum of the residuals before a split, V its variance under permutations within groups, and M
    the largest absolute residual. Then (S^2 - V) / (V + M^2) has mean 0, variance at most 2 V / (V + M^2),
    and light tails even for rare events. The score is the larger of two standardized forms: for all groups
    pooled, and summed over the groups, which detects effects of opposite signs.
    """
    first_step = steps.min()
    steps = steps - first_step
    starts = np.flatnonzero(np.r_[True, groups[1:] != groups[:-1]])
    sizes = np.diff(starts, append=len(groups))
    group_indices = np.repeat(np.arange(len(starts)), sizes)
    row_counts = sizes[group_indices]

    def reduce_groups(ufunc: np.ufunc, values: np.ndarray) -> np.ndarray:
        return ufunc.reduceat(values, starts, axis=1)[:, group_indices]

    def sum_before_splits(values: np.ndarray) -> np.ndarray:
        return np.stack([np.bincount(steps, row) for row in values]).cumsum(1)[:, :-1]

    def sum_groups_at_splits(prefix_values: np.ndarray) -> np.ndarray:
        """Sum each group's value at its last row before each split. The value at a group's end must be 0."""
        return sum_before_splits(np.diff(prefix_values, prepend=0.0))

    residuals = targets - reduce_groups(np.add, targets) / row_counts
    max_squares = reduce_groups(np.maximum, residuals**2)
    residuals *= max_squares > _RANGE_RTOL**2
    if not steps.any() or not residuals.any():
        return None
    prefix_counts = np.arange(1, len(groups) + 1) - starts[group_indices]
    variances = reduce_groups(np.add, residuals**2) * (
        prefix_counts * (1 - prefix_counts / row_counts) / np.maximum(row_counts - 1, 1)
    )
    # In a group of two rows, S^2 equals V.
    gains = (variances > 0) * (1 - 2 / row_counts) / (variances + max_squares + _RANGE_RTOL**2)
    group_scales = np.sqrt(1 + 2 * sum_groups_at_splits(gains * variances))
    pooled_variances = sum_groups_at_splits(variances)
    pooled_gains = 1 / (pooled_variances + max_squares.max(1, keepdims=True) + _RANGE_RTOL**2)
    pooled_gains /= np.sqrt(1 + 2 * pooled_gains * pooled_variances)

    def score_splits(values: np.ndarray) -> np.ndarray:
        # Each group's residuals sum to 0, so the cumulative sum restarts in each group.
        group_scores = sum_groups_at_splits(gains * (values.cumsum(1) ** 2 - variances)) / group_scales
        pooled_scores = pooled_gains * (sum_before_splits(values) ** 2 - pooled_variances)
        return np.maximum(group_scores, pooled_scores).max(0)

    scores = score_splits(residuals)
    threshold = scores.max() * (1 - 1e-9)
    if threshold < (_REJECTION_SCORE if permute else _ACCEPTANCE_SCORE):
        return None
    rng = np.random.default_rng(0)
    for _ in range(_PERMUTATION_COUNT if threshold < _ACCEPTANCE_SCORE else 0):
        order = np.argsort(group_indices + rng.random(len(groups)))
        if score_splits(residuals[:, order]).max() >= threshold:
            return None
    return int(first_step + steps[steps > np.argmax(scores >= threshold)].min())


def find_step_boundaries(
    groups: Int[np.ndarray, " n"], steps: Int[np.ndarray, " n"], targets: Float[np.ndarray, "n k"]
) -> Int[np.ndarray, " b"]:
    """Return the sorted steps at which the means of `targets` within `groups` change, by binary segmentation.

    `np.searchsorted(boundaries, step, "right")` is a step's class. If the rows of each group are
    exchangeable, the result is empty with probability above 99%.
    """
    groups, steps = np.asarray(groups), np.asarray(steps, np.int64)
    columns = np.asarray(targets, np.float64).T
    if len(steps) < 2 or not (ranges := np.ptp(columns, axis=1)).any():
        return np.zeros(0, np.int64)
    columns = (columns - columns.min(1, keepdims=True))[ranges > 0] / ranges[ranges > 0, None]
    permute = columns.size <= _MAX_PERMUTED_VALUES
    # Sorting ties by their targets makes the permutations independent of the order of the rows.
    pending = [np.lexsort([*(columns if permute else ()), steps, groups])]
    boundaries = []
    while pending:
        rows = pending.pop()
        if (boundary := _find_best_split(groups[rows], steps[rows], columns[:, rows], permute)) is not None:
            boundaries.append(boundary)
            pending += [rows[steps[rows] < boundary], rows[steps[rows] >= boundary]]
    return np.sort(np.array(boundaries, np.int64))
