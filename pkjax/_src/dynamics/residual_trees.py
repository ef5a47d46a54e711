"""Regression trees on a smooth fit's residuals. They find contacts, walls, thresholds and uneven noise."""

import heapq
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

NODE_COUNT = 127
# A larger node is split on a sample of about this many rows, which favors large residuals.
_MAX_SEARCH_ROWS = 1024
# Residual variance below this fraction of an output's variance justifies no split or slope.
_NEGLIGIBLE_VARIANCE = 1e-3
# Twice the log-likelihood gain that a split or a set of slopes needs, beyond the cost of its search.
_MIN_GAIN = 8.0
# The sizes of the bands that are tried, and the fraction of a band's gain that one of its edges gets.
_BAND_ROWS, _BAND_WEIGHT = np.array([32, 128]), 0.5


class TreeData(NamedTuple):
    """The rows that one tree is grown on, for o of the model's outputs."""

    split_features: Float[np.ndarray, "n F"]
    inputs: Float[np.ndarray, "n D"]
    # The smooth fit's held-out predictions.
    means: Float[np.ndarray, "n o"]
    targets: Float[np.ndarray, "n o"]
    # For each output that has a recurring value, whether a row has it. A region may hold only that value.
    is_atom: Bool[np.ndarray, "n a"]


class Tree(NamedTuple):
    """A node's children are `left` and `left + 1`. A leaf is its own left child, with an infinite threshold.

    In a leaf an output is an offset plus `slopes @ [mean, inputs]`.
    """

    features: Int[np.ndarray, " N"]
    thresholds: Float[np.ndarray, " N"]
    left: Int[np.ndarray, " N"]
    depths: Int[np.ndarray, " N"]
    slopes: Float[np.ndarray, "N o D+1"]
    # The leaf of each row, and its target minus the slopes' term.
    leaves: Int[np.ndarray, " n"]
    residuals: Float[np.ndarray, "n o"]


def _fit_slopes(inputs: np.ndarray, means: np.ndarray, targets: np.ndarray) -> Float[np.ndarray, "o D+1"]:
    """Keep the smooth fit, unless the target is constant, or a linear function improves or replaces it."""
    row_count, width = inputs.shape
    slopes = np.zeros((targets.shape[1], width + 1))
    slopes[:, 0] = np.ptp(targets, axis=0) > 0
    # The first candidate corrects the smooth fit, and the second replaces it.
    inputs, candidates = (
        array - array.mean(-2, keepdims=True) for array in (inputs, np.stack([targets - means, targets]))
    )
    gram, products = inputs.T @ inputs, inputs.T @ candidates
    coefficients = np.linalg.solve(gram + np.diag(1e-8 * gram.diagonal() + 1e-12), products)
    squares = np.square(candidates).sum(1) + row_count * _NEGLIGIBLE_VARIANCE
    remaining = squares - (coefficients * products).sum(1)
    parameter_count = np.count_nonzero(gram.diagonal() > 1e-12)
    gains = max(row_count - parameter_count - 1, 0) * np.log(squares[0] / remaining.min(0))
    for output in np.flatnonzero(slopes[:, 0] * gains > _MIN_GAIN + parameter_count * np.log(row_count)):
        best = remaining[:, output].argmin()
        slopes[output] = 1 - best, *coefficients[best, :, output]
    return slopes


