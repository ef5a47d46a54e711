"""Boxes and spheres, with space-filling points and branch and bound over them."""

import abc
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int

from pkjax._src.core.dataframes import ColumnNames, check_same_index, get_index_names
from pkjax._src.core.pytree import Pytree, static
from pkjax._src.core.validation import (
    AnyArray,
    as_float_array,
    as_key,
    as_positive_int,
    get_array_namespace,
    is_traced,
)

_CELLS_PER_ROUND = 128
_MAX_BRANCHING_ROUNDS = 160
# The budget of one search, which takes about a second on two cores.
_MAX_MULTIPLY_ADDS = 2e10
# In more dimensions than this, the budget is too small for bisection to give small cells.
_MAX_BRANCHING_COLUMNS = 6


class Cell(NamedTuple):
    """The points between the corners `low` and `high` whose norm is at most `max_norm`."""

    low: Float[Array, " d"]
    high: Float[Array, " d"]
    max_norm: float = np.inf

    @staticmethod
    def create_unbounded(template: Float[Array, " d"]) -> "Cell":
        return Cell(jnp.full_like(template, -jnp.inf), jnp.full_like(template, jnp.inf))

    def select_columns(self, columns: slice) -> "Cell":
        return Cell(self.low[columns], self.high[columns], self.max_norm)


class Region(Pytree, abc.ABC):
    """A bounded set of points. As a family it represents every distribution on the set."""

    @property
    @abc.abstractmethod
    def dim(self) -> int:
        """The number of columns of a point."""

    @abc.abstractmethod
    def sample(self, key: Array, n: int) -> Float[Array, "n d"]:
        """Draw `n` independent uniform points, of shape [n, d], with the JAX random `key`."""

    def sample_start_points(self, key: Array, n: int) -> Float[Array, "n d"]:
        """Draw `n` initial points for a search."""
        return self.sample(key, n)

    @abc.abstractmethod
    def project(self, points: Float[Array, "*n d"]) -> Float[Array, "*n d"]:
        """Return the nearest points of the set. The derivative keeps every feasible direction."""

    @abc.abstractmethod
    def get_bounding_cell(self, dtype: DTypeLike) -> Cell:
        """Return a cell that contains the set."""

    def attach_to_bounds(self, point: Float[AnyArray, " d"]) -> Float[Any, " d"]:
        """Return `point` as a differentiable function of the bounds, so that it stays on any face."""
        return point

    def intersect_box(self, low: Array, high: Array) -> tuple[Cell, Bool[Array, ""]]:
        """Return a cell that contains the set's intersection with a box, and whether that may be non-empty.

        The box, from `low` to `high`, must be inside the bounding cell.
        """
        return Cell(low, high), jnp.array(True)


class Box(Region):
    """The points between `low` and `high`. As a family it represents every distribution on them.

    Args:
        low: The lower bounds, a scalar or of shape [d]. The index of a pandas Series names the columns.
        high: The upper bounds, in the same form.

    Raises:
        ValueError: If the shapes don't broadcast, a bound is not finite, or `low` exceeds `high`.

    Example:
        >>> Box(-1, [1, 2]).low
        array([-1., -1.])
    """

    low: Float[Any, " d"]
    high: Float[Any, " d"]
    # The index of `low` or `high`, if it was a pandas Series such as `frame.min()`.
    feature_names: ColumnNames = static(default=None)

    def __init__(self, low: Any, high: Any) -> None:
        check_same_index(low=low, high=high)
        feature_names = get_index_names(low) or get_index_names(high)
        low, high = as_float_array(low, "low"), as_float_array(high, "high")
        if max(low.ndim, high.ndim) > 1 or min(low.size, high.size) not in (1, max(low.size, high.size, 1)):
            raise ValueError(
                f"low and high must be numbers or have one entry per column; got {low.shape} and {high.shape}"
            )
        low, high = get_array_namespace(low, high).broadcast_arrays(low.reshape(-1), high.reshape(-1))
        if not is_traced(low, high) and (low > high).any():
            raise ValueError(f"low must be at most high in every column; got {low} and {high}")
        self._set_fields(low=low.copy(), high=high.copy(), feature_names=feature_names)

    @property
    def dim(self) -> int:
        return self.low.shape[-1]

    def sample(self, key: Array, n: int) -> Float[Array, "n d"]:
        fractions = jax.random.uniform(as_key(key), (as_positive_int(n, "n"), self.dim))
        return self.low + (self.high - self.low) * get_array_namespace(self, fractions).asarray(fractions)

    def sample_start_points(self, key: Array, n: int) -> Float[Array, "n d"]:
        # Maxima are often on faces and corners, so scale half of the points outward before clipping.
        scales = 1 + jnp.linspace(-2, 2, n)[:, None].clip(0) ** 3
        center = self.low / 2 + self.high / 2
        return self.project(center + scales * (self.sample(key, n) - center))

    def project(self, points: Array) -> Array:
        constant_points = jax.lax.stop_gradient(points)
        return constant_points.clip(self.low, self.high) + (points - constant_points)

    def get_bounding_cell(self, dtype: DTypeLike) -> Cell:
        return Cell(jnp.asarray(self.low, dtype), jnp.asarray(self.high, dtype))

    def attach_to_bounds(self, point: Float[AnyArray, " d"]) -> Float[Any, " d"]:
        if not is_traced(self):
            return point
        low, high = jax.lax.stop_gradient((self.low, self.high))
        fractions = (point - low) / jnp.where(high > low, high - low, 1)
        return point + (1 - fractions) * (self.low - low) + fractions * (self.high - high)

    # A concrete box compares by value, so that it can be part of a tree's structure.
    def _get_comparison_key(self) -> Hashable:
        return id(self) if is_traced(self) else (*np.ravel(self.low).tolist(), *np.ravel(self.high).tolist())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Box) and self._get_comparison_key() == other._get_comparison_key()

    def __hash__(self) -> int:
        return hash(self._get_comparison_key())


