"""`Transitions`, and the validation of its columns."""

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, Shaped
from numpy.typing import ArrayLike

from pkjax._src.core.dataframes import (
    ColumnNames,
    align_columns,
    check_same_index,
    encode_categories,
    find_label_indices,
    get_categories,
    get_column_names,
    get_columns,
    get_labels,
    is_categorical_column,
    is_null,
)
from pkjax._src.core.devices import replicate_array, replicate_like
from pkjax._src.core.pytree import Pytree, static, take_rows
from pkjax._src.core.rows import find_unique_rows
from pkjax._src.core.validation import (
    AnyArray,
    as_points,
    as_positive_int,
    as_vector,
    check_concrete,
    get_array_namespace,
    is_traced,
)
from pkjax._src.domains import Box
from pkjax._src.logs.episode_boundaries import EpisodeLayout, find_shifted_rows, recover_episodes
from pkjax._src.logs.row_order import find_followers
from pkjax._src.logs.row_statistics import DECISIVE_LOG_ODDS, LogRows, is_continuous
from pkjax._src.mdp.conversion import ActionNames, ActionSpace, as_action_space, validate_actions

_DROP_REMEDY = "drop such rows, or pass a dict of the columns to pk.data.transitions, which does"
# Admits a probability that float32 rounded to above 1.
_PROBABILITY_TOLERANCE = 1e-6

_Observations = Float[AnyArray, "n d"]
_Flags = Bool[AnyArray, " n"]
_Labels = Int[AnyArray, " n"]


def check_row_count(actions: Shaped[AnyArray, "n *k"], row_count: int) -> None:
    if len(actions) != row_count:
        raise ValueError(
            f"actions must have a row for each of the {row_count} observations; got {len(actions)}"
        )


def check_column_indexes(**columns: Any) -> None:
    """Raise if pandas indexes pair the rows differently from their positions.

    The labels of `next_observations` may be offset, as in `states[:-1]` and `states[1:]`, but not permuted.
    """
    indexed_columns = {}
    for name, column in columns.items():
        if type(column) is not np.ndarray:
            for key, child in column.items() if isinstance(column, Mapping) else [(None, column)]:
                if hasattr(child, "iloc"):
                    indexed_columns[name if key is None else f"{name}[{key!r}]"] = child
    indexes = [
        column.index for name, column in indexed_columns.items() if not name.startswith("next_observations")
    ]
    check_same_index(
        **{
            name: column
            for name, column in indexed_columns.items()
            if not name.startswith("next_observations")
            or any(column.index.isin(index).all() for index in indexes)
        }
    )


def as_actions(value: Any) -> tuple[Float[Any, "n k"], ActionNames]:
    """Convert actions to rows, and return their names if they are text. Numeric categories are actions."""
    if len(columns := get_columns(value)) == 1 and is_categorical_column(columns[0][1]):
        value = columns[0][1]
    elif isinstance(value, list | tuple) and value and isinstance(value[0], str):
        value = np.array(value, object)
    if is_categorical_column(value):
        names = tuple(get_categories([value], "actions"))
        if any(isinstance(name, str) for name in names):
            indices = find_label_indices(get_labels(value), {name: i for i, name in enumerate(names)})
            if (indices < 0).any():
                raise ValueError(f"actions is missing a value in row {indices.argmin()}; drop or fill it")
            return as_points(indices, "actions"), tuple(map(str, names))
    return as_points(np.asarray(value) if hasattr(value, "cat") else value, "actions"), None


def resolve_action_space(
    action_space: ActionSpace | None, actions: Float[AnyArray, "n k"], action_names: ActionNames
) -> ActionSpace:
    """Return the argument `action_space`, or else the space that the actions imply."""
    if action_space is None:
        return _infer_action_space(actions) if action_names is None else len(action_names)
    space = as_action_space(action_space, "action_space")
    if action_names is not None and space != len(action_names):
        raise ValueError(
            f"action_space is {space}, but actions has the {len(action_names)} names {list(action_names)}; "
            "omit action_space, and declare any unlogged action as a category of the column's dtype"
        )
    return space


def as_flags(value: ArrayLike, name: str, length: int) -> Bool[Any, " n"]:
    if type(value) is np.ndarray and value.dtype == bool and value.shape == (length,):
        return value.copy()
    flags = as_vector(value, name, length, "transition")
    if not is_traced(flags) and ((flags != 0) & (flags != 1)).any():
        raise ValueError(f"{name} must be True or False, or 0 or 1; got {np.setdiff1d(flags, (0, 1))[0]:g}")
    return flags != 0