def _find_split(
    features: np.ndarray,
    rows: np.ndarray,
    scores: np.ndarray,
    min_leaf_rows: int,
    last_weight: float,
    rng: np.random.Generator,
) -> tuple[float, int, float] | None:
    """Return the gain, feature and threshold of a significant change in a column of `scores`, on `rows`."""
    # `scores` may be large, so it is standardized in place.
    scores -= scores.mean(0)
    variances = np.einsum("nc,nc->c", scores, scores) / len(scores)
    scores /= np.sqrt(variances + _NEGLIGIBLE_VARIANCE)
    row_count = min(len(scores), _MAX_SEARCH_ROWS)
    threshold = _MIN_GAIN + 2 * np.log(row_count * features.shape[1])
    is_varying = row_count * np.log1p(variances / _NEGLIGIBLE_VARIANCE) > threshold
    if len(scores) < 2 * min_leaf_rows or not is_varying.any():
        return None
    weights = np.ones(len(scores))
    if len(scores) > _MAX_SEARCH_ROWS:
        squares = np.einsum("nc,nc,c->n", scores, scores, 1.0 * is_varying)
        priorities = 1 + squares / squares.mean()
        probabilities = np.minimum(priorities * _MAX_SEARCH_ROWS / len(scores) / 2, 1)
        is_sampled = rng.random(len(scores)) < probabilities
        rows, scores, weights = rows[is_sampled], scores[is_sampled], 1 / probabilities[is_sampled]
        scores = scores - weights @ scores / weights.sum()
    features, scores, weights = features[rows], scores[:, is_varying], weights / weights.sum()
    order = np.argsort(features.T, axis=1)
    values = np.take_along_axis(features.T, order, 1)
    left_weights = weights[order].cumsum(1)[:, :-1]
    left_sums = (scores.T * weights).astype(np.float32)[:, order].cumsum(2)[..., :-1]
    explained = np.square(left_sums).max(0) / (left_weights * (1 - left_weights))
    # An interior band, as at a thin wall, gains little from one split. It is credited to its upper edge.
    for width in _BAND_ROWS[len(scores) / 4 > _BAND_ROWS]:
        band_weights = left_weights[:, width:] - left_weights[:, :-width]
        band_squares = np.square(left_sums[..., width:] - left_sums[..., :-width]).max(0)
        band_explained = _BAND_WEIGHT * band_squares / (band_weights * (1 - band_weights))
        explained[:, width:] = np.maximum(
            explained[:, width:], band_explained * (np.diff(values)[:, :-width] > 1e-6)
        )
    # Values that differ only by rounding are not separated.
    explained *= np.diff(values) > 1e-6
    explained[:, : min_leaf_rows - 1] = explained[:, explained.shape[1] + 1 - min_leaf_rows :] = 0
    gains = -row_count * np.log1p(-explained.max(1).clip(0, 1 - 1e-9))
    if gains.max() < threshold:
        return None
    # Trees differ in which of several nearly as good features they use, and where in a gap they cut.
    preferences = np.append(rng.uniform(0.8, 1, len(gains) - 1), last_weight)
    feature = int(np.argmax((gains >= threshold) * explained.max(1) * preferences))
    position = explained[feature].argmax()
    low, high = values[feature, position : position + 2]
    return float(gains[feature] * len(scores)), feature, low + rng.uniform(0.05, 0.95) * (high - low)


def grow_tree(data: TreeData, min_leaf_rows: int, last_weight: float, rng: np.random.Generator) -> Tree:
    """Split the leaf with the largest significant gain, until there is none or the tree is full.

    In the choice of a split, the variance that the last feature explains is multiplied by `last_weight`.
    """
    tree = Tree(
        features=np.zeros(NODE_COUNT, np.int32),
        thresholds=np.full(NODE_COUNT, np.inf),
        left=np.arange(NODE_COUNT, dtype=np.int32),
        depths=np.zeros(NODE_COUNT, np.int32),
        slopes=np.zeros((NODE_COUNT, data.targets.shape[1], data.inputs.shape[1] + 1)),
        leaves=np.zeros(len(data.targets), int),
        residuals=np.zeros_like(data.targets),
    )
    candidates: list[tuple[float, int, int, float, np.ndarray]] = []

    def add_leaf(node: int, rows: np.ndarray) -> None:
        inputs, means, targets = data.inputs[rows], data.means[rows], data.targets[rows]
        slopes = tree.slopes[node] = _fit_slopes(inputs, means, targets)
        residuals = tree.residuals[rows] = targets - slopes[:, 0] * means - inputs @ slopes[:, 1:].T
        del inputs, means, targets
        tree.leaves[rows] = node
        absolute_deviations = abs(residuals - np.median(residuals, 0))
        scores = np.hstack([residuals, absolute_deviations, data.is_atom[rows]])
        if split := _find_split(data.split_features, rows, scores, min_leaf_rows, last_weight, rng):
            heapq.heappush(candidates, (-split[0], node, split[1], split[2], rows))

    if len(data.targets):
        add_leaf(0, np.arange(len(data.targets)))
    for left in range(1, NODE_COUNT, 2):
        if not candidates:
            break
        _, node, feature, threshold, rows = heapq.heappop(candidates)
        tree.features[node], tree.thresholds[node], tree.left[node] = feature, threshold, left
        tree.depths[left : left + 2] = tree.depths[node] + 1
        is_right = data.split_features[rows, feature] > threshold
        add_leaf(left, rows[~is_right])
        add_leaf(left + 1, rows[is_right])
    return tree
