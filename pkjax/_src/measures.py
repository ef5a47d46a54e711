"""`Measure`, a weighted set of points, with its validation and padding."""

from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from pkjax._src.core.dataframes import ColumnNames, check_column_names, check_same_index, resolve_column_names
from pkjax._src.core.devices import eager_context, replicate_array, replicate_like
from pkjax._src.core.pytree import Pytree, format_array, static
from pkjax._src.core.rows import find_unique_rows, get_bucket_size, pad_with_copies, pad_with_zeros
from pkjax._src.core.validation import (
    AnyArray,
    as_key,
    as_points,
    as_positive,
    as_positive_int,
    as_vector,
    check_concrete,
    is_traced,
)

# The maximum of |total weight - 1| for a probability measure. It admits rounding and finite differences.
TOTAL_WEIGHT_TOLERANCE = 1e-3
# Up to this many points, keeping duplicates costs less than finding them.
_MAX_UNMERGED_ROWS = 512


def _sum_non_negative(weights: Float[AnyArray, " n"]) -> Float[Array, ""]:
    """Return the total of traced `weights`, or NaN if one is negative."""
    return (weights + jnp.where(weights < 0, jnp.nan, 0)).sum()


def _normalize_weights(weights: Float[AnyArray, " n"]) -> Float[AnyArray, " n"]:
    """Divide by the total, after scaling the maximum weight to about 1 so that the total can't overflow."""
    if is_traced(weights):
        tiny = jnp.finfo(weights.dtype).tiny
        weights = weights * (1 / jax.lax.stop_gradient(weights).max().clip(tiny, 1 / tiny))
        return weights / _sum_non_negative(weights)
    if weights.min() < 0:
        raise ValueError("weights must be non-negative; pass normalize=False for a signed measure")
    if not (max_weight := weights.max()):
        raise ValueError("weights are all zero; give at least one point a positive weight")
    weights = np.ldexp(weights, -np.frexp(max_weight)[1], dtype=np.float64)
    return weights / weights.sum()


def make_uniform_weights(count: int) -> Float[np.ndarray, " count"]:
    return np.full(count, 1 / count)


class Measure(Pytree):
    """A weighted set of points.

    An optimizer's updates don't keep the total weight at 1, and calls reject the updated measure. Optimize
    the points and log-weights instead, and build the measure inside the loss.

    Args:
        points: Shape [n, d], or [n] for one column. An array or a DataFrame.
        weights: Shape [n], equal by default. They must be non-negative and are divided by their total, so
            they may be counts.
        normalize: If False, keep `weights` as given, for a signed or sub-probability `rho`.
        column_names: The names of the d columns. The default is those of a DataFrame `points`.

    Raises:
        ValueError: If a shape is wrong, an entry is not finite, or `weights` can't be normalized.
        TypeError: If `points` or `weights` is not an array of real numbers.

    Example:
        >>> Measure([0.0, 1.0], [3, 1]).weights
        array([0.75, 0.25])
    """

    points: Float[Any, "n d"]
    weights: Float[Any, " n"]
    column_names: ColumnNames = static(default=None)
    # Whether the constructor normalized the weights. JAX and optax replace leaves without calling it.
    _is_normalized: bool = static(default=False)

    def __init__(
        self, points: Any, weights: Any = None, *, normalize: bool = True, column_names: ColumnNames = None
    ) -> None:
        check_same_index(points=points, weights=weights)
        source = points
        points = as_points(points, "points")
        if weights is None:
            weights = make_uniform_weights(len(points))
        weights = as_vector(weights, "weights", len(points), "point")
        self._set_fields(
            points=replicate_like(source, points),
            weights=_normalize_weights(weights) if normalize else weights,
            column_names=resolve_column_names(column_names, source),
            _is_normalized=bool(normalize),
        )

    def _replace(self, **fields: Any) -> Self:
        """Clear `_is_normalized`, so that derived measures may have any weights and share compiled code."""
        return super()._replace(**fields, _is_normalized=False)

    def __repr__(self) -> str:
        names = "" if self.column_names is None else f", column_names={self.column_names}"
        return f"Measure(points={format_array(self.points)}, weights={format_array(self.weights)}{names})"

    def sample(self, key: Array, n: int) -> Float[Any, "n d"]:
        """Draw independent points with probabilities proportional to the weights.

        Args:
            key: A JAX random key.
            n: The number of points.

        Returns:
            The points, of shape [n, d].

        Raises:
            ValueError: If a weight is negative, or all are zero.
        """
        if not is_traced(self.weights) and (self.weights.min() < 0 or not self.weights.any()):
            raise ValueError("only a measure with non-negative weights, not all zero, can be sampled")
        key, n = as_key(key), as_positive_int(n, "n")
        if is_traced(key, self):
            return jnp.asarray(self.points)[jax.random.choice(key, len(self.points), (n,), p=self.weights)]
        weights = pad_with_zeros(self.weights, get_bucket_size(len(self.weights)))
        with eager_context():
            indices = jax.random.choice(key, len(weights), (get_bucket_size(n),), p=weights)
        # Rounding in the cumulative weights could select a padding row.
        return np.asarray(self.points)[np.asarray(indices)[:n].clip(max=len(self.points) - 1)]

    def counts(self, budget: int) -> Int[np.ndarray, " n"]:
        """Allocate `budget` samples to the points by the largest remainder method.

        Args:
            budget: The total number of samples.

        Returns:
            Integers of shape [n] that sum to `budget`, each within 1 of `budget * weight`.

        Raises:
            ValueError: If this is not a probability measure.
            TypeError: If the measure is traced.

        Example:
            >>> Measure([0, 1, 2], [0.5, 0.3, 0.2]).counts(4)
            array([2, 1, 1])
        """
        check_concrete("the measure", self)
        quotas = as_probability(self, "the measure").weights * as_positive_int(budget, "budget")
        counts = np.floor(quotas).astype(int)
        counts[np.argsort(counts - quotas, kind="stable")[: budget - counts.sum()]] += 1
        return counts