def as_steps(value: ArrayLike | None, length: int) -> Int[Any, " n"] | None:
    if value is None:
        return None
    steps = as_vector(value, "steps", length, "transition")
    if not is_traced(steps) and (steps.min() < 0 or steps.max() >= 2**31 or (steps != steps.round()).any()):
        raise ValueError(
            "steps must be integers that count from 0 or from 1 in each episode; "
            f"got values from {steps.min():g} to {steps.max():g}"
        )
    return steps.astype(np.int32)


def as_propensities(value: ArrayLike | None, space: ActionSpace, length: int) -> Float[Any, " n"] | None:
    """Validate probabilities of discrete actions, or densities on a `Box`. Invalid traced ones become NaN."""
    if value is None:
        return None
    propensities = as_vector(value, "propensities", length, "transition")
    maximum = np.inf if isinstance(space, Box) else 1
    is_valid = (propensities > 0) & (propensities <= maximum * (1 + _PROBABILITY_TOLERANCE))
    if is_traced(propensities):
        return jnp.where(is_valid, jnp.minimum(propensities, maximum), np.nan)
    if not is_valid.all():
        expected = "positive densities" if isinstance(space, Box) else "probabilities in (0, 1]"
        row = is_valid.argmin()
        raise ValueError(
            f"propensities must be {expected} of the logged actions, but row {row} has {propensities[row]:g}"
        )
    return np.minimum(propensities, maximum)


def _find_missing_rows(value: Any) -> Bool[np.ndarray, " n"]:
    """Return the rows that hold NaN, None, a masked entry or one of pandas' missing values."""
    if hasattr(value, "isna"):
        is_missing = np.atleast_1d(value.isna())
    elif type(value) is np.ndarray and value.ndim and value.dtype != object:
        is_missing = value != value
    else:
        try:
            array = np.ma.atleast_1d(np.ma.asarray(value))
        except ValueError:
            # `as_float_array` reports the ragged input by name.
            return np.zeros(len(value), bool)
        data = array.data
        is_missing = np.vectorize(is_null, otypes=[bool])(data) if array.dtype == object else data != data
        is_missing = is_missing | np.ma.getmaskarray(array)
    if not is_missing.any():
        return np.zeros(len(is_missing), bool)
    return np.asarray(is_missing.any(tuple(range(1, is_missing.ndim))))


def drop_missing_rows(value: Any) -> tuple[Any, Bool[np.ndarray, " n"]]:
    """Return the complete rows, in a container that `as_float_array` checks, and the mask of the others."""
    is_missing = _find_missing_rows(value)
    if not is_missing.any():
        return value, is_missing
    rows = value if hasattr(value, "isna") else np.ma.atleast_1d(np.ma.asarray(value))
    return rows[~is_missing], is_missing


def as_episodes(value: ArrayLike | None, length: int) -> Int[Any, " n"] | None:
    """Return the labels 0 to k. Strings, categories and 64-bit ids are compared without conversion."""
    if value is None:
        return None
    if not is_traced(value):
        value = replicate_array(value)
        if (is_missing := _find_missing_rows(value)).any():
            raise ValueError(f"episodes is missing (NaN or masked) at row {is_missing.argmax()}")
        labels = np.asarray(value)
        if labels.shape == (length,) and (labels[1:] >= labels[:-1]).all():
            return np.append(False, labels[1:] != labels[:-1]).cumsum(dtype=np.int32)
        value = np.unique(labels, return_inverse=True)[1]
    return as_vector(value, "episodes", length, "transition").astype(np.int32)


def as_successors(value: ArrayLike, observations: _Observations) -> tuple[Float[Any, "n d"], Bool[Any, " n"]]:
    """Return the next observations and the mask of missing ones, which copy `observations` if concrete."""
    is_missing: _Flags
    if is_traced(value):
        successors = as_points(value, "next_observations")
        is_missing = jnp.isnan(successors).any(1)
    else:
        complete_rows, is_missing = drop_missing_rows(replicate_array(value))
        if not is_missing.any():
            successors = as_points(complete_rows, "next_observations")
        else:
            no_rows = np.zeros((0, observations.shape[1]), observations.dtype)
            complete_rows = no_rows if is_missing.all() else as_points(complete_rows, "next_observations")
            successors = np.zeros((len(is_missing), complete_rows.shape[1]), complete_rows.dtype)
            successors[~is_missing] = complete_rows
    if successors.shape != observations.shape:
        raise ValueError(
            f"next_observations must have the same shape as observations, {observations.shape}; "
            f"got {successors.shape}"
        )
    if not is_traced(is_missing, observations) and is_missing.any():
        successors[is_missing] = observations[is_missing]
    return successors, is_missing


