"""Convert a long table, with one row per step, to `Transitions`."""

import difflib
import re
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from jaxtyping import Bool

from pkjax._src.core.dataframes import get_columns, is_categorical_column
from pkjax._src.core.rows import find_unique_rows
from pkjax._src.io.d4rl import COLUMN_BY_ALIAS, MissingSuccessorError, read_d4rl_rows
from pkjax._src.io.table_columns import Column, read_observations
from pkjax._src.logs.row_order import count_from_first, find_changes
from pkjax._src.logs.row_statistics import Labels, compare_rows
from pkjax._src.logs.transitions import Transitions
from pkjax._src.mdp.conversion import ActionSpace

_MULTI_COLUMN_ROLES = "observations", "next_observations", "actions", "episodes"
# Integers count steps if this fraction of the episodes start at 0 or 1, and of the increments are 1.
_MIN_REGULAR_FRACTION = 0.9

# The columns of each role, which is the name of one of the reader's arrays.
_Roles = dict[str, list[Column]]


def is_table_source(source: Any) -> bool:
    """Return whether `source` is a pandas DataFrame, a polars DataFrame or LazyFrame, or a pyarrow Table."""
    return hasattr(type(source), "columns")


def suggest_name(name: str, candidates: Iterable[str]) -> str:
    matches = difflib.get_close_matches(name, candidates := list(candidates), 1)
    return f"did you mean {matches[0]!r}?" if matches else f"choose from {candidates}"


def resolve_column_labels(columns: Mapping[str, Any], available: list[str]) -> dict[str, list[str]]:
    """Return the column labels for each key of `columns`, and for the standard names that it leaves out."""
    if not isinstance(columns, Mapping):
        raise TypeError(
            f'columns must be a dict such as {{"rewards": "profit"}}; got {type(columns).__name__}'
        )
    labels: dict[str, list[str]] = {}
    for key, value in columns.items():
        if key not in COLUMN_BY_ALIAS:
            suggestion = suggest_name(str(key), dict.fromkeys(COLUMN_BY_ALIAS.values()))
            raise ValueError(f"columns has the unknown key {key!r}; {suggestion}")
        if COLUMN_BY_ALIAS[key] in map(COLUMN_BY_ALIAS.get, labels):
            raise ValueError(f"columns has two keys for {COLUMN_BY_ALIAS[key]}; remove {key!r}")
        is_list = isinstance(value, Iterable) and not isinstance(value, str)
        labels[key] = [] if value is None else list(map(str, value if is_list else [value]))
    unused = set(available).difference(*labels.values())
    for alias, role in COLUMN_BY_ALIAS.items():
        if alias in unused and role not in map(COLUMN_BY_ALIAS.get, labels):
            labels[alias] = [alias]
    if not columns:
        # Ignoring a column such as `done` or `episode_id` would change the episodes.
        present = set(map(COLUMN_BY_ALIAS.get, labels))
        absent = [alias for alias, role in COLUMN_BY_ALIAS.items() if role not in present]
        for label in available:
            if label not in COLUMN_BY_ALIAS and (
                matches := difflib.get_close_matches(label.lower(), absent, cutoff=0.75)
            ):
                raise ValueError(
                    f"source has the column {label!r} and none named {matches[0]!r}; pass columns=, such as "
                    f"columns={{{matches[0]!r}: {label!r}}}"
                )
    return {key: value for key, value in labels.items() if value}


def _select_columns(table: Any, columns: Mapping[str, Any]) -> tuple[_Roles, dict[str, str]]:
    """Return each role's columns, and the alias by which `columns` or the table names that role."""
    is_lazy = hasattr(type(table), "collect")
    if hasattr(table, "iloc"):
        levels = [name for name in table.index.names if name is not None and name not in table.columns]
        table = table.reset_index(levels) if levels else table
    available = table.collect_schema().names() if is_lazy else [str(label) for label, _ in get_columns(table)]
    labels_by_alias = resolve_column_labels(columns, available)
    for alias, labels in labels_by_alias.items():
        if len(labels) > 1 and COLUMN_BY_ALIAS[alias] not in _MULTI_COLUMN_ROLES:
            raise ValueError(f"columns[{alias!r}] must be one column; got {labels}")
        for label in labels:
            if label not in available:
                suggestion = suggest_name(label, available)
                raise ValueError(f"columns[{alias!r}] names {label!r}, which source lacks; {suggestion}")
            if available.count(label) > 1 or labels.count(label) > 1:
                raise ValueError(f"source or columns[{alias!r}] has the column {label!r} more than once")
    aliases = {COLUMN_BY_ALIAS[alias]: alias for alias in labels_by_alias}
    if missing := [role for role in ("observations", "actions", "rewards") if role not in aliases]:
        raise ValueError(f"columns must name the {' and '.join(missing)}, among the columns {available}")
    if "terminals" not in aliases and "episodes" not in aliases:
        raise ValueError(f"columns must name the episodes or the terminals, among the columns {available}")
    if is_lazy:
        table = table.select(sorted(set().union(*labels_by_alias.values()))).collect()
    if not len(table):
        raise ValueError("source has no rows")
    values = {str(label): column for label, column in get_columns(table)}
    roles = {
        role: [Column(label, values[label]) for label in labels_by_alias[alias]]
        for role, alias in aliases.items()
    }
    return roles, aliases


def _check_successor_labels(observations: list[Column], successors: list[Column]) -> None:
    """Raise unless the columns pair by position, as far as names such as `age` and `next_age` show."""
    labels, next_labels = ([column.label for column in columns] for columns in (observations, successors))
    words, next_words = (
        [set(re.split(r"[\W_]+", label)) for label in group] for group in (labels, next_labels)
    )
    if len(labels) != len(next_labels) or any(
        not own <= actual and any(other <= actual for other in words)
        for own, actual in zip(words, next_words, strict=True)
    ):
        raise ValueError(
            f"columns['next_observations'] must have a column for each of {labels}, in that order; "
            f"got {next_labels}"
        )


