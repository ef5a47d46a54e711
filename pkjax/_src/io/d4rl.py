"""Convert flat arrays in D4RL's layout to `Transitions`."""

import difflib
from collections.abc import Collection, Container, Iterable, Mapping
from typing import Any

import numpy as np

from pkjax._src.core.dataframes import align_columns, encode_categories, get_column_names
from pkjax._src.core.validation import as_float_array, as_points, as_vector
from pkjax._src.logs.episode_boundaries import EpisodeLayout, find_shifted_rows, recover_episodes
from pkjax._src.logs.row_order import RowOrder
from pkjax._src.logs.row_statistics import (
    AMBIGUOUS_LOG_ODDS,
    DECISIVE_LOG_ODDS,
    LogRows,
    as_slice,
    compare_rows,
)
from pkjax._src.logs.transitions import (
    Transitions,
    as_actions,
    as_episodes,
    as_flags,
    as_propensities,
    as_steps,
    as_successors,
    check_column_indexes,
    check_row_count,
    drop_missing_rows,
    resolve_action_space,
)
from pkjax._src.mdp.conversion import ActionSpace, as_observation_rows

_COLUMN_ALIASES = {
    "observations": ("obs",),
    "actions": (),
    "rewards": (),
    "terminals": ("terminated", "terminations", "dones"),
    "timeouts": ("truncated", "truncations"),
    "next_observations": ("next_obs",),
    "steps": (),
    "episodes": (),
    "propensities": (),
}
# With this many changes of observation, a match between all adjacent rows is not a coincidence.
_MIN_CHANGES = 8
_SAMPLE_SIZE = 4096
_REQUIRED_COLUMNS = "observations", "actions", "rewards", "terminals"
COLUMN_BY_ALIAS = {alias: name for name, aliases in _COLUMN_ALIASES.items() for alias in (name, *aliases)}


class MissingSuccessorError(ValueError):
    """The next observation of `row` is missing, though the row does not end its episode."""

    def __init__(self, row: int, subject: str = "next_observations") -> None:
        super().__init__(
            f"{subject} is missing (NaN or masked) at row {row}, which terminals, timeouts, "
            "steps and episodes don't show to be the last of an episode; fill it, or mark it in timeouts"
        )
        self.row = row


def check_required_arrays(
    present: Container[str], required: Iterable[str], names: list[str], source: str, remedy: str = ""
) -> None:
    """Raise if a `required` name is not `present`. `names` are those of all the arrays in `source`."""
    if missing := [name for name in required if name not in present]:
        message = f"{source} has no array named {' or '.join(missing)}, only {names}"
        raise ValueError(f"{message}; {remedy}" if remedy else message)


def check_misspelled_arrays(
    names: Iterable[str], absent: Collection[str], source: str, cutoff: float
) -> None:
    """Raise if one of `names` has a similarity of at least `cutoff` to an `absent` optional name."""
    for name in names:
        if matches := difflib.get_close_matches(name.lower(), absent, cutoff=cutoff):
            raise ValueError(f"{source} has an array named {name!r}; rename it {matches[0]!r}, or remove it")


def _select_columns(arrays: Mapping[str, Any], names: list[str], source: str) -> dict[str, Any]:
    # The first alias that is present takes precedence.
    columns = {name: arrays[alias] for alias, name in reversed(COLUMN_BY_ALIAS.items()) if alias in arrays}
    check_required_arrays(columns, _REQUIRED_COLUMNS, names, source)
    # Ignoring a misspelled `timeouts` would merge episodes.
    ignored = *columns, "steps", "episodes", "propensities"
    absent = [alias for alias, name in COLUMN_BY_ALIAS.items() if name not in ignored]
    unknown_names = [str(name) for name in names if name not in COLUMN_BY_ALIAS]
    check_misspelled_arrays(unknown_names, absent, source, cutoff=0.85)
    return columns


def _flatten_observations(value: Any, name: str, *, allow_missing: bool = False) -> Any:
    """Convert a mapping, or an array of more than two dimensions, to rows. Missing rows become NaN."""

    def convert_part(part: Any, label: str) -> Any:
        if isinstance(part, Mapping):
            return {key: convert_part(child, f"{label}[{key!r}]") for key, child in part.items()}
        if isinstance(part, tuple):
            return tuple(convert_part(child, f"{label}[{index}]") for index, child in enumerate(part))
        if not allow_missing:
            return as_float_array(part, label)
        present_rows, is_missing = drop_missing_rows(part)
        values = as_float_array(present_rows, label)
        filled = np.full((len(is_missing), *values.shape[1:]), np.nan, values.dtype)
        filled[~is_missing] = values
        return filled

    is_nested = isinstance(value, Mapping) or np.ndim(value) > 2
    return as_observation_rows(convert_part(value, name)) if is_nested else value


