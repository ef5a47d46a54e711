"""DataFrame metadata: column names, categorical dtypes and the row index."""

import ast
import itertools
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeGuard

import numpy as np
from jaxtyping import Float, Int

from pkjax._src.core.pytree import Pytree

ColumnNames = tuple[str, ...] | None

# Joins a categorical column's label and one of its categories, in the name of an indicator column.
_CATEGORY_SEPARATOR = " == "
_MAX_CATEGORIES = 1000
# The printed dtypes of text and of categories in NumPy, pandas, polars and pyarrow.
_LABEL_DTYPE_PATTERN = re.compile("(large_)?str(?!uct)|String|[<>]U|dictionary|Categorical|Enum")


def resolve_column_names(names: Iterable[str] | None, points: Any) -> ColumnNames:
    """Return `names`, or the column names of `points` if `names` is None."""
    return get_column_names(points) if names is None else tuple(names)


def _is_series(value: Any) -> bool:
    return hasattr(value, "to_frame") and hasattr(value, "dtype") and not hasattr(value, "columns")


def _unnest_struct(value: Any) -> Any:
    """Convert a polars struct Series to a DataFrame of its fields. Other values are returned unchanged."""
    is_struct = isinstance(getattr(getattr(value, "dtype", None), "fields", None), list)
    return value.struct.unnest() if is_struct else value


def get_column_names(*values: Any) -> ColumnNames:
    """Return the names of the first value that has distinct ones: a DataFrame, or a pytree built from one."""
    for value in map(_unnest_struct, values):
        has_names = isinstance(value, Pytree) or hasattr(value, "num_columns")
        names = getattr(value, "column_names" if has_names else "columns", None)
        if names is not None and hasattr(value, "iloc"):
            # Labels are compared as strings, so that a file can store labels of any type.
            names = list(map(str, names))
        if (
            names is not None
            and all(isinstance(name, str) for name in names)
            and len(set(names)) == len(names)
        ):
            return tuple(names)
    return None


def get_index_names(value: Any) -> ColumnNames:
    """Return the index of a pandas Series, such as `frame.min()`, as strings."""
    return tuple(map(str, value.index)) if hasattr(value, "iloc") and value.ndim == 1 else None


def _stringify_labels(value: Any) -> Any:
    """Convert the column labels of a pandas DataFrame to strings. Other values are returned unchanged."""
    if not hasattr(value, "iloc") or value.ndim != 2 or value.columns.inferred_type == "string":
        return value
    return value.set_axis(list(map(str, value.columns)), axis=1)


def _get_leading_names(value: Any) -> ColumnNames:
    """Return the column names, or the `feature_names` of a Box or a FiniteMDP, which omit the action."""
    return get_column_names(value) or (
        getattr(value, "feature_names", None) if isinstance(value, Pytree) else None
    )


def check_column_order(value: Any, others: Iterable[Any], name: str) -> None:
    """Apply `check_column_names` to `value` with the names of each of `others`."""
    for other in others:
        check_column_names(value, _get_leading_names(other), name)


def check_column_names(value: Any, names: ColumnNames, name: str) -> None:
    """Raise if a column of the argument `name` is in `names` at another index. Others match by position."""
    if not (actual_names := _get_leading_names(value)) or not names:
        return
    pairs = zip(actual_names, names, strict=False)
    if any(actual in names and actual != expected for actual, expected in pairs):
        raise ValueError(
            f"{name} has the columns {list(actual_names)}, where {list(names)} are expected; "
            "reorder or rename"
        )