def _check_total_weight(weights: Float[AnyArray, " n"], name: str) -> None:
    total = np.sum(weights, dtype=np.float64)
    if not (np.min(weights) >= 0 and abs(total - 1) <= TOTAL_WEIGHT_TOLERANCE):
        raise ValueError(
            f"{name} must be a probability measure, but its weights total {total:g} and the minimum is "
            f"{np.min(weights):g}; build it from non-negative weights without normalize=False. "
            "To optimize a measure, build it inside the loss, from points and softmax weights"
        )


def _convert_measure(value: object, name: str, names: ColumnNames) -> Measure:
    """Validate the arrays again, since JAX and optax skip the constructor, and order columns as `names`."""
    if not isinstance(value, Measure):
        raise TypeError(f"{name} must be a Measure, got {type(value).__name__}; wrap it: pk.Measure(points)")
    if value._is_normalized and not is_traced(value.weights):
        _check_total_weight(np.asarray(replicate_array(value.weights)), name)
    points = as_points(value.points, f"{name}.points")
    if names and set(names) == set(actual_names := value.column_names or ()):
        points = points[:, [actual_names.index(column) for column in names]]
        value = value._replace(column_names=names)
    check_column_names(value, names, name)
    return value._replace(
        points=points, weights=as_vector(value.weights, f"{name}.weights", len(points), "point")
    )


def as_measure(value: Any, name: str, names: ColumnNames = None) -> Measure:
    """Validate a measure with the columns `names`. Traced weights that lost normalization become NaN."""
    measure = _convert_measure(value, name, names)
    if is_traced(weights := measure.weights):
        if not value._is_normalized:
            return measure
        is_valid = abs(_sum_non_negative(weights) - 1) <= TOTAL_WEIGHT_TOLERANCE
        return measure._replace(weights=weights * jnp.where(is_valid, 1, jnp.nan))
    if not value._is_normalized and (max_magnitude := float(abs(weights).max())):
        as_positive(max_magnitude, f"the largest magnitude in {name}.weights")
    return measure


def as_probability(value: Any, name: str, names: ColumnNames = None) -> Measure:
    """Validate a probability measure with the columns `names`. Invalid traced weights become NaN."""
    measure = _convert_measure(value, name, names)
    if is_traced(weights := measure.weights):
        total = _sum_non_negative(weights)
        return measure._replace(
            weights=weights * jnp.where(abs(total - 1) <= TOTAL_WEIGHT_TOLERANCE, 1 / total, jnp.nan)
        )
    if not value._is_normalized:
        _check_total_weight(weights, name)
    return measure._replace(weights=weights / weights.sum(dtype=np.float64))


def clip_unweighted_rows(rows: Float[AnyArray, "n d"], weights: Float[AnyArray, " n"]) -> Float[Any, "n d"]:
    """Clip concrete zero-weight rows, which may hold fill values, to the bounding box of the others."""
    if is_traced(rows, weights) or weights.all() or not weights.any():
        return rows
    weighted_rows = rows[weights != 0]
    return rows.clip(weighted_rows.min(0), weighted_rows.max(0))


def merge_duplicate_points(measure: Measure) -> tuple[Measure, np.ndarray]:
    """Return a concrete measure on its unique points, and the index of each input row among them."""
    unique_points, inverse_indices = find_unique_rows(measure.points)
    return measure._replace(
        points=unique_points, weights=np.bincount(inverse_indices, measure.weights)
    ), inverse_indices


def pad_measure(measure: Measure, size: int | None = None) -> Measure:
    """Extend `measure` to `size` with zero-weight copies. The default is a bucket size if it is concrete."""
    if size is None:
        size = len(measure.points) if is_traced(measure) else get_bucket_size(len(measure.points))
    return measure._replace(
        points=pad_with_copies(measure.points, size), weights=pad_with_zeros(measure.weights, size)
    )


def deduplicate_and_pad(measure: Measure) -> tuple[Measure, np.ndarray | slice]:
    """Pad a concrete measure to a bucket size, and return the index of each input row in the result.

    A large measure in which at most half of the points are unique is deduplicated first.
    """
    if is_traced(measure):
        return measure, slice(None)
    point_count, column_count = measure.points.shape
    inverse_indices: np.ndarray | slice = slice(point_count)
    if point_count > _MAX_UNMERGED_ROWS:
        projections = np.einsum("nd,d", measure.points, np.cos(np.arange(column_count)))
        if 2 * len(np.unique(projections)) <= point_count:
            measure, inverse_indices = merge_duplicate_points(measure)
    return pad_measure(measure), inverse_indices