def _align_successors(successors: Any, observations: Any, name: str) -> Any:
    """Match the keys and column names of `successors` to those of `observations`, at every depth."""
    if isinstance(observations, Mapping) and isinstance(successors, Mapping):
        if set(observations) != set(successors):
            raise ValueError(
                f"{name} has the keys {list(successors)}, but observations has {list(observations)}"
            )
        return {
            key: _align_successors(successors[key], part, f"{name}[{key!r}]")
            for key, part in observations.items()
        }
    return align_columns(successors, get_column_names(observations), name, allow_missing=True)


def _read_successors(columns: dict[str, Any], observations: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    raw_successors = _align_successors(
        columns["next_observations"], columns["observations"], "next_observations"
    )
    return as_successors(
        _flatten_observations(raw_successors, "next_observations", allow_missing=True), observations
    )


def _copy_successors(rows: LogRows, order: RowOrder) -> tuple[np.ndarray, np.ndarray]:
    """Return the observation that follows each row in time, and whether there is none."""
    indices, is_first = order
    successor_indices = np.arange(len(rows.rewards))
    has_successor = ~is_first[1:] & ~rows.is_ended[indices[:-1]]
    successor_indices[indices[:-1][has_successor]] = indices[1:][has_successor]
    return rows.observations[successor_indices], successor_indices == np.arange(len(rows.rewards))


def _is_shifted_in_file_order(rows: LogRows, is_missing: np.ndarray, episodes: np.ndarray | None) -> bool:
    """Return whether next observations copy the following row, as from `shift` or `groupby().shift`."""
    orders: list[slice | np.ndarray] = [np.s_[:_SAMPLE_SIZE]]
    if episodes is not None and (episodes[1:] < episodes[:-1]).any():
        orders.append(np.argsort(episodes, kind="stable")[:_SAMPLE_SIZE])
    for order in orders:
        ordered = rows.select_rows(order)
        is_present = ~is_missing[order][:-1]
        if ordered.find_links()[is_present].all():
            is_change = (ordered.observations[1:] != ordered.observations[:-1]).any(1)
            return int((is_change & is_present).sum()) >= _MIN_CHANGES
    return False


def _is_misaligned(
    logged_rows: LogRows,
    rows: LogRows,
    is_missing: np.ndarray,
    steps: np.ndarray | None,
    episodes: np.ndarray | None,
) -> bool:
    """Return whether the next observations were shifted across rows that are not consecutive in time.

    `logged_rows` has the next observations, and `rows` is the same log without them.
    """
    if (steps is None and episodes is None) or not _is_shifted_in_file_order(
        logged_rows, is_missing, episodes
    ):
        return False
    # Nonzero rewards disable the search for auto-reset rows, which needs the next observations.
    rows = rows._replace(rewards=np.ones_like(rows.rewards))
    if (
        order := recover_episodes(rows, steps, episodes).order
    ) is None or logged_rows.next_observations is None:
        return False
    successors, is_last = _copy_successors(rows, order)
    return not (compare_rows(successors, logged_rows.next_observations) | is_last | is_missing).all()


def _check_missing_rows(
    layout: EpisodeLayout, is_missing: np.ndarray, steps: np.ndarray | None, episodes: np.ndarray | None
) -> None:
    """Raise unless the rows with a missing next observation and no flag are each the last of an episode."""
    is_allowed = layout.is_filler.copy()
    if layout.order is not None:
        indices = layout.order.indices
        is_allowed[indices[-1]] = True
        if episodes is not None:
            is_allowed[indices[:-1]] = episodes[indices[:-1]] != episodes[indices[1:]]
        elif steps is not None:
            is_allowed[indices[:-1]] = steps[indices[:-1]] >= steps[indices[1:]]
    elif episodes is not None and layout.is_start is not None:
        is_allowed |= (np.bincount(episodes, is_missing) == 1)[episodes]
    if len(invalid := np.flatnonzero(is_missing & ~is_allowed)):
        raise MissingSuccessorError(int(invalid[0]))


def read_d4rl_rows(
    arrays: Mapping[str, Any], names: list[str], source: str, action_space: ActionSpace | None
) -> tuple[Transitions, np.ndarray]:
    """Return the log with its censored rows, and each row's index in `arrays`.

    `names` lists every array in `source`, including unread ones.
    """
    columns = _select_columns(arrays, names, source)
    check_column_indexes(**columns)
    columns["observations"] = encode_categories(
        columns["observations"], "observations", columns.get("next_observations")
    )
    observations = as_points(_flatten_observations(columns["observations"], "observations"), "observations")
    row_count = len(observations)
    actions, action_names = as_actions(columns["actions"])
    check_row_count(actions, row_count)
    terminated, truncated = (
        as_flags(columns.get(name, np.zeros(row_count)), name, row_count)
        for name in ("terminals", "timeouts")
    )
    if not any(alias in arrays for alias in ("terminals", "terminated", "terminations")):
        # `dones` covers time limits too.
        terminated = terminated & ~truncated
    rewards = as_vector(columns["rewards"], "rewards", row_count, "transition")
    steps = as_steps(columns.get("steps"), row_count)
    episodes = as_episodes(columns.get("episodes"), row_count)

    rows = LogRows(
        observations=observations,
        actions=actions,
        rewards=rewards,
        next_observations=None,
        terminated=terminated,
        truncated=truncated,
    )
    if "next_observations" in columns:
        successors, is_unknown = _read_successors(columns, observations)
        logged_rows = rows._replace(
            next_observations=successors, truncated=truncated | is_unknown & ~terminated
        )
        rows = rows if _is_misaligned(logged_rows, rows, is_unknown, steps, episodes) else logged_rows
    layout = recover_episodes(rows, steps, episodes)
    if rows.next_observations is None:
        if layout.order is None:
            raise ValueError(
                f"{source} has rows out of order (newest first, shuffled or after their episode's end), as "
                "terminals, timeouts, steps or episodes shows; sort them by episode and time, or give both "
                "steps and episodes, or next_observations"
            )
        successors, is_unknown = _copy_successors(rows, layout.order)
        indices = layout.order.indices
    else:
        _check_missing_rows(layout, is_unknown & ~terminated & ~truncated, steps, episodes)
        is_shifted, log_odds = find_shifted_rows(rows, layout, is_unknown)
        if log_odds >= DECISIVE_LOG_ODDS:
            is_unknown = is_unknown | is_shifted
        elif log_odds >= AMBIGUOUS_LOG_ODDS:
            raise ValueError(
                "next_observations is a start state after every timeout, and the other rows don't show "
                "whether that is a real transition or a shifted copy of observations; remove "
                "next_observations if it is a copy, and otherwise pass the columns to pk.Transitions"
            )
        indices = np.flatnonzero(~layout.is_filler)
    selection = as_slice(indices, row_count)
    log = Transitions(
        *(column[selection] for column in (observations, actions, rewards, successors, terminated)),
        action_space=resolve_action_space(action_space, actions[selection], action_names),
    )
    if (propensities := columns.get("propensities")) is not None:
        # Padding and auto-reset rows may hold any number.
        propensities = as_vector(propensities, "propensities", row_count, "transition")
        propensities = as_propensities(
            np.where(layout.is_filler, 1, propensities), log.action_space, row_count
        )
    steps, episodes, is_start, propensities = (
        None if column is None else column[selection] for column in (*layout[:3], propensities)
    )
    if (censored := (is_unknown & ~terminated)[selection]).any():
        successors = np.where(censored[:, None], log.observations, log.next_observations)
        log = log._replace(
            censored=censored, next_observations=successors.astype(log.next_observations.dtype)
        )
    log = log._replace(
        steps=steps,
        episodes=episodes,
        propensities=propensities,
        start_mask=is_start if steps is None else None,
        column_names=get_column_names(columns["observations"]),
        action_names=action_names,
    )
    return log, indices


def convert_d4rl_arrays(
    arrays: Mapping[str, Any], names: list[str], source: str, action_space: ActionSpace | None
) -> Transitions:
    """Return the log of `read_d4rl_rows` without its censored rows."""
    if not len(log := read_d4rl_rows(arrays, names, source, action_space)[0].drop_censored()):
        raise ValueError(f"{source} has no row whose next observation is known; add next_observations")
    return log