def _read_steps(column: Column, roles: _Roles, arrays: Mapping[str, Any]) -> Labels:
    """Return the column if it counts steps, so that a gap shows missing rows, and else each row's rank."""
    times = column.read_times()
    is_integer = times.dtype.kind in "iuf" and times.min() in (0, 1) and not (times % 1).any()
    if is_integer and "episodes" not in arrays and len(np.unique(times)) < len(times):
        return times
    episodes = arrays.get("episodes", np.zeros(len(times), int))
    ranks = np.unique(times, return_inverse=True)[1]
    order = np.lexsort((ranks, episodes))
    is_first = find_changes(episodes[order])
    if len(repeats := np.flatnonzero(~is_first & ~find_changes(ranks[order]))):
        labels = [key.label for key in (*roles.get("episodes", ()), column)]
        raise ValueError(
            f"rows {order[repeats[0] - 1]} and {order[repeats[0]]} have the same values in the columns "
            f"{labels}; drop duplicate rows, or name episodes and steps that identify each row"
        )
    if is_integer and "episodes" in arrays:
        is_later = ~is_first[1:]
        conditions = [times[order][is_first] == times.min(), np.diff(times[order])[is_later] == 1]
        if all(flags.sum() >= _MIN_REGULAR_FRACTION * len(flags) for flags in conditions):
            return times
        if "next_observations" in arrays:
            # In a subset of a log's rows, a next observation is often not that of the following row.
            is_linked = compare_rows(
                arrays["next_observations"][order[:-1]], arrays["observations"][order[1:]]
            )[is_later]
            if is_linked.sum() < _MIN_REGULAR_FRACTION * len(is_linked):
                return times
    return count_from_first(is_first)[np.argsort(order)]


def _read_arrays(roles: _Roles) -> tuple[dict[str, Any], tuple[str, ...]]:
    """Return the reader's arrays by role, and the names of the encoded observation columns."""
    for role, columns in roles.items():
        for column in columns if role != "next_observations" else ():
            column.check_complete()
    observation_roles = [role for role in ("observations", "next_observations") if role in roles]
    if "next_observations" in roles:
        _check_successor_labels(roles["observations"], roles["next_observations"])
    column_names, observations = read_observations(*(roles[role] for role in observation_roles))
    arrays: dict[str, Any] = dict(zip(observation_roles, observations, strict=True))
    for role, columns in roles.items():
        if role in ("terminals", "timeouts"):
            arrays[role] = columns[0].read_flags()
        elif role == "episodes":
            arrays[role] = find_unique_rows(np.column_stack([key.read_identifiers() for key in columns]))[1]
        elif role == "actions" and len(columns) == 1 and is_categorical_column(columns[0].values):
            arrays[role] = columns[0].values
        elif role in ("actions", "rewards", "propensities"):
            arrays[role] = np.hstack([column.read_numbers() for column in columns])
    if "steps" in roles:
        arrays["steps"] = _read_steps(roles["steps"][0], roles, arrays)
    return arrays, column_names


def _find_last_rows(steps: Any, episodes: Any) -> Bool[np.ndarray, " n"]:
    last_steps = np.zeros(episodes.max() + 1, steps.dtype)
    np.maximum.at(last_steps, episodes, steps)
    return steps == last_steps[episodes]


def _terminate_episodes(log: Transitions, is_timeout: Bool[np.ndarray, " n"]) -> Transitions:
    """Make each episode's last row terminal, unless it is a timeout."""
    if log.steps is None or log.episodes is None:
        raise ValueError(
            "the order of each episode's rows is unknown; name the steps or terminals in columns"
        )
    terminated = _find_last_rows(log.steps, log.episodes) & ~is_timeout
    censored = None if log.censored is None else log.censored & ~terminated
    return log._replace(terminated=terminated, censored=censored if np.any(censored) else None)


def convert_table(table: Any, columns: Mapping[str, Any], action_space: ActionSpace | None) -> Transitions:
    """Build a log that is sorted by episode and step, and keeps the rows without a next observation."""
    roles, aliases = _select_columns(table, columns)
    arrays, column_names = _read_arrays(roles)
    no_rows = np.zeros(len(arrays["rewards"]), bool)
    is_timeout = arrays.get("timeouts", no_rows)
    if "terminals" not in roles:
        # Without steps, the reader must order the rows before the last ones are known.
        is_last = _find_last_rows(arrays["steps"], arrays["episodes"]) if "steps" in roles else no_rows
        arrays["terminals"] = is_last & ~is_timeout
    named_arrays = {aliases.get(role, role): array for role, array in arrays.items()}
    try:
        log, rows = read_d4rl_rows(named_arrays, list(named_arrays), "source", action_space)
    except MissingSuccessorError as error:
        row, successors = error.row, roles["next_observations"]
        subjects = [column.subject for column in successors if column.find_missing_rows()[row]]
        raise MissingSuccessorError(row, subjects[0]) from None
    is_lost = arrays["rewards"].any(1)
    is_lost[rows] = False
    if is_lost.any():
        raise ValueError(
            f"row {is_lost.argmax()} has a reward, but follows the end of its episode; set terminals and "
            "timeouts only in an episode's last row, or drop the rows after it"
        )
    log = log._replace(column_names=column_names)
    if "terminals" not in roles and "steps" not in roles:
        log = _terminate_episodes(log, is_timeout[rows])
    return log if log.steps is None or log.episodes is None else log[np.lexsort((log.steps, log.episodes))]