def _infer_action_space(actions: Float[AnyArray, "n k"]) -> ActionSpace:
    if is_traced(actions):
        raise TypeError("action_space is required when actions are traced: give a count or a pk.Box")
    if actions.shape[1] == 1 and (actions == actions.round()).all():
        if actions.min() < 0:
            raise ValueError(
                "actions are integers, some negative: number the discrete actions from 0, "
                "or pass action_space=pk.Box(low, high) if they are continuous"
            )
        return int(actions.max()) + 1
    return Box(actions.min(0), actions.max(0))


def _count_traced_steps(
    episodes: _Labels, observations: _Observations, successors: _Observations
) -> Int[Array, " n"]:
    """Return each row's index in its episode, or -1 throughout if the rows are not in time order."""
    order = jnp.argsort(episodes, stable=True)
    episodes, observations, successors = (
        jnp.asarray(column)[order] for column in (episodes, observations, successors)
    )
    steps = jnp.arange(len(order)) - jnp.searchsorted(episodes, episodes)
    forward_links, backward_links = (
        jnp.isclose(left, right).all(1) & (steps[1:] > 0)
        for left, right in ((successors[:-1], observations[1:]), (successors[1:], observations[:-1]))
    )
    is_ordered = (forward_links == (steps[1:] > 0)).all() | ~(forward_links | backward_links).any()
    return jnp.where(is_ordered, steps, -1)[jnp.argsort(order)].astype(np.int32)


def has_tabular_observations(raw_observations: ArrayLike, observations: _Observations) -> bool:
    if is_traced(observations):
        return np.dtype(getattr(raw_observations, "dtype", float)).kind in "biu"
    is_integral = (observations == observations.round()).all()
    return bool(is_integral) and 2 * len(find_unique_rows(np.asarray(observations))[0]) <= len(observations)


def _check_states(observations: _Observations, state_count: int) -> None:
    if is_traced(observations):
        return
    if observations.shape[1] > 1 or (observations % 1).any() or np.ptp(observations) >= state_count:
        raise ValueError(
            f"states={state_count} requires observations to be one column of indices of {state_count} "
            f"states; got {observations.shape[1]} column(s), from {observations.min():g} to "
            f"{observations.max():g}"
        )


def _read_successors(value: ArrayLike, observations: _Observations, terminated: _Flags) -> _Observations:
    successors, is_missing = as_successors(value, observations)
    if is_traced(is_missing) or (is_missing.any() and is_traced(observations, terminated)):
        fill_values = jnp.where(terminated[:, None], observations, np.nan)
        return jnp.where(is_missing[:, None], fill_values, successors)
    if is_missing.any() and len(invalid_rows := np.flatnonzero(is_missing & ~terminated)):
        raise ValueError(
            f"next_observations is missing (NaN or masked) at row {invalid_rows[0]}, which is not terminal; "
            f"if its episode was truncated there, {_DROP_REMEDY}"
        )
    return successors


def _check_transitions(rows: LogRows, layout: EpisodeLayout) -> None:
    """Raise if rows must be dropped. The constructor keeps every row, so results align with its input."""
    if layout.is_filler.any():
        raise ValueError(
            f"{layout.is_filler.sum()} rows, first row {layout.is_filler.argmax()}, follow the end of an "
            f"episode and are padding or auto-reset rows, not transitions; {_DROP_REMEDY}"
        )
    is_shifted, log_odds = find_shifted_rows(rows, layout, np.zeros_like(rows.terminated))
    if log_odds < DECISIVE_LOG_ODDS:
        return
    # Where observations recur, a worker's last row may be valid though it leads to a start state.
    is_last = False if layout.order is None else find_followers(layout.order, len(is_shifted)) < 0
    if is_continuous(rows.observations) or (is_shifted > is_last).any():
        raise ValueError(
            "next_observations is a shifted copy of observations, and holds the next episode's start after "
            f"each timeout, first at row {is_shifted.argmax()}; {_DROP_REMEDY}"
        )


