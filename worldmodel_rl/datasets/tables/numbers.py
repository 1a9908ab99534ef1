"""Converts cells to numbers: the locale-dependent formats of spreadsheets, booleans and categories."""

import re
from collections.abc import Iterable, Sequence

import numpy as np
import polars as pl

from worldmodel_rl.core.errors import UserError
from worldmodel_rl.datasets.tables.table import Table, normalize_text

DECIMAL_SEPARATORS = {"point": ".", "comma": ","}
_MAX_CATEGORIES = 32
_BOOLEAN_VALUES = {
    **dict.fromkeys(("true", "yes", "on", "wahr", "vrai", "verdadero", "vero", "waar"), 1.0),
    **dict.fromkeys(("false", "no", "off", "falsch", "faux", "falso", "onwaar"), 0.0),
}
# What R, pandas, databases, spreadsheets and historians write in place of a value.
_MISSING_MARKERS = {
    *("na", "n/a", "nan", "<na>", "null", "\\n", "-", "--", "---", "\u2013", "\u2014", "?"),
    *("#n/a", "#nv", "#div/0!", "#value!", "#num!", "#ref!"),
    *("bad input", "no data", "i/o timeout", "comm fail", "calc failed"),
}
_MISSING_NUMBER_MARKERS = {*_MISSING_MARKERS, "none", "bad", "missing"}  # These three can be categories.
_GROUP_SEPARATORS = " \u00a0\u202f'\u2019"
_AMBIGUOUS_NUMBER_PATTERN = "^[-+\u2212]?[1-9]\\d{0,2}[.,]\\d{3}$"
_NUMBER_PATTERNS = {
    decimal: re.compile(
        rf"[-+\u2212]?(\d+|[1-9]\d{{0,2}}([{thousands}{_GROUP_SEPARATORS}]\d{{3}})+|(?=[{decimal}]\d))"
        rf"([{decimal}]\d*)?([eE][-+]?\d+)?"
    )
    for decimal, thousands in (".,", ",.")
}
_TRANSLATIONS = {
    decimal: str.maketrans({**dict.fromkeys(f".,{_GROUP_SEPARATORS}"), decimal: ".", "\u2212": "-"})
    for decimal in ".,"
}


def is_number(text: str) -> bool:
    """Returns whether `text` is a number with either decimal separator."""
    return any(pattern.fullmatch(text) for pattern in _NUMBER_PATTERNS.values())


def detect_decimal_separator(table: Table, columns: Iterable[int], delimiter: str) -> str:
    """Returns the decimal separator that some cell of `columns` determines, by default the point.

    Cells such as 1,234 and 1.234 are ambiguous, since either character may separate thousands.
    """
    examples: dict[str, str] = {}
    ambiguous_cell = None
    for column in columns:
        cells = table.columns[column]
        for separator in ".," if cells.dtype == pl.String else "":
            if (
                separator in examples
                or not (has_separator := cells.str.contains(separator, literal=True)).any()
            ):
                continue
            is_ambiguous = cells.str.contains(_AMBIGUOUS_NUMBER_PATTERN)
            for index in (has_separator & ~is_ambiguous).arg_true():
                if _NUMBER_PATTERNS[separator].fullmatch(cells[index]):
                    examples[separator] = table.format_value(column, index)
                    break
            if (separator, delimiter) != (".", ",") and len(
                indices := (has_separator & is_ambiguous).arg_true()
            ):
                ambiguous_cell = ambiguous_cell or table.format_value(column, indices[0])
    if len(examples) > 1:
        raise UserError(
            f"The file mixes decimal points, as in {examples['.']}, "
            f"and decimal commas, as in {examples[',']}."
        )
    if ambiguous_cell and not examples:
        raise UserError(
            f"{ambiguous_cell} may contain a decimal separator or a thousands separator. "
            "Add decimal=point or decimal=comma to columns."
        )
    return next(iter(examples), ".")