def align_columns(value: Any, names: ColumnNames, name: str, *, allow_missing: bool = False) -> Any:
    """Select the columns `names`, in order, from a DataFrame or a row. Other values are only checked.

    Indicator columns are computed from their categorical column, as by `encode_indicators`.
    """
    if not names:
        return value
    value = _unnest_struct(value)
    if _is_series(value) and len(sources := group_columns(names)) == 1 and tuple(sources) != names:
        value = value.to_frame(*sources)
    if hasattr(value, "iloc") and value.ndim == 1:
        if (row := encode_mapping(value, names, name)) is not value:
            value = type(value)(row)
        # A Series with numeric labels and a length other than len(names) is a column of points.
        is_row = len(value) == len(names) or value.index.inferred_type in ("string", "mixed-integer")
        has_names = is_row and set(names) <= set(labels := list(map(str, value.index)))
        return value.set_axis(labels)[list(names)] if has_names else value
    value = _add_indicator_columns(_stringify_labels(value), names, name, allow_missing)
    if not isinstance(value, Pytree) and set(names) <= set(get_column_names(value) or ()):
        # A pyarrow Table can't be indexed by a list.
        return value.select(list(names)) if hasattr(value, "num_columns") else value[list(names)]
    check_column_names(value, names, name)
    return value


def get_columns(value: Any) -> list[tuple[Any, Any]]:
    """Return (label, column) pairs for a pandas, polars or pyarrow table, and [] for any other value."""
    if hasattr(value, "iloc"):
        return list(value.items()) if value.ndim == 2 else []
    labels = value.column_names if hasattr(value, "num_columns") else getattr(value, "columns", ())
    return [(label, value[label]) for label in labels]


def check_same_index(**named_values: Any) -> None:
    """Raise if pairing the rows of pandas objects by position differs from pairing them by label.

    Values without an index are ignored, as are indexes of different lengths or with no label in common.
    """
    indexes = [(name, value.index) for name, value in named_values.items() if hasattr(value, "iloc")]
    for (name, index), (other_name, other_index) in itertools.combinations(indexes, 2):
        if len(index) != len(other_index) or index.equals(other_index):
            continue
        labels, other_labels = index.tolist(), other_index.tolist()
        if labels != other_labels and not set(labels).isdisjoint(other_labels):
            row = next(i for i, label in enumerate(labels) if label != other_labels[i])
            raise ValueError(
                f"{name} and {other_name} have different indexes: row {row} is labelled {labels[row]!r} and "
                f"{other_labels[row]!r}. Pass {other_name}.loc[{name}.index] to pair the rows by label, "
                f"or {other_name}.to_numpy() to pair them by position"
            )


def check_labels_sorted(value: Any, name: str, axis_count: int = 2) -> None:
    """Raise if a pandas table over states or actions is labelled by a permutation of their indices."""
    for axis, labels in enumerate(value.axes[:axis_count] if hasattr(value, "iloc") else ()):
        if not labels.is_monotonic_increasing and set(labels) == set(range(len(labels))):
            raise ValueError(
                f"the {('index', 'columns')[axis]} of {name} must be in increasing order; got labels "
                f"starting {labels[:5].tolist()}. Use .sort_index(axis={axis}) to read it by label, "
                "or .to_numpy() to read it by position"
            )


def _is_categorical(dtype: Any) -> TypeGuard[Any]:
    return hasattr(dtype, "ordered") and hasattr(dtype, "categories")


def _is_unordered(dtype: Any) -> bool:
    return _is_categorical(dtype) and not dtype.ordered


def check_categories(value: Any, name: str) -> None:
    """Raise for categorical data, unless its categories are 0 and 1, or are ordered and increasing."""
    is_frame = hasattr(value, "iloc") and value.ndim == 2
    for label, dtype in value.dtypes.items() if is_frame else [(None, getattr(value, "dtype", None))]:
        if not _is_categorical(dtype) or set(dtype.categories) <= {0, 1}:
            continue
        if _is_unordered(dtype) or not dtype.categories.is_monotonic_increasing:
            subject = f"column {label!r} of {name}" if is_frame else name
            raise TypeError(
                f"{subject} is categorical, so its labels can't be read as real numbers. "
                "Encode it with pandas.get_dummies, or use .astype(float) if they are quantities"
            )


def is_null(entry: object) -> bool:
    """Return whether `entry` is None, NaN or one of pandas' missing values."""
    is_pandas_null = type(entry).__name__ in ("NAType", "NaTType")
    return entry is None or is_pandas_null or bool(np.isscalar(entry) and entry != entry)