def _read_episodes(
    columns: dict[str, Any], steps: _Labels | None, episodes: _Labels | None
) -> tuple[_Labels | None, _Labels | None, _Flags | None]:
    """Return the fields `steps`, `episodes` and `start_mask`. Without labels, no row order is assumed."""
    if steps is None and episodes is None:
        return None, None, None
    # Rewards only identify filler rows, which have reward 0, and actions only add evidence.
    ones = np.ones(len(columns["rewards"]))
    placeholders = {name: ones for name in ("rewards", "actions") if is_traced(columns[name])}
    rows = LogRows(**columns | placeholders, truncated=np.zeros(len(ones), bool))
    if not is_traced(rows, steps, episodes):
        labels = (None if column is None else np.asarray(column) for column in (steps, episodes))
        _check_transitions(rows, layout := recover_episodes(rows, *labels))
        start_mask = layout.is_start if layout.steps is None else None
        return layout.steps, None if episodes is None else layout.episodes, start_mask
    if steps is not None:
        return steps - (steps.min() == 1), episodes, None
    assert episodes is not None
    return _count_traced_steps(episodes, rows.observations, columns["next_observations"]), episodes, None


class Transitions(Pytree):
    """A log of `n` transitions, one per row.

    Each argument is also an attribute. Indexing with a slice, a mask or row indices gives a smaller log.

    Args:
        observations: The observations `[n, d]`, or `[n]` if `d` is 1. A DataFrame's text or categorical
            column becomes one indicator column per category.
        actions: Discrete actions `[n]`, as indices or names, or continuous ones `[n]` or `[n, k]`.
        rewards: The rewards `[n]`.
        next_observations: The next observations `[n, d]`. That of a terminal row may be missing.
        terminated: Whether each row is terminal, `[n]`. A row truncated by a time limit is not, and still
            bootstraps.
        action_space: The number of discrete actions, or a `Box`. By default, nonnegative integer actions are
            discrete, and non-integer ones get their bounding box.
        steps: Each row's step in its episode, `[n]`, from 0 or from 1. It identifies the start states.
        episodes: Each row's episode label, `[n]`. It also identifies the start states, in any row order.
        states: The number of states, if the observations are state indices.
        propensities: The logging policy's probability of each logged action, `[n]`, in (0, 1]. For a `Box`
            it is a positive density.

    Attributes:
        is_tabular: Whether the observations are integers that recur, so that each has its action counts.
        column_names: The column names of `observations` if it was a DataFrame, and otherwise None.
        action_names: The name of each discrete action if `actions` held strings, and otherwise None.
        censored: The rows `[n]` that are not terminal and whose next observation is unknown, or None. Their
            rewards are valid, and their `next_observations` repeat `observations`. Only a table has any.
        start_mask: The start rows `[n]`, if the log determines them but not `steps`, as for shuffled episodes
            that revisit a state. Otherwise None.

    Raises:
        ValueError: If the columns' shapes or pandas indexes differ, an action is outside `action_space`, or
            `steps` or `episodes` reveals padding, auto-reset rows or shifted next observations.
        TypeError: If `actions` is traced and `action_space` is None.

    Example:
        >>> Transitions([0.0, 1.0], [0, 2], [1.0, 0.0], [1.0, 2.0], [False, True])
        Transitions(rows=2, features=1, action_space=3)
    """

    observations: _Observations
    actions: Shaped[AnyArray, "n *k"]
    rewards: Float[AnyArray, " n"]
    next_observations: _Observations
    terminated: _Flags
    action_space: ActionSpace = static()
    steps: _Labels | None
    episodes: _Labels | None
    states: int | None = static()
    is_tabular: bool = static()
    column_names: ColumnNames = static(default=None)
    start_mask: _Flags | None = None
    propensities: Float[AnyArray, " n"] | None = None
    action_names: ActionNames = static(default=None)
    censored: _Flags | None = None

    def __init__(
        self,
        observations: ArrayLike,
        actions: ArrayLike,
        rewards: ArrayLike,
        next_observations: ArrayLike,
        terminated: ArrayLike,
        *,
        action_space: ActionSpace | None = None,
        steps: ArrayLike | None = None,
        episodes: ArrayLike | None = None,
        states: int | None = None,
        propensities: ArrayLike | None = None,
    ) -> None:
        check_column_indexes(
            next_observations=next_observations,
            observations=observations,
            actions=actions,
            rewards=rewards,
            terminated=terminated,
            steps=steps,
            episodes=episodes,
            propensities=propensities,
        )
        raw_observations = encode_categories(observations, "observations", next_observations)
        observations = as_points(raw_observations, "observations")
        actions, action_names = as_actions(actions)
        row_count = len(observations)
        terminated = as_flags(terminated, "terminated", row_count)
        check_row_count(actions, row_count)
        space = resolve_action_space(action_space, actions, action_names)
        actions = validate_actions(actions, space, "actions")
        if not isinstance(space, Box):
            # -1 replaces the NaN that marks an invalid traced action.
            actions = get_array_namespace(actions).nan_to_num(actions[:, 0], nan=-1).astype(np.int32)
        rewards = as_vector(rewards, "rewards", row_count, "transition")
        column_names = get_column_names(raw_observations)
        next_observations = align_columns(
            next_observations, column_names, "next_observations", allow_missing=True
        )
        successors = _read_successors(next_observations, observations, terminated)
        if states is not None:
            _check_states(observations, states := as_positive_int(states, "states"))
        columns = {
            "observations": observations,
            "actions": actions,
            "rewards": rewards,
            "next_observations": successors,
            "terminated": terminated,
        }
        steps, episodes, start_mask = _read_episodes(
            columns, as_steps(steps, row_count), as_episodes(episodes, row_count)
        )
        self._set_fields(
            **columns | {"observations": replicate_like(raw_observations, observations)},
            action_space=space,
            steps=steps,
            episodes=episodes,
            states=states,
            column_names=column_names,
            is_tabular=has_tabular_observations(raw_observations, observations),
            start_mask=start_mask,
            propensities=as_propensities(propensities, space, row_count),
            action_names=action_names,
            censored=None,
        )

    def __len__(self) -> int:
        return len(self.rewards)

    def __getitem__(self, rows: slice | ArrayLike) -> "Transitions":
        """Return the log of the `rows` that a slice, a mask or indices select."""
        if not isinstance(rows, slice) and np.ndim(rows) != 1:
            raise TypeError(f"a log is indexed by a slice, a mask or a list of rows; got {rows!r}")
        return take_rows(self, rows)

    def drop_censored(self) -> "Transitions":
        """Return the log of the rows that are terminal or have a known next observation."""
        return self if self.censored is None else self._replace(censored=None)[~self.censored]

    def replace_rewards(self, rewards: ArrayLike) -> "Transitions":
        """Return the same transitions with other rewards `[n]`, such as those of a new task.

        Example:
            >>> log = Transitions([0, 1], [0, 0], [0.0, 0.0], [1, 2], [False, True])
            >>> log.replace_rewards(log.next_observations[:, 0] == 2).rewards.tolist()
            [0.0, 1.0]
        """
        return self._replace(rewards=as_vector(rewards, "rewards", len(self), "transition"))

    @property
    def points(self) -> Float[AnyArray, "n d+k"]:
        """Each observation followed by its action, `[n, d + k]`."""
        actions = validate_actions(self.actions.reshape(len(self), -1), self.action_space, "actions")
        actions = actions if isinstance(self.action_space, Box) else actions.astype(self.observations.dtype)
        return get_array_namespace(self.observations, actions).hstack([self.observations, actions])

    @property
    def starts(self) -> _Flags | None:
        """Whether each row begins an episode, `[n]`, or None if the log does not determine it."""
        return self.start_mask if self.steps is None else self.steps == 0

    @property
    def max_episode_length(self) -> int | None:
        """The number of steps in the longest episode of a concrete log, if the log determines it."""
        if self.steps is not None:
            return int(self.steps.max()) + 1
        return None if self.start_mask is None else int(np.bincount(np.asarray(self.episodes)).max())

    def explain_missing_starts(self) -> str:
        """Return the cause and the remedy, for an error about a log without start rows."""
        if self.steps is not None:
            return f"no row has steps == 0, and the smallest is {self.steps.min()}; include the first rows"
        if self.episodes is not None:
            return (
                "the rows of each of the episodes don't form one path from observations to next_observations "
                "with a unique start; add steps"
            )
        return "give Transitions steps= or episodes=, which a data set needs if rows are shuffled or missing"

    def __repr__(self) -> str:
        row_count, feature_count = self.observations.shape[-2:]
        return f"Transitions(rows={row_count}, features={feature_count}, action_space={self.action_space})"


def validate_log(transitions: object) -> Transitions:
    if not isinstance(transitions, Transitions):
        raise TypeError(
            "transitions must be a pk.Transitions, as from pk.data.transitions(source); "
            f"got {type(transitions).__name__}"
        )
    check_concrete("transitions", transitions)
    return transitions
