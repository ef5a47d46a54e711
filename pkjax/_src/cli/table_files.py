"""Read CSV and Parquet files, and decide which of their columns are numbers and which are categories."""

import argparse
import csv
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pkjax._src.core.validation import import_extra
from pkjax._src.io import datasets
from pkjax._src.io.d4rl import COLUMN_BY_ALIAS
from pkjax._src.io.tables import resolve_column_labels, suggest_name
from pkjax._src.logs.transitions import Transitions

_PARQUET_SUFFIXES = ".parquet", ".pq"
_TABLE_SUFFIXES = ".csv", ".tsv", ".csv.gz", ".tsv.gz", *_PARQUET_SUFFIXES
# The options that name columns, which are the keys of `columns` in `pk.data.transitions`.
COLUMN_ROLES = tuple(dict.fromkeys(COLUMN_BY_ALIAS.values()))

_NUMBER_PATTERN = r"[-+]?(?:(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?|inf)"
# Also matches "1,5", "1 000", "(3)", "5%" and "$5", which would otherwise become categories without an error.
_FORMATTED_NUMBER_PATTERN = "[-+\u2212($€£ ]*[.,]?[0-9][0-9.,' \u00a0\u202f]*(?:[eE][-+]?[0-9]+)?[-)%$€£ ]*"
_ZERO_PADDED_PATTERN = "0[0-9]+"
_NUMBER_BY_BOOLEAN = {"true": "1", "false": "0"}


def is_table_file(name: str) -> bool:
    return name.lower().endswith(_TABLE_SUFFIXES)


def read_table(name: str, options: argparse.Namespace) -> Any:
    """Return a pandas DataFrame. A CSV file's cells are text, and only an empty one is missing."""
    pandas = import_extra("pandas", "tables")
    # pandas would download a relative name that looks like a URL.
    path = Path(name).absolute()
    path.stat()
    if path.suffix.lower() in _PARQUET_SUFFIXES:
        pyarrow = import_extra("pyarrow", "tables")
        try:
            frame = pandas.read_parquet(path, engine="pyarrow")
        except (pyarrow.ArrowException, OSError) as error:
            raise ValueError(f"{name} is not a readable Parquet file ({error})") from None
        levels = [level for level in frame.index.names if level is not None and level not in frame.columns]
        return frame.reset_index(levels).reset_index(drop=True).rename(columns=str)
    try:
        # With a header, pandas would rename repeated labels, and read extra cells as an index.
        cells = pandas.read_csv(
            path,
            sep=options.delimiter,
            encoding=options.encoding,
            engine="python",
            header=None,
            dtype=str,
            keep_default_na=False,
            skipinitialspace=True,
        )
    except (UnicodeError, LookupError) as error:
        raise ValueError(
            f"{name} can't be decoded ({error}); pass --encoding, such as cp1252 or utf-16"
        ) from None
    except (ValueError, csv.Error, EOFError) as error:
        raise ValueError(
            f"{name} is not a readable CSV file ({error}); its first line must be the header, and "
            "--delimiter sets the separator"
        ) from None
    cells = cells.apply(lambda column: column.str.strip())
    cells = cells.mask(cells == "").dropna(how="all").dropna(axis=1, how="all")
    if len(cells) < 2:
        raise ValueError(f"{name} must have a header and at least one row")
    return cells[1:].set_axis(cells.iloc[0].fillna("").tolist(), axis=1).reset_index(drop=True)


def check_labels(frame: Any, labels: Sequence[str], name: str) -> None:
    """Raise unless the table in the file `name` has each of `labels` exactly once."""
    available = list(frame.columns)
    for label in labels:
        if label not in available:
            raise ValueError(f"{name} has no column {label!r}; {suggest_name(label, available)}")
        if available.count(label) > 1:
            raise ValueError(f"{name} has the column {label!r} more than once")


def _has_text_cells(column: Any) -> bool:
    return import_extra("pandas", "tables").api.types.infer_dtype(column) == "string"


def _is_text_column(column: Any) -> bool:
    """Return whether some cell is an integer with a leading zero, or none resembles a number or a boolean."""
    cells = column.dropna().drop_duplicates()
    if not _has_text_cells(cells) or cells.str.lower().isin(_NUMBER_BY_BOOLEAN).all():
        return False
    is_number = cells.str.fullmatch(_FORMATTED_NUMBER_PATTERN)
    return bool(cells.str.fullmatch(_ZERO_PADDED_PATTERN).any() or not is_number.any())