def parse_numbers(table: Table, column: int, decimal_separator: str) -> np.ndarray:
    """Returns the column `column` of `table` as float64. A missing value becomes NaN."""
    cells = table.columns[column]
    if cells.dtype == pl.String:
        plain_cells = cells
        if decimal_separator == ",":
            plain_cells = cells.str.replace_many([".", ","], ["_", "."])
        numbers = plain_cells.cast(pl.Float64, strict=False)
        indices = (numbers.is_null() & cells.is_not_null()).arg_true()
        formatted_cells = cells.gather(indices)
        values_by_text = {}
        for text in formatted_cells.unique(maintain_order=True):
            values_by_text[text] = _parse_formatted_number(text, decimal_separator)
            if np.isinf(values_by_text[text]):
                break
        values = numbers.to_numpy(writable=True)
        if values_by_text:
            parsed = formatted_cells.replace_strict(values_by_text, default=np.inf, return_dtype=pl.Float64)
            values[indices.to_numpy()] = parsed.to_numpy()
    elif cells.dtype.is_numeric() or cells.dtype in (pl.Boolean, pl.Null):
        values = cells.cast(pl.Float64).to_numpy(writable=True)
    else:
        raise UserError(
            f"The column {table.header[column]!r} of {table.name} has the type {cells.dtype}. "
            "Expected one number, boolean or text in each cell."
        )
    if (is_invalid := np.isinf(values)).any():
        raise UserError(f"{table.format_value(column, is_invalid.argmax())} is not a finite number.")
    return values


def find_categories(table: Table, columns: Sequence[int]) -> list[str] | None:
    """Returns the labels in `columns` in the order of their codes, or None unless all cells are words."""
    labels = set[str]()
    for column in columns:
        cells = table.columns[column]
        if cells.dtype != pl.String or cells.head(100).str.contains(r"^-?\d").any():
            return None
        labels.update(map(normalize_text, cells.drop_nulls().unique()))
    labels -= _MISSING_MARKERS
    if not labels or not all(label[:1].isalpha() for label in labels):
        return None
    if labels - _MISSING_NUMBER_MARKERS <= _BOOLEAN_VALUES.keys() and labels & _BOOLEAN_VALUES.keys():
        return None
    if len(labels) > _MAX_CATEGORIES:
        raise UserError(
            f"The column {table.header[columns[0]]!r} of {table.name} has {len(labels):,} different texts, "
            f"such as {min(labels)[:60]!r}. The maximum number of categories is {_MAX_CATEGORIES}."
        )
    return sorted(labels)


def encode_categories(table: Table, column: int, labels: Sequence[str]) -> np.ndarray:
    """Returns the index in `labels` of each cell of the column `column`. A missing value becomes NaN."""
    cells = table.columns[column].cast(pl.String)
    codes = {}
    for text in cells.drop_nulls().unique(maintain_order=True):
        if (label := normalize_text(text)) in labels:
            codes[text] = float(labels.index(label))
        elif label not in _MISSING_MARKERS:
            cell = table.format_value(column, (cells == text).arg_true()[0])
            raise UserError(f"{cell} is not one of the run's categories, {list(labels)}.")
    return cells.replace_strict(codes, default=None, return_dtype=pl.Float64).to_numpy(writable=True)


def _parse_formatted_number(cell: str, decimal_separator: str) -> float:
    """Returns the value of `cell`, NaN if it marks a missing value, or infinity if it is invalid."""
    # Accounting formats write negative numbers in parentheses.
    text = f"-{cell[1:-1]}" if cell.startswith("(") and cell.endswith(")") else cell
    if _NUMBER_PATTERNS[decimal_separator].fullmatch(text):
        return float(text.translate(_TRANSLATIONS[decimal_separator]))
    return _BOOLEAN_VALUES.get(cell.lower(), np.nan if cell.lower() in _MISSING_NUMBER_MARKERS else np.inf)
