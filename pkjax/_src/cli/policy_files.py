"""Load a policy from a saved result, a table of probabilities or a constant action. No file runs code."""

import argparse
from typing import Any

import numpy as np

from pkjax._src.cli.table_files import (
    check_labels,
    is_table_file,
    match_categories,
    parse_numbers,
    read_table,
)
from pkjax._src.core.dataframes import ColumnNames, align_columns, group_columns, parse_category
from pkjax._src.core.validation import as_float_array
from pkjax._src.domains import Box
from pkjax._src.io.serialization import load
from pkjax._src.io.table_columns import Column
from pkjax._src.logs.transitions import Transitions
from pkjax._src.mdp.policies import TablePolicy


def get_column_categories(column_names: ColumnNames) -> dict[str, list[Any]]:
    """Return the categories of each categorical column, by its label."""
    return {
        label: [parse_category(column_names[index]) for index in indices]
        for label, indices in group_columns(column_names).items()
        if column_names and label not in column_names
    }


def read_policy_file(name: str, options: argparse.Namespace) -> Any:
    """Return a saved policy, an array, or a DataFrame for `convert_probability_table`."""
    if is_table_file(name):
        return read_table(name, options)
    if name.lower().endswith(".npy"):
        try:
            with open(name, "rb") as file:
                return as_float_array(np.lib.format.read_array(file, allow_pickle=False), name)
        except (ValueError, EOFError) as error:
            raise ValueError(f"{name} is not a readable .npy file of numbers ({error})") from None
    result = load(name)
    if not hasattr(policy := getattr(result, "policy", result), "act"):
        raise ValueError(f"{name} holds a {type(result).__name__}, which is not a policy and has none")
    return policy


def _find_action_index(text: str, log: Transitions, source: str) -> int:
    """An index may exceed the log's, whose action count is often inferred."""
    if log.action_names is None and text.isdecimal():
        return int(text)
    if log.action_names is None:
        raise ValueError(f"{source} has the action {text!r}, but the log's actions are integers from 0")
    if text not in log.action_names:
        raise ValueError(
            f"{source} has the action {text!r}, but the log's actions are {list(log.action_names)}; "
            "--action-names declares one that was never logged"
        )
    return log.action_names.index(text)


def convert_probability_table(frame: Any, name: str, log: Transitions, decimal: str) -> Any:
    """Match a table to the log: it has the log's observation columns, and a column for each action."""
    if isinstance(log.action_space, Box):
        raise ValueError(f"{name} is a table of probabilities, but the log's actions are continuous")
    state_labels = list(group_columns(log.column_names))
    action_labels = [label for label in frame.columns if label not in state_labels]
    check_labels(frame, state_labels + action_labels, name)
    indices = [_find_action_index(label, log, f"the header of {name}") for label in action_labels]
    table = np.zeros((len(frame), max([log.action_space - 1, *indices]) + 1))
    categories = get_column_categories(log.column_names)
    for label in frame.columns:
        Column(label, frame[label]).check_complete()
        column = frame[label]
        frame[label] = (
            match_categories(column, categories[label])
            if label in categories
            else parse_numbers(column, name, decimal)
        )
    table[:, indices] = as_float_array(frame[action_labels], name)
    if not state_labels:
        return table
    if (is_repeated := frame.duplicated(state_labels)).any():
        raise ValueError(f"{name} repeats the state {frame[is_repeated][state_labels].iloc[0].to_dict()}")
    # A row with a category that the log lacks is never used.
    is_known = np.ones(len(frame), bool)
    for label, items in categories.items():
        is_known &= frame[label].isin(items).to_numpy()
    if not is_known.any():
        raise ValueError(f"{name} has none of the log's states, whose categories are {categories}")
    states = align_columns(frame.loc[is_known, state_labels], log.column_names, name)
    return TablePolicy(table[is_known], as_float_array(states, name))


def make_constant_policy(texts: list[str], option: str, log: Transitions) -> Any:
    """Return the policy that always takes the action which `option` gives by name, index or coordinates."""
    space = log.action_space
    if len(texts) != (count := space.dim if isinstance(space, Box) else 1):
        raise ValueError(f"{option} must have {count} value(s), as the log's actions do; got {texts}")
    if not isinstance(space, Box):
        action = np.array([_find_action_index(texts[0], log, option)])
    else:
        try:
            action = np.array(texts, float)
        except ValueError:
            raise ValueError(f"{option} must be numbers, as the log's actions are; got {texts}") from None
    return lambda observations: np.tile(action, (len(observations), 1))
