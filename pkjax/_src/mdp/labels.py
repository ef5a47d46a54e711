"""Translate between a log's numeric encoding and policies that use its column, category and action names."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
from jaxtyping import Float, Int, Shaped

from pkjax._src.core.dataframes import (
    ColumnNames,
    align_columns,
    find_label_indices,
    get_category_groups,
    get_column_names,
    get_columns,
    get_indicator_name,
    get_labels,
    group_columns,
    is_categorical_column,
    parse_category,
)
from pkjax._src.core.pytree import Pytree
from pkjax._src.core.rows import find_first_match
from pkjax._src.core.validation import AnyArray, as_float_array
from pkjax._src.mdp.conversion import ActionNames

# Converts numeric observations [n, d] to the argument of a policy, or to a sequence of n arguments.
Decoder = Callable[[Any], Any]


class ActionNameError(ValueError):
    """A policy uses an action name that the log lacks."""


class LogLabels:
    """The names of a log's columns and actions. `observations` shows which columns hold only integers."""

    def __init__(
        self, column_names: ColumnNames, action_names: ActionNames, observations: Float[AnyArray, "n d"]
    ) -> None:
        self.column_names = column_names or ()
        self.action_names = action_names or ()
        self._observations = observations
        self._index_by_action = {name: index for index, name in enumerate(self.action_names)}
        self._groups = group_columns(column_names)
        self._categories = {
            label: np.fromiter((parse_category(self.column_names[index]) for index in indices), object)
            for label, indices in self._groups.items()
            if label not in self.column_names
        }
        self._is_single_categorical = len(self._groups) == len(self._categories) == 1

    @functools.cached_property
    def _integer_dtypes(self) -> list[type | None]:
        """For each column, `bool` if it holds 0 and 1, `int` if it holds other integers, and else None."""
        columns = np.asarray(self._observations).T
        return [
            None if (column % 1).any() else bool if np.isin(column, (0, 1)).all() else int
            for column in columns
        ]

    def decode_columns(self, observations: AnyArray, use_integers: bool = False) -> dict[str, np.ndarray]:
        """Return the original columns. A categorical column gets the category of its largest indicator."""
        if observations.shape[1] != len(self.column_names):
            raise ValueError(f"observations must have the columns {list(self.column_names)}")
        rows, columns = np.asarray(observations), {}
        for label, indices in self._groups.items():
            if label in self._categories:
                columns[label] = self._categories[label][rows[:, indices].argmax(1)]
            elif use_integers and (dtype := self._integer_dtypes[indices[0]]):
                column = rows[:, indices[0]]
                columns[label] = column > 0.5 if dtype is bool else column.round().astype(int)
            else:
                columns[label] = rows[:, indices[0]].copy()
        return columns

    def list_decoders(self) -> list[tuple[Decoder, bool]]:
        """Return the named calling conventions in order of preference, and whether each passes a batch."""

        def build_records(columns: dict[str, np.ndarray]) -> np.recarray:
            dtype = [(label, column.dtype) for label, column in columns.items()]
            return np.rec.fromarrays(list(columns.values()), dtype=dtype)

        def build_polars_frame(columns: dict[str, np.ndarray]) -> Any:
            # polars would keep an object array's entries as opaque objects.
            return sys.modules["polars"].DataFrame(
                {
                    label: values.tolist() if values.dtype == object else values
                    for label, values in columns.items()
                }
            )

        def decode(build: Decoder, use_integers: bool, observations: AnyArray) -> Any:
            return build(self.decode_columns(observations, use_integers))

        if not self.column_names:
            return []
        builders: list[tuple[Decoder, bool]] = [(build_records, True)]
        # A policy can only be written for a library that is already imported.
        if "pandas" in sys.modules:
            builders.append((sys.modules["pandas"].DataFrame, True))
        if "polars" in sys.modules:
            builders.append((build_polars_frame, True))
        if self._is_single_categorical:
            builders.append((lambda columns: columns.popitem()[1], False))
        builders.append((build_records, False))
        # `&`, `~` and indexing raise for floats, whereas booleans would silently change the meaning of `+`.
        return [
            (functools.partial(decode, build, use_integers), is_batch)
            for build, is_batch in builders
            for use_integers in (False, True)
        ]

    def _find_action_indices(self, names: list[Any]) -> Int[np.ndarray, " n"]:
        if ((indices := find_label_indices(names, self._index_by_action)) < 0).any():
            remedy = (
                f"{list(self.action_names)}; declare any unlogged action as a category of the column's dtype"
                if self.action_names
                else "numbers"
            )
            raise ActionNameError(
                f"policy uses the action {names[indices.argmin()]!r}, but the log's actions are {remedy}"
            )
        return indices

    def _has_action_columns(self, value: Any) -> bool:
        return any(label in self._index_by_action for label, _ in get_columns(value))

    def _align_action_columns(self, frame: Any) -> Float[np.ndarray, "n A"]:
        """Order a DataFrame of probabilities by action index. An absent action has probability 0."""
        labels = [label for label, _ in get_columns(frame)]
        if len(set(labels)) < len(labels):
            raise ActionNameError(f"policy has several columns for one action: {labels}")
        values = as_float_array(frame, "policy")
        used = [index for index, label in enumerate(labels) if values[:, index].any()]
        probabilities = np.zeros((len(values), len(self.action_names)))
        probabilities[:, self._find_action_indices([labels[index] for index in used])] = values[:, used]
        return probabilities

    def encode_outputs(self, outputs: Any, row_count: int) -> Any:
        """Convert action names to indices, and order named probabilities. Other outputs are unchanged."""
        if self._has_action_columns(outputs):
            return self._align_action_columns(outputs)
        if len(columns := get_columns(outputs)) == 1:
            outputs = columns[0][1]
        if isinstance(outputs, list | tuple) and outputs and isinstance(outputs[0], str):
            outputs = np.array(outputs, object)
        if not is_categorical_column(outputs):
            return outputs
        names = get_labels(outputs)
        if not any(isinstance(name, str) for name in names):
            return np.array(names)
        if len(names) != row_count:
            raise ValueError(
                f"policy must give one action name for each of {row_count} observations; "
                f"got shape {np.shape(outputs)}"
            )
        return self._find_action_indices(names)

    def _encode_index(self, index: Any) -> tuple[np.ndarray, Float[np.ndarray, "S d"]] | None:
        """Return the rows of a pandas `index` that are states of the log, and their observations.

        Return None if the index does not hold a value for each of the log's original columns.
        """
        if index.nlevels != len(self._groups):
            return None
        if index.nlevels == 1 and index.name is None and index.tolist() == list(range(len(index))):
            # The default index holds labels only if it includes every category.
            categories = [item for items in self._categories.values() for item in items]
            if not categories or not set(categories) <= set(index):
                return None
        frame = index.to_frame(index=False)
        labels = list(map(str, frame.columns))
        frame = frame.set_axis(labels if set(labels) == set(self._groups) else list(self._groups), axis=1)
        if any(
            is_categorical_column(frame[label]) for label in self._groups if label not in self._categories
        ):
            return None
        if index.has_duplicates:
            raise ValueError(f"policy has several rows for the state {index[index.duplicated()][0]!r}")
        is_known = np.ones(len(frame), bool)
        for label in self._categories:
            is_known &= [get_indicator_name(label, item) in self.column_names for item in frame[label]]
        if not is_known.any():
            raise ValueError(
                f"the index of policy, which starts {index[:3].tolist()}, has none of the log's states; "
                f"its columns are {list(self.column_names)}"
            )
        return is_known, as_float_array(align_columns(frame[is_known], self.column_names, "policy"), "policy")

    def encode_table(self, policy: Any) -> tuple[Any, Shaped[np.ndarray, "S d"] | None]:
        """Return a table with columns in action order, and its rows' observations if its index names them."""
        if not hasattr(policy, "iloc") or policy.ndim != 2:
            return policy, None
        if self.action_names and any(isinstance(label, str) for label in policy.columns):
            policy = type(policy)(self._align_action_columns(policy), index=policy.index)
        has_names = self._categories or self.action_names or policy.index.nlevels > 1
        if not has_names or (states := self._encode_index(policy.index)) is None:
            return policy, None
        return policy[states[0]].reset_index(drop=True), states[1]

    def get_category_states(self, state_count: int) -> Float[np.ndarray, "S S"] | None:
        """Return the observations of a plain table's rows, if the log's only column is categorical."""
        if not self._is_single_categorical:
            return None
        if state_count != len(self.column_names):
            raise ValueError(
                f"policy must have a row for each of {list(self.column_names)}, in that order; "
                f"got {state_count} rows"
            )
        return np.eye(state_count)

    def find_absent_state(self, observations: np.ndarray, states: AnyArray) -> dict[str, Any]:
        """Return the original columns of the first observation that is not among `states`, or {}."""
        if not states.shape[1:] == observations.shape[1:] == (len(self.column_names),):
            return {}
        absent = observations[find_first_match(observations, np.asarray(states, observations.dtype)) < 0]
        return {label: values.item(0) for label, values in self.decode_columns(absent).items() if len(absent)}

    def check_policy_categories(self, policy: Any) -> None:
        """Raise if `policy` was fitted to other categories or action names, which it matches by position."""
        actions = getattr(policy, "action_names", None) if isinstance(policy, Pytree) else None
        if actions and any(own != logged for own, logged in zip(actions, self.action_names, strict=False)):
            raise ActionNameError(
                f"policy was fitted to the actions {list(actions)}, but the log has "
                f"{list(self.action_names)}; declare the same categories in both action columns' dtypes"
            )
        names = get_column_names(policy)
        if self._categories and get_category_groups(names) and names != self.column_names:
            raise ValueError(
                f"policy was fitted to the columns {list(names or ())}, but the log has "
                f"{list(self.column_names)}; declare the same categories in both tables' dtypes"
            )
