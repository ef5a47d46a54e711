"""Convert the columns of a pandas, polars or pyarrow table to arrays. Errors name the column and the row."""

import datetime
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from pkjax._src.core.dataframes import (
    encode_indicators,
    find_label_indices,
    get_categories,
    get_declared_categories,
    get_indicator_name,
    get_labels,
    is_categorical_column,
    is_indicator_name,
)
from pkjax._src.core.validation import as_float_array
from pkjax._src.logs.transitions import as_flags

_FLAG_BY_TEXT = dict.fromkeys(("true", "t", "yes", "1"), 1) | dict.fromkeys(("false", "f", "no", "0"), 0)


class Column(NamedTuple):
    """A table's column, as its library holds it."""

    label: str
    values: Any

    @property
    def subject(self) -> str:
        return f"column {self.label!r}"

    def find_missing_rows(self) -> Bool[np.ndarray, " n"]:
        """Return the rows that are null or NaN, which polars and pyarrow distinguish."""
        if hasattr(self.values, "isna"):
            return np.asarray(self.values.isna())
        is_missing = np.asarray(self.values.is_null())
        if not is_categorical_column(self.values) and (array := np.asarray(self.values)).dtype.kind == "f":
            return is_missing | np.isnan(array).reshape(len(array), -1).any(1)
        return is_missing

    def check_complete(self) -> None:
        if len(rows := np.flatnonzero(self.find_missing_rows())):
            raise ValueError(
                f"{self.subject} is missing {len(rows):,} value(s), first in row {rows[0]}; fill them, or "
                "drop their episodes"
            )

    def read_numbers(self) -> Float[np.ndarray, "n k"]:
        """Return one column, or k for a column of lists. Missing rows are NaN."""
        is_missing = self.find_missing_rows()
        if is_missing.all():
            return np.full((len(is_missing), 1), np.nan)
        # Repeating a present value keeps the row indices in error messages.
        rows = np.where(is_missing, is_missing.argmin(), np.arange(len(is_missing)))
        numbers = as_float_array(np.asarray(self.values)[rows], self.subject).reshape(len(rows), -1)
        numbers[is_missing] = np.nan
        return numbers

    def read_flags(self) -> Bool[np.ndarray, " n"]:
        """Read booleans, 0 and 1, or their spellings as text."""
        if not is_categorical_column(self.values):
            return as_flags(self.read_numbers(), self.subject, len(self.values))
        labels = get_labels(self.values)
        flag_by_label = {item: _FLAG_BY_TEXT.get(str(item).strip().lower(), -1) for item in set(labels)}
        if ((flags := find_label_indices(labels, flag_by_label)) < 0).any():
            row = flags.argmin()
            raise ValueError(f"{self.subject} must be True or False, but row {row} has {labels[row]!r}")
        return flags == 1

    def read_identifiers(self) -> Int[np.ndarray, " n"]:
        """Number the distinct values in sorted order."""
        if not is_categorical_column(self.values):
            return np.unique(np.asarray(self.values), return_inverse=True)[1]
        labels = get_labels(self.values)
        ordered = sorted(set(labels), key=lambda label: (isinstance(label, str), label))
        return find_label_indices(labels, {label: index for index, label in enumerate(ordered)})

    def read_times(self) -> np.ndarray:
        """Return sortable values. Text is parsed, because its alphabetical order is not a time order."""
        if not is_categorical_column(self.values):
            return np.asarray(self.values)
        labels = get_labels(self.values)
        categories = get_declared_categories(self.values)
        if categories is not None and getattr(self.values.dtype, "ordered", True):
            return find_label_indices(labels, {label: index for index, label in enumerate(categories)})
        for parse in float, _parse_timestamp:
            try:
                time_by_label = {label: parse(label) for label in dict.fromkeys(labels)}
            except (TypeError, ValueError) as error:
                reason = error
            else:
                return np.array([time_by_label[label] for label in labels])
        raise ValueError(
            f"{self.subject} must hold numbers, timestamps, ISO 8601 text or ordered categories to order "
            f"the steps; convert it ({reason})"
        )


def _parse_timestamp(label: Any) -> float:
    time = datetime.datetime.fromisoformat(str(label))
    return time.replace(tzinfo=time.tzinfo or datetime.UTC).timestamp()


def read_observations(*column_lists: list[Column]) -> tuple[tuple[str, ...], list[Float[np.ndarray, "n d"]]]:
    """Return the encoded column names, and an array for the observations and for any next observations."""
    names: list[str] = []
    blocks = []
    for columns in zip(*column_lists, strict=True):
        first = columns[0]
        if is_indicator_name(first.label):
            raise ValueError(f"{first.subject} has a name of the form reserved for categories; rename it")
        if is_categorical_column(first.values):
            categories = get_categories([column.values for column in columns], first.subject)
            group = [get_indicator_name(first.label, category) for category in categories]
            arrays = [
                encode_indicators(column.values, first.label, group, "source", True) for column in columns
            ]
        else:
            arrays = [column.read_numbers() for column in columns]
            width = arrays[0].shape[1]
            group = [first.label] if width == 1 else [f"{first.label}[{index}]" for index in range(width)]
        names += group
        blocks.append(arrays)
    return tuple(names), [np.hstack(arrays) for arrays in zip(*blocks, strict=True)]