def get_labels(column: Any) -> list[Any]:
    """Return the entries of a pandas, polars, pyarrow or NumPy column as Python objects."""
    if hasattr(column, "to_pylist"):
        return column.to_pylist()
    return column.to_list() if hasattr(column, "to_list") else np.asarray(column, object).ravel().tolist()


def _get_dtype(column: Any) -> Any:
    return getattr(column, "dtype", getattr(column, "type", None))


def is_categorical_column(column: Any) -> bool:
    """Return whether `column` holds text or categories. Ordered categories may be increasing numbers."""
    if _is_categorical(dtype := _get_dtype(column)):
        categories = dtype.categories
        return not (dtype.ordered and categories.dtype.kind in "biuf" and categories.is_monotonic_increasing)
    if str(dtype) == "object":
        return any(issubclass(entry_type, str) for entry_type in set(map(type, get_labels(column))))
    return bool(_LABEL_DTYPE_PATTERN.match(str(dtype)))


def get_declared_categories(column: Any) -> list[Any] | None:
    """Return the categories of a pandas categorical or a polars Enum, and None for any other column."""
    dtype = _get_dtype(column)
    return get_labels(dtype.categories) if _is_categorical(dtype) or type(dtype).__name__ == "Enum" else None


def merge_categories(category_lists: Sequence[Sequence[Any]]) -> list[Any]:
    """Return the union: sorted if every list is, and otherwise in order of first occurrence."""
    union = list(dict.fromkeys(itertools.chain(*category_lists)))
    try:
        return sorted(union) if all(list(items) == sorted(items) for items in category_lists) else union
    except TypeError:
        return union


def get_categories(columns: Iterable[Any], subject: str) -> list[Any]:
    """Return the categories of `columns`: those that a dtype declares, or else the sorted distinct labels."""

    def list_categories(column: Any) -> list[Any]:
        if (declared := get_declared_categories(column)) is not None:
            return declared
        labels = [label for label in set(get_labels(column)) if not is_null(label)]
        texts = [label for label in labels if isinstance(label, str)]
        if 0 < len(texts) < len(labels):
            raise TypeError(
                f"{subject} mixes text, such as {min(texts)!r}, with other values; convert it to one type"
            )
        return sorted(map(str, texts) if texts else labels)

    categories = merge_categories(list(map(list_categories, columns)))
    if len(categories) > _MAX_CATEGORIES:
        raise ValueError(
            f"{subject} has {len(categories):,} categories, above the limit of {_MAX_CATEGORIES:,}; merge "
            "some, convert the column to numbers if it holds quantities, or drop it"
        )
    return categories


def find_label_indices(labels: Sequence[Any], index_by_label: Mapping[Any, int]) -> Int[np.ndarray, " n"]:
    """Look up each of `labels`. An absent one gets -1."""
    return np.fromiter(map(index_by_label.get, labels, itertools.repeat(-1)), np.intp, len(labels))


def get_indicator_name(label: str, category: Any) -> str:
    """Return the name of the indicator of `category` in the column `label`, such as `ward == 'icu'`."""
    category = category.item() if isinstance(category, np.generic) else category
    # The categories 3 and 3.0 are equal.
    is_integer = isinstance(category, float) and category.is_integer()
    return f"{label}{_CATEGORY_SEPARATOR}{int(category) if is_integer else category!r}"


def is_indicator_name(name: str) -> bool:
    return _CATEGORY_SEPARATOR in name


def parse_category(indicator_name: str) -> Any:
    """Invert `get_indicator_name`. A category that is no Python literal is returned as its `repr`."""
    text = indicator_name.partition(_CATEGORY_SEPARATOR)[2]
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError):
        return text


def group_columns(column_names: ColumnNames) -> dict[str, list[int]]:
    """Map each original column's label to its index in `column_names`, or to those of its indicators."""
    groups: dict[str, list[int]] = {}
    for index, name in enumerate(column_names or ()):
        label = name.partition(_CATEGORY_SEPARATOR)[0]
        groups.setdefault(name if label in (column_names or ()) else label, []).append(index)
    return groups