class Sphere(Region):
    """The points of norm 1. As a family it represents every distribution on them.

    Args:
        dim: The number of columns of a point. `Sphere(2)` is the circle.

    Example:
        >>> Sphere(3).sample(jax.random.key(0), 5).shape
        (5, 3)
    """

    column_count: int = static()

    def __init__(self, dim: int) -> None:
        self._set_fields(column_count=as_positive_int(dim, "dim"))

    @property
    def dim(self) -> int:
        return self.column_count

    def sample(self, key: Array, n: int) -> Float[Array, "n d"]:
        return self.project(jax.random.normal(as_key(key), (as_positive_int(n, "n"), self.dim)))

    def project(self, points: Array) -> Array:
        points = jnp.where(points.any(-1, keepdims=True), points, 1)
        return points / jnp.linalg.norm(points, axis=-1, keepdims=True)

    def get_bounding_cell(self, dtype: DTypeLike) -> Cell:
        return Cell(-jnp.ones(self.dim, dtype), jnp.ones(self.dim, dtype), 1.0)

    def intersect_box(self, low: Array, high: Array) -> tuple[Cell, Array]:
        # Each squared coordinate is 1 minus the sum of the others, up to `slack` for rounding.
        min_squares, max_squares = jnp.clip(0, low, high) ** 2, jnp.maximum(low**2, high**2)
        slack = 4 * self.dim * jnp.finfo(low.dtype).eps
        max_magnitudes = jnp.sqrt(jnp.maximum(1 + slack - (min_squares.sum() - min_squares), 0))
        min_magnitudes = jnp.sqrt(jnp.maximum(1 - slack - (max_squares.sum() - max_squares), 0))
        may_intersect = (min_squares.sum() <= 1 + slack) & (max_squares.sum() >= 1 - slack)
        low = low.clip(jnp.where(low > -min_magnitudes, min_magnitudes, -max_magnitudes))
        high = high.clip(max=jnp.where(high < min_magnitudes, -min_magnitudes, max_magnitudes))
        return Cell(low, jnp.maximum(low, high), 1.0), may_intersect

    def __repr__(self) -> str:
        return f"Sphere({self.dim})"


def select_farthest_points(points: np.ndarray, count: int, first_index: int = 0) -> np.ndarray:
    """Return the indices of up to `count` distinct points, each the farthest from its predecessors."""
    columns = np.ascontiguousarray((points - points.mean(0)).T, np.float32)
    indices = [first_index]
    min_squared_distances = np.full(len(points), np.inf, np.float32)
    while len(indices) < count:
        differences = columns - columns[:, indices[-1], None]
        index = int(
            np.minimum(
                min_squared_distances,
                np.einsum("dn,dn->n", differences, differences),
                out=min_squared_distances,
            ).argmax()
        )
        if min_squared_distances[index] == 0:
            break
        indices.append(index)
    return np.array(indices)


def make_space_filling_points(box: Box, count: int) -> np.ndarray:
    """Return up to `count` points [n, d] that cover the box, including its faces.

    Like Chebyshev nodes they are denser near the faces, which keeps polynomial interpolation stable.
    """
    if box.dim == 1:
        fractions = np.linspace(0, 1, count)[:, None] if count > 1 else np.full((1, 1), 0.5)
    else:
        halton_points = scipy.stats.qmc.Halton(box.dim, scramble=False).random(16 * count)
        # Scaling before clipping puts some of the candidates on faces and corners.
        candidates = (1.3 * halton_points - 0.15).clip(0, 1)
        candidates[0] = 0.5
        fractions = candidates[select_farthest_points(candidates, count)]
    fractions = (1 + np.sin(np.pi * (fractions - 0.5))) / 2
    return np.unique((box.low + (box.high - box.low) * fractions).clip(box.low, box.high), axis=0)


