"""Finds the header among the first rows of a CSV file or a worksheet."""

import statistics
from collections.abc import Iterable
from typing import NamedTuple

from worldmodel_rl.core.errors import UserError
from worldmodel_rl.datasets.tables.numbers import is_number
from worldmodel_rl.datasets.tables.roles import TABLE_ROLES, ColumnRequest, is_index
from worldmodel_rl.datasets.tables.table import normalize_text

MAX_TITLE_ROWS = 100

type NumberedRows = list[tuple[int, list[str]]]  # Non-empty rows with their 1-based row numbers.


class Header(NamedTuple):
    """The headers, which are empty if the file has none, and the number of rows that precede the data."""

    names: list[str]
    skipped_row_count: int


def find_header(rows: NumberedRows, request: ColumnRequest) -> Header | None:
    """Returns the header under which `rows` have the columns of `request`, or None if there is none."""
    required_keys = set(map(normalize_text, _get_required_names(request)))
    if not required_keys:
        return _find_header_by_indices(rows, request)
    for position, (row_number, row) in enumerate(rows):
        if required_keys <= set(map(normalize_text, row)):
            next_rows = rows[position + 1 : position + 3]
            has_units_row = len(next_rows) == 2 and _is_units_row(row, *(cells for _, cells in next_rows))
            return Header(row, next_rows[0][0] if has_units_row else row_number)
    return None


def make_missing_header_error(
    name: str, candidates: Iterable[NumberedRows], request: ColumnRequest
) -> UserError:
    """Returns the error for a file `name` in none of whose `candidates` `find_header` succeeds."""
    required_names = _get_required_names(request)
    if not required_names:
        last_index = max(map(int, request.all_references))
        return UserError(f"{name} has no rows of numbers with a column {last_index}. Indices start at 0.")
    required_keys = set(map(normalize_text, required_names))

    def score_row(row: list[str]) -> tuple[int, int]:
        return len(required_keys & set(map(normalize_text, row))), len(row)

    closest_row = max((row for rows in candidates for _, row in rows), key=score_row, default=[])
    closest_keys = set(map(normalize_text, closest_row))
    missing_name = next(name for name in required_names if normalize_text(name) not in closest_keys)
    message = f"{name} has no column {missing_name!r}. Its columns are {closest_row[:50]}."
    if any(map(is_number, closest_row)):
        message += " If it has no header, give the columns by index, starting at 0."
    return UserError(message)


def _get_required_names(request: ColumnRequest) -> list[str]:
    references = request.all_references or ["observation"]
    return [str(reference) for reference in references if not is_index(reference)]


def _is_units_row(header: list[str], row: list[str], next_row: list[str]) -> bool:
    """Returns whether `row` has no digits at the start of any cell, and text above a number of `next_row`."""
    has_text_above_number = any(
        name and cell and is_number(next_cell)
        for name, cell, next_cell in zip(header, row, next_row, strict=False)
    )
    return has_text_above_number and not any(
        is_number(cell.strip("()")) or cell[:4].isdecimal() for cell in row
    )


def _find_header_by_indices(rows: NumberedRows, request: ColumnRequest) -> Header | None:
    references = request.all_references
    indices = [int(reference) for reference in references]
    width = statistics.mode([len(row) for _, row in reversed(rows)] or [0])
    names = {reference for reference in references if isinstance(reference, str)}
    header = None
    for row_number, row in rows:
        keys = [*map(normalize_text, row)]
        # Headers can be numbers: tag numbers, or the 0, 1, 2, ... that pandas writes.
        is_range = len(row) > 2 and [*filter(None, row)] == [*map(str, range(sum(map(bool, row))))]
        has_names = names and names <= set(row) and (max(indices) >= width or set(keys) & set(TABLE_ROLES))
        if has_names or (is_range and not header):
            return Header(row, row_number)
        if len(row) <= max(indices) or sum(map(bool, row)) < len(set(indices)) - bool(header):
            continue  # A title.
        if any(is_number(row[index]) for index in indices) and len(row) >= min(width, max(indices) + 2):
            return Header(header or [""] * max(width, len(row)), row_number - 1)
        if header is None or sum(map(bool, row)) > sum(map(bool, header)):
            header = row
    return None