def get_category_groups(column_names: ColumnNames) -> list[Int[np.ndarray, " _"]]:
    """Return the column indices of each categorical column's indicators."""
    groups = group_columns(column_names).items()
    return [np.array(indices) for label, indices in groups if label not in (column_names or ())]


def encode_indicators(
    column: Any, label: str, indicator_names: Sequence[str], name: str, allow_missing: bool = False
) -> Float[np.ndarray, "n k"]:
    """Return the indicators of the column `label` of `name`. An allowed missing value gives a row of NaN."""
    labels = get_labels(column)
    count = len(indicator_names)
    index_by_name = dict(zip(indicator_names, range(count), strict=True))
    missing_index = count if allow_missing else -1
    index_by_label = {
        item: missing_index if is_null(item) else index_by_name.get(get_indicator_name(label, item), -1)
        for item in set(labels)
    }
    if ((indices := find_label_indices(labels, index_by_label)) < 0).any():
        if is_null(item := labels[row := indices.argmin()]):
            raise ValueError(f"column {label!r} of {name} is missing a value in row {row}; drop or fill it")
        raise ValueError(
            f"column {label!r} of {name} holds {item!r} in row {row}, "
            "which is not one of its categories; drop the row, or add the category to the dtype"
        )
    return np.vstack([np.eye(count), np.full(count, np.nan)])[indices]


def _compute_indicators(
    columns: Any, names: tuple[str, ...], name: str, allow_missing: bool = False
) -> dict[str, Float[np.ndarray, " n"]]:
    """Return the indicators in `names` that the mapping `columns` lacks, and has the labels for."""
    indicators: dict[str, np.ndarray] = {}
    for label, indices in group_columns(names).items():
        group = [names[index] for index in indices]
        if label in columns and not all(indicator in columns for indicator in group):
            values = encode_indicators(columns[label], label, group, name, allow_missing)
            indicators.update(zip(group, values.T, strict=True))
    return indicators


def encode_mapping(value: Any, names: ColumnNames, name: str) -> Any:
    """Add the indicators in `names` to a mapping from column labels to one row's values or to columns."""
    if not names or not (indicators := _compute_indicators(value, names, name)):
        return value
    is_row = all(np.ndim(value[label]) == 0 for label in group_columns(names) if label in value)
    return dict(value) | {key: column[0] if is_row else column for key, column in indicators.items()}


def _add_indicator_columns(frame: Any, names: tuple[str, ...], name: str, allow_missing: bool) -> Any:
    """Add to `frame` the missing columns of `names` that indicate a category of one of its columns."""
    if isinstance(frame, Pytree) or not any(map(is_indicator_name, names)):
        return frame
    columns = dict(get_columns(frame))
    if not (indicators := _compute_indicators(columns, names, name, allow_missing)):
        return frame
    if hasattr(frame, "iloc"):
        # Series would be matched by their index labels, which may repeat.
        arrays = {label: column.array for label, column in columns.items()}
        return type(frame)(arrays | indicators, index=frame.index)
    return getattr(frame, "from_pydict", type(frame))(columns | indicators)


def encode_categories(frame: Any, name: str, other: Any = None) -> Any:
    """Replace each text or categorical column of a DataFrame by one indicator column per category.

    The categories include those of the same column in `other`. `align_columns` applies the same encoding
    to subsequent input.
    """
    table = frame.to_frame() if _is_series(frame) else frame
    if isinstance(table, Pytree) or get_column_names(table) is None:
        return frame
    columns = dict(get_columns(_stringify_labels(table)))
    other_columns = dict(get_columns(_stringify_labels(other)))
    if _is_series(other) and len(columns) == 1:
        other_columns = dict.fromkeys(columns, other)
    names = []
    for label, column in columns.items():
        if not is_categorical_column(column):
            names.append(label)
            continue
        sources = filter(is_categorical_column, (column, other_columns.get(label)))
        categories = get_categories(sources, f"column {label!r} of {name}")
        names += [get_indicator_name(label, category) for category in categories]
    return frame if names == list(columns) else align_columns(table, tuple(names), name)