def _check_spellings(column: Any, name: str) -> None:
    """Raise if two labels differ only in case, Unicode form or a final period."""
    labels = column.dropna().drop_duplicates()
    keys = labels.str.normalize("NFKC").str.casefold().str.rstrip(".")
    if len(repeated := keys[keys.duplicated()]):
        raise ValueError(
            f"column {column.name!r} of {name} has the labels {labels[keys == repeated.iloc[0]].tolist()!a}; "
            f"spell them identically, or pass --categorical {column.name!r} if they are distinct"
        )


def parse_numbers(column: Any, name: str, decimal: str, remedy: str = "") -> Any:
    """Convert the text of a column in the file `name` to floats. Other columns are returned unchanged."""
    if not _has_text_cells(column):
        return column
    cells = column.str.lower().replace(_NUMBER_BY_BOOLEAN)
    if decimal != ".":
        cells = cells.str.translate(str.maketrans(decimal + ".", "." + decimal))
    if (is_invalid := ~cells.fillna("0").str.fullmatch(_NUMBER_PATTERN)).any():
        row = is_invalid.idxmax()
        raise ValueError(
            f"column {column.name!r} of {name} holds {column[row]!r} in row {row} (from 0, after the "
            f"header), which is not a number with --decimal {decimal!r}; correct it{remedy}"
        )
    return cells.astype(float)


def match_categories(column: Any, categories: Sequence[Any]) -> Any:
    """Replace each cell by the category that has the same text, if there is one."""
    category_by_text = {str(category): category for category in categories}
    return column.astype(object).map(lambda cell: category_by_text.get(str(cell), cell), na_action="ignore")


def _declare_categories(column: Any, categories: Sequence[Any], name: str) -> Any:
    cells = match_categories(column, categories)
    if (is_unknown := cells.notna() & ~cells.isin(categories)).any():
        raise ValueError(
            f"column {column.name!r} of {name} holds {cells[is_unknown].iloc[0]!r}, which is not among "
            f"{list(categories)}, from --action-names or the saved policy"
        )
    return cells.astype(import_extra("pandas", "tables").CategoricalDtype(categories))


def read_table_log(
    name: str,
    options: argparse.Namespace,
    action_names: Sequence[str] | None,
    categories: Mapping[str, Sequence[Any]],
) -> Transitions:
    """Read a long table. `categories` declares those of observation columns, by label."""
    frame = read_table(name, options)
    columns = {role: labels for role in COLUMN_ROLES if (labels := getattr(options, role))}
    check_labels(frame, sum(columns.values(), options.categorical), name)
    labels_by_alias = resolve_column_labels(columns, list(frame.columns))
    roles: dict[str, list[str]] = {role: [] for role in COLUMN_ROLES}
    roles |= {COLUMN_BY_ALIAS[alias]: labels for alias, labels in labels_by_alias.items()}
    check_labels(frame, [label for labels in roles.values() for label in labels], name)
    missing = [f"--{role}" for role in ("observations", "actions", "rewards") if not roles[role]]
    if missing := missing + (
        [] if roles["episodes"] or roles["terminals"] else ["--episodes or --terminals"]
    ):
        raise ValueError(f"pass {', '.join(missing)}, to name columns of {name} among {list(frame.columns)}")

    # Parquet has types, so its text is never parsed.
    is_typed = name.lower().endswith(_PARQUET_SUFFIXES)
    declared = dict(categories) | (dict.fromkeys(roles["actions"], action_names) if action_names else {})
    source_labels = {label: label for label in roles["observations"] + roles["actions"]}
    source_labels |= dict(zip(roles["next_observations"], roles["observations"], strict=False))
    converted = {}
    for label, source_label in source_labels.items():
        if source_label in declared:
            converted[label] = _declare_categories(frame[label], declared[source_label], name)
        elif source_label in options.categorical:
            converted[label] = frame[label].astype("string")
        elif not is_typed and _is_text_column(frame[source_label]):
            _check_spellings(frame[label], name)
        elif not is_typed:
            remedy = f", or pass --categorical {source_label!r} if it holds labels"
            converted[label] = parse_numbers(frame[label], name, options.decimal, remedy)
    for role in () if is_typed else ("rewards", "propensities", "steps", "terminals", "timeouts"):
        for label in roles[role]:
            if role in ("rewards", "propensities") or not _is_text_column(frame[label]):
                remedy = ", or write times in ISO 8601" if role == "steps" else ""
                converted[label] = parse_numbers(frame[label], name, options.decimal, remedy)
    for label, column in converted.items():
        frame[label] = column
    try:
        return datasets.transitions(frame, columns=labels_by_alias)
    except (ValueError, TypeError) as error:
        raise ValueError(f"{name}: {error}") from None
