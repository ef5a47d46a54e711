"""Concatenate logs whose columns, categories and actions may differ."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from pkjax._src.core.dataframes import (
    ColumnNames,
    group_columns,
    merge_categories,
    parse_category,
)
from pkjax._src.core.validation import as_nonempty_list, check_concrete
from pkjax._src.domains import Box
from pkjax._src.logs.transitions import Transitions, has_tabular_observations
from pkjax._src.mdp.conversion import ActionSpace

# The attributes that all logs or none must have, and the argument that provides each.
_OPTIONAL_FIELDS = {
    "column_names": "observations with named columns",
    "action_names": "named actions",
    "propensities": "propensities",
    "steps": "steps",
    "episodes": "episodes",
    "start_mask": "steps",
    "states": "states",
}


def _check_equal(values: list[Any], subject: str, remedy: str) -> None:
    for index, value in enumerate(values):
        if value != values[0]:
            raise ValueError(
                f"logs[0] and logs[{index}] differ in {subject}: {values[0]} and {value}; {remedy}"
            )


def _merge_column_names(logs: list[Transitions]) -> ColumnNames:
    """Return the columns in the first log's order, with an indicator for every category of any log."""
    if logs[0].column_names is None:
        widths = [log.observations.shape[1] for log in logs]
        _check_equal(widths, "the number of observation columns", "select the same columns")
        return None
    log_groups = [
        {label: [names[index] for index in indices] for label, indices in group_columns(names).items()}
        for names in (log.column_names or () for log in logs)
    ]
    _check_equal([sorted(groups) for groups in log_groups], "their columns", "select the same columns")
    merged = []
    for label in log_groups[0]:
        name_lists = [groups[label] for groups in log_groups]
        kinds = ["numeric" if names == [label] else "categorical" for names in name_lists]
        _check_equal(kinds, f"the type of column {label!r}", "convert it to one type")
        categories = merge_categories(
            [[(parse_category(name), name) for name in names] for names in name_lists]
        )
        merged += [name for _, name in categories]
    return tuple(merged)


def _merge_action_spaces(spaces: list[Any]) -> ActionSpace:
    kinds = [f"a Box of {space.dim} column(s)" if isinstance(space, Box) else "discrete" for space in spaces]
    _check_equal(kinds, "their action spaces", "read each with the same action_space")
    if not isinstance(spaces[0], Box):
        return max(spaces)
    _check_equal([space.feature_names for space in spaces], "their action columns", "use the same order")
    low, high = np.min([box.low for box in spaces], 0), np.max([box.high for box in spaces], 0)
    return Box(low, high)._replace(feature_names=spaces[0].feature_names)


def _encode_log(log: Transitions, column_names: ColumnNames, action_names: list[str]) -> Transitions:
    """Return `log` with these columns and action indices."""
    if column_names is not None and log.column_names is not None:
        # The index -1 selects the appended zeros, for a category that `log` lacks.
        index_by_name = {name: index for index, name in enumerate(log.column_names)}
        indices = [index_by_name.get(name, -1) for name in column_names]
        observations, successors = (
            np.pad(rows, ((0, 0), (0, 1)))[:, indices] for rows in (log.observations, log.next_observations)
        )
        log = log._replace(observations=observations, next_observations=successors)
    if log.action_names is not None:
        log = log._replace(
            actions=np.array(list(map(action_names.index, log.action_names)), np.int32)[log.actions]
        )
    return log._replace(censored=np.zeros(len(log), bool)) if log.censored is None else log


def concatenate(logs: Iterable[Transitions]) -> Transitions:
    """Join logs into one, whose rows are theirs in order.

    Episodes are renumbered, so no two logs share one. Named columns, categories and action names are matched
    by name, and the action space is the smallest that contains each log's.

    Args:
        logs: The logs, as `Transitions`.

    Returns:
        The combined log.

    Raises:
        TypeError: If `logs` is not a list of concrete `Transitions`.
        ValueError: If the logs have different columns or kinds of action, or only some have column names,
            action names, `propensities`, `steps`, `episodes` or `states`.

    Example:
        >>> first = pk.Transitions([0.0], ["wait"], [1.0], [1.0], [True], episodes=[7])
        >>> second = pk.Transitions([2.0], ["treat"], [0.0], [3.0], [True], episodes=[7])
        >>> log = concatenate([first, second])
        >>> log.action_names, log.actions.tolist(), log.episodes.tolist()
        (('treat', 'wait'), [1, 0], [0, 1])
    """
    logs = as_nonempty_list(logs, "logs")
    for index, log in enumerate(logs):
        if not isinstance(log, Transitions):
            raise TypeError(
                f"logs[{index}] must be a pk.Transitions, from pk.data.transitions; got {type(log).__name__}"
            )
    check_concrete("logs", logs)
    for field, argument in _OPTIONAL_FIELDS.items():
        is_present = [getattr(log, field) is not None for log in logs]
        if any(is_present) and not all(is_present):
            raise ValueError(
                f"logs[{is_present.index(True)}] has {field} and logs[{is_present.index(False)}] does not; "
                f"give {argument} to every log or to none"
            )
    column_names = _merge_column_names(logs)
    action_names = merge_categories([log.action_names or () for log in logs])
    space = len(action_names) or _merge_action_spaces([log.action_space for log in logs])
    parts, episode_count = [], 0
    for log in logs:
        if log.episodes is not None:
            labels, episodes = np.unique(log.episodes, return_inverse=True)
            log = log._replace(episodes=(episodes + episode_count).astype(np.int32))
            episode_count += len(labels)
        parts.append(_encode_log(log, column_names, action_names))
    arrays = {
        field: np.concatenate([getattr(part, field) for part in parts])
        for field, value in vars(parts[0]).items()
        if hasattr(value, "shape")
    }
    return logs[0]._replace(
        **arrays | {"censored": arrays["censored"] if arrays["censored"].any() else None},
        column_names=column_names,
        action_names=tuple(action_names) or None,
        action_space=space,
        states=max(log.states or 0 for log in logs) or None,
        is_tabular=has_tabular_observations(arrays["observations"], arrays["observations"]),
    )