class _SupremumBound(NamedTuple):
    upper: Float[Array, ""]
    # The evaluated point with the maximum value, and that value.
    point: Float[Array, " d"]
    value: Float[Array, ""]


class _BranchingState(NamedTuple):
    round_index: Int[Array, ""]
    # The corners and upper bounds of the cells. Unused rows have the bound -inf.
    lows: Float[Array, "capacity d"]
    highs: Float[Array, "capacity d"]
    uppers: Float[Array, " capacity"]
    best_point: Float[Array, " d"]
    best_value: Float[Array, ""]


def _bisect_cells(low: Array, high: Array, scale: Array) -> tuple[Array, Array]:
    """Bisect each cell along its longest side, in units of `scale`."""
    is_longest = jnp.arange(low.shape[1]) == ((high - low) / scale).argmax(1)[:, None]
    middle = low / 2 + high / 2
    lows, highs = [low, jnp.where(is_longest, middle, low)], [jnp.where(is_longest, middle, high), high]
    return jnp.vstack(lows), jnp.vstack(highs)


def bound_supremum(
    bound_cell: Callable[[Cell, Array], tuple[Array, Array]],
    region: Region,
    scale: Float[Array, " d"],
    cost: float,
    rtol: float | Array,
) -> _SupremumBound:
    """Bound the supremum of a function over `region` by branch and bound.

    Args:
        bound_cell: Maps a cell, and a nearby point of `region`, to an upper bound over the cell and the
            function's value at the point.
        region: The domain.
        scale: The distance along each column over which the function varies.
        cost: The multiply-adds of one call of `bound_cell`, which determine the maximum number of rounds.
        rtol: The search stops when the upper bound is within this relative distance of an attained value.
    """
    max_rounds = 1
    if region.dim <= _MAX_BRANCHING_COLUMNS:
        rounds_in_budget = _MAX_MULTIPLY_ADDS / (2 * _CELLS_PER_ROUND * cost)
        max_rounds = int(min(max(rounds_in_budget, 4), _MAX_BRANCHING_ROUNDS))
    root = region.get_bounding_cell(scale.dtype)
    lows, highs = root.low[None], root.high[None]
    while len(lows) < _CELLS_PER_ROUND:
        lows, highs = _bisect_cells(lows, highs, scale)

    def evaluate_cell(low: Array, high: Array) -> tuple[Array, ...]:
        cell, may_intersect = region.intersect_box(low, high)
        point = region.project(cell.low / 2 + cell.high / 2)
        upper, value = bound_cell(cell, point)
        upper = jnp.where(may_intersect, jnp.fmin(upper, jnp.inf), -jnp.inf)
        return cell.low, cell.high, upper, point, value

    def refine_cells(state: _BranchingState) -> _BranchingState:
        value = state.best_value
        # XLA's CPU top_k sorts the whole array unless it is float32. The order affects no bound's validity.
        relative_gaps = (state.uppers - value) / jnp.where((value > 0) & jnp.isfinite(value), value, 1)
        rows = jax.lax.top_k(relative_gaps.astype(jnp.float32), _CELLS_PER_ROUND)[1]
        parent_uppers = state.uppers[rows]
        children = _bisect_cells(state.lows[rows], state.highs[rows], scale)
        lows, highs, uppers, points, values = jax.vmap(evaluate_cell)(*children)
        rows = jnp.append(rows, (state.round_index + 1) * _CELLS_PER_ROUND + jnp.arange(_CELLS_PER_ROUND))
        best_index = jnp.nan_to_num(values).argmax()
        return _BranchingState(
            round_index=state.round_index + 1,
            lows=state.lows.at[rows].set(lows),
            highs=state.highs.at[rows].set(highs),
            uppers=state.uppers.at[rows].set(jnp.minimum(uppers, jnp.tile(parent_uppers, 2))),
            best_point=jnp.where(values[best_index] > value, points[best_index], state.best_point),
            best_value=jnp.fmax(values[best_index], value),
        )

    def should_continue(state: _BranchingState) -> Array:
        return (state.round_index < max_rounds) & (state.uppers.max() > (1 + rtol) * state.best_value)

    padding = (0, max_rounds * _CELLS_PER_ROUND), (0, 0)
    state = _BranchingState(
        round_index=jnp.array(0),
        lows=jnp.pad(lows, padding),
        highs=jnp.pad(highs, padding),
        uppers=jnp.pad(
            jnp.full(_CELLS_PER_ROUND, jnp.inf, scale.dtype), padding[0], constant_values=-jnp.inf
        ),
        best_point=region.project(lows[0]),
        best_value=jnp.zeros_like(scale[0]),
    )
    state = jax.lax.while_loop(should_continue, refine_cells, state)
    return _SupremumBound(state.uppers.max(), state.best_point, state.best_value)
