"""Convert and validate states, observations, actions and probability tables."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Shaped

from pkjax._src.core.dataframes import ColumnNames, align_columns, encode_mapping
from pkjax._src.core.validation import (
    AnyArray,
    as_float_array,
    as_points,
    as_positive_int,
    as_step,
    get_array_namespace,
    is_traced,
)
from pkjax._src.domains import Box

# Admits tables that were stored in float32 or printed to five decimal places.
ROW_SUM_TOLERANCE = 1e-4
# The relative tolerance for actions that were rounded to float32 at a bound of their box.
_ACTION_BOUND_RTOL = 1e-6

# The number of discrete actions, or the bounds of continuous ones.
ActionSpace = int | Box
# The name of each discrete action, if the log has any.
ActionNames = tuple[str, ...] | None


def validate_probabilities(
    rows: Float[AnyArray, "*batch n"],
    name: str,
    total: Float[AnyArray, "*#batch"] | float = 1.0,
    remedy: str = "divide it by its sum",
) -> Float[AnyArray, "*batch n"]:
    """Rescale `rows` to sum to `total`. An invalid row raises `ValueError`, or becomes NaN if traced."""
    xp = get_array_namespace(rows, total)
    rows = rows if is_traced(rows) else rows.astype(np.float64)
    sums = rows.sum(-1)
    is_valid = (rows.min(-1) >= -1e-12) & (abs(sums - total) <= ROW_SUM_TOLERANCE)
    if xp is np and not is_valid.all():
        index = tuple(np.argwhere(~np.atleast_1d(is_valid))[0].tolist())[: is_valid.ndim]
        label = f"{name}{list(index) if index else ''}"
        actual, minimum, expected = (
            np.broadcast_to(values, is_valid.shape)[index] for values in (sums, rows.min(-1), total)
        )
        if minimum < 0:
            raise ValueError(
                f"{label} must be probabilities but holds {minimum:g}; remove the negative entries"
            )
        raise ValueError(
            f"{label} must be probabilities that sum to {expected:g}, but they sum to {actual:g}; {remedy}"
        )
    scale = total / xp.where(sums > 0, sums, 1) * xp.where(is_valid, 1, np.nan)
    return xp.where(rows < 0, 0, rows) * scale[..., None]


def as_action_space(value: Any, name: str) -> ActionSpace:
    if isinstance(value, Box) and not is_traced(value):
        return value
    try:
        return as_positive_int(value, name)
    except TypeError:
        raise TypeError(
            f"{name} must be a number of actions or a pk.Box(low, high), not traced; got {value!r}"
        ) from None


def get_state_count(space: Any) -> int | None:
    """Return the size of a gymnasium or gymnax `Discrete` space that starts at 0, and otherwise None."""
    return int(space.n) if type(space).__name__ == "Discrete" and not getattr(space, "start", 0) else None


def convert_action_space(space: Any) -> ActionSpace:
    """Convert a gymnasium or gymnax `Discrete` or `Box` space."""
    if (action_count := get_state_count(space)) is not None:
        return action_count
    if type(space).__name__ == "Box":
        bounds = [np.broadcast_to(bound, space.shape).ravel() for bound in (space.low, space.high)]
        if not np.isfinite(bounds).all():
            raise ValueError(f"the action space must be bounded; give {space} finite low and high")
        return Box(*bounds)
    raise ValueError(f"the action space must be a Box, or Discrete starting from 0; got {space}")


def get_action_dim(space: ActionSpace) -> int:
    """Return the number of action columns in a state-action point."""
    return space.dim if isinstance(space, Box) else 1


def validate_actions(
    actions: Shaped[AnyArray, "n k"], space: ActionSpace, name: str
) -> Shaped[AnyArray, "n k"]:
    """Return `actions`. One outside `space` raises `ValueError`, or becomes NaN if traced."""
    if actions.shape[1] != get_action_dim(space):
        raise ValueError(
            f"{name} must have {get_action_dim(space)} column(s) to fit {space}; got {actions.shape[1]}"
        )
    if isinstance(space, Box):
        tolerance = _ACTION_BOUND_RTOL * np.maximum(abs(space.low), abs(space.high))
        is_valid = (actions >= space.low - tolerance) & (actions <= space.high + tolerance)
        requirement = f"inside {space}"
    else:
        is_valid = (actions >= 0) & (actions < space) & (actions % 1 == 0)
        requirement = f"integers from 0 to {space - 1}"
    if is_traced(actions):
        return jnp.where(is_valid, actions, np.nan)
    if not is_valid.all():
        row = is_valid.all(1).argmin()
        raise ValueError(f"{name} must be {requirement}, but row {row} has {actions[row].tolist()}")
    return actions


def get_leaves(tree: Any, leaf_types: tuple[type, ...] = ()) -> list[Any]:
    """Return the leaves of `tree`, with every mapping in sorted key order. `leaf_types` are not flattened.

    This defines the column order of all states and observations. JAX does not sort an `OrderedDict`.
    """
    if isinstance(tree, (np.ndarray, np.generic, float, int, *leaf_types)):
        return [tree]
    if isinstance(tree, Mapping):
        return [leaf for name in sorted(tree) for leaf in get_leaves(tree[name], leaf_types)]
    subtrees = jax.tree.leaves(tree, lambda node: isinstance(node, (Mapping, *leaf_types)))
    return [
        leaf
        for subtree in subtrees
        for leaf in (get_leaves(subtree, leaf_types) if isinstance(subtree, Mapping) else [subtree])
    ]


def as_row(tree: Any) -> Shaped[AnyArray, " d"]:
    """Flatten and concatenate the leaves of `tree`, in the order of `get_leaves`."""
    if isinstance(tree, np.ndarray | np.generic | float | int):
        # The fast path of an untraced simulator, which calls this several times per query.
        return np.array(tree).reshape(-1)
    leaves = get_leaves(tree)
    xp = get_array_namespace(leaves)
    return xp.concatenate([xp.asarray(leaf).reshape(-1) for leaf in leaves])


def convert_lists_to_arrays(state: Any) -> Any:
    """Convert each list of scalars in `state` to an array, so that it is one leaf and not a pytree."""

    def is_scalar_list(node: Any) -> bool:
        return isinstance(node, list) and all(
            np.isscalar(item) or getattr(item, "shape", None) == () for item in node
        )

    return jax.tree.map(
        lambda node: get_array_namespace(node).asarray(node) if is_scalar_list(node) else node,
        state,
        is_leaf=is_scalar_list,
    )


def _as_concrete_leaf(leaf: Any) -> np.ndarray:
    return np.zeros(leaf.shape, leaf.dtype) if is_traced(leaf) else np.asarray(leaf)


class StateCodec:
    """Converts between float64 rows and states with the structure, shapes and dtypes of `example`."""

    def __init__(self, example: Any) -> None:
        self.example = jax.tree.map(_as_concrete_leaf, example)
        self.leaves = get_leaves(self.example)
        if not self.leaves or any(leaf.dtype.kind not in "biuf" for leaf in self.leaves):
            raise TypeError(f"initial(key) must return a state made of numbers; got {example!r}")
        self._leaf_offsets = np.cumsum([leaf.size for leaf in self.leaves])
        self.state_dim = int(self._leaf_offsets[-1])
        self.integer_mask = np.concatenate(
            [np.full(leaf.size, leaf.dtype.kind != "f") for leaf in self.leaves]
        )
        self._structure: Any = jax.tree.structure(self.example)
        indices = jax.tree.unflatten(self._structure, range(len(self.leaves)))
        self._jax_order = np.argsort(get_leaves(indices)).tolist()

    def unflatten(self, leaves: Sequence[Any]) -> Any:
        """Return a state with the structure of `example` from `leaves`, in the order of `get_leaves`."""
        return self._structure.unflatten(leaves[index] for index in self._jax_order)

    def pack_states(self, batch: Any) -> Float[np.ndarray, "n D"]:
        """Convert a state whose leaves have a leading batch axis to rows."""
        return np.hstack([np.asarray(leaf, np.float64).reshape(len(leaf), -1) for leaf in get_leaves(batch)])

    def unpack_states(self, rows: Float[np.ndarray, "n D"]) -> Any:
        """Invert `pack_states`. An integer leaf stays float64 if its columns hold a fractional value."""

        def restore_leaf(columns: np.ndarray, example: np.ndarray) -> np.ndarray:
            is_representable = example.dtype.kind == "f" or not (columns % 1).any()
            dtype = example.dtype if is_representable else np.float64
            return columns.reshape(-1, *example.shape).astype(dtype)

        leaf_columns = np.split(rows, self._leaf_offsets[:-1], axis=1)
        return self.unflatten(list(map(restore_leaf, leaf_columns, self.leaves)))


def as_observation_rows(observations: Any, *, batch: bool = True) -> Shaped[np.ndarray, "n d"]:
    """Return a new array with one row per observation. Mappings and tuples are flattened by `get_leaves`."""
    if not batch and isinstance(observations, np.ndarray | np.generic | int):
        # The fast path of a sequential rollout.
        return np.array(observations).reshape(1, -1)
    leaves = map(np.asarray, get_leaves(observations, (list,)))
    return np.concatenate([leaf.reshape(len(leaf) if batch else 1, -1) for leaf in leaves], axis=1)


def get_mapping_names(value: Any) -> ColumnNames:
    """Return the column names of a mapping from strings to scalars, and None for any other `value`."""
    if isinstance(value, Mapping) and all(isinstance(name, str) for name in value):
        return tuple(sorted(value)) if as_row(value).size == len(value) else None
    return None


def flatten_observation(value: Any, feature_count: int, names: ColumnNames = None) -> Any:
    """Flatten a mapping, or a tuple or matrix of `feature_count` numbers. Other values are unchanged.

    A mapping is one observation, unless its entries share a leading batch axis. If its keys include the
    column `names`, those select the order.
    """
    if isinstance(value, np.ndarray | jax.Array) and value.size == feature_count and value.ndim > 1:
        # A row or a column is a batch.
        value = value.reshape(-1) if 1 < value.shape[-1] < feature_count else value
    if not isinstance(value, Mapping | tuple):
        return align_columns(value, names, "observations") if names else value
    if is_mapping := isinstance(value, Mapping):
        value = encode_mapping(value, names, "observations")
        value = tuple(value[name] for name in names) if names and set(names) <= set(value) else value
    if (row := as_row(value)).size == feature_count:
        return row
    if not is_mapping:
        return value
    lengths = {np.shape(leaf)[:1] for leaf in get_leaves(value, (list,))}
    is_batch = len(lengths) == 1 and () not in lengths and not is_traced(row)
    return as_observation_rows(value) if is_batch else row[None]


def as_observations(
    value: Any, feature_count: int, names: ColumnNames = None
) -> tuple[Float[AnyArray, "n d"], bool]:
    """Convert one observation or a batch to rows, and return whether `value` was a single one."""
    array = as_float_array(flatten_observation(value, feature_count, names), "observations")
    is_single = array.shape in ((), (feature_count,))
    rows = array.reshape(1, -1) if is_single else as_points(array, "observations")
    if rows.shape[1] != feature_count:
        raise ValueError(f"an observation must have {feature_count} feature(s); got {rows.shape[1]}")
    return rows, is_single


def get_step_index(step: Any, horizon: int, *, is_extended: bool = False) -> int | Array:
    """Validate `step` as an index below `horizon`. With `is_extended`, every later step has the index 0."""
    if not is_extended:
        return as_step(step, horizon)
    if is_traced(step):
        return jnp.where(step < horizon, step, 0)
    if np.ndim(step) or np.asarray(step).dtype.kind not in "iuf" or step < 0 or step % 1:
        raise ValueError(f"step must be a non-negative integer; got {step}")
    return int(step) if step < horizon else 0


def validate_policy_step(
    step: int | Array, horizon: int, rows: Float[AnyArray, "n d"], *, is_extended: bool = False
) -> tuple[int | Array, Float[AnyArray, "n d"]]:
    """Return the step's index and `rows`. A traced index out of range makes `rows` NaN, as JAX clamps it."""
    step = get_step_index(step, horizon, is_extended=is_extended)
    return step, rows + jnp.where((step >= 0) & (step < horizon), 0, jnp.nan) if is_traced(step) else rows
