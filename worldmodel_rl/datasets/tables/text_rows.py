"""Collects rows of text into columns, and rejects rows whose cells may be in the wrong column."""

import itertools
import re
from collections.abc import Collection, Iterator

import numpy as np
import polars as pl

from worldmodel_rl.config.hparams import MAX_REAL_STEPS
from worldmodel_rl.core.errors import UserError
from worldmodel_rl.datasets.tables.header import Header
from worldmodel_rl.datasets.tables.numbers import is_number
from worldmodel_rl.datasets.tables.table import Table, fill_header

_CHUNK_CELL_COUNT = 50_000
_SUMMARY_PATTERN = r"(?i)^(totals?|grand\s+total|sum|average|mean):*$"
_MAX_ROWS = 2 * MAX_REAL_STEPS  # Each step can be followed by a row that holds only an observation.
# Above this fraction, short rows come from a writer that omits trailing empty cells.
_MAX_SHORT_ROW_FRACTION = 0.1


def collect_columns(
    name: str, rows: Iterator[list[str]], header: Header, columns: Collection[int], delimiter: str | None
) -> tuple[Table, np.ndarray]:
    """Reads the non-empty rows that follow `header`.

    Args:
        name: The file name.
        rows: All rows of the file, including empty ones.
        header: The file's header.
        columns: The indices of the columns to keep.
        delimiter: The delimiter of a CSV file, or None for a worksheet.

    Returns:
        The table, and a [rows, 3] array for `validate_row_widths`: the number of cells in each row, that
        number without trailing empty cells, and whether the last non-empty cell is numeric.
    """
    rows = itertools.islice(rows, header.skipped_row_count, None)
    first_row_number = header.skipped_row_count + 1
    row_numbers = [np.zeros(0, np.int64)]
    layouts = [np.zeros([0, 3], np.int32)]
    chunks = {column: [pl.Series(dtype=pl.String)] for column in columns}
    first_name = next(filter(None, header.names), "")
    row_count = 0
    while chunk := list(itertools.islice(rows, 1 + _CHUNK_CELL_COUNT // len(header.names))):
        widths = np.fromiter(map(len, chunk), np.int64, len(chunk))
        ends = np.cumsum(widths)
        starts = ends - widths
        # The appended empty cell stands for the cells that a short row lacks.
        cells = pl.Series([*itertools.chain.from_iterable(chunk), ""], dtype=pl.String).str.strip_chars()
        if delimiter:
            for index in cells.str.contains("\n", literal=True).arg_true():
                row_number = first_row_number + int(np.searchsorted(ends, index, "right"))
                _validate_multiline_cell(name, cells[index], row_number, header, delimiter)
        filled_indices = np.flatnonzero(cells.str.len_bytes().to_numpy())
        first_filled = np.searchsorted(filled_indices, starts)
        last_filled = np.searchsorted(filled_indices, ends) - 1
        kept = np.flatnonzero(first_filled <= last_filled)
        labels = cells.gather(filled_indices[first_filled[kept]])
        if len(summaries := labels.str.contains(_SUMMARY_PATTERN).arg_true()):
            raise UserError(
                f"Row {first_row_number + kept[summaries[0]]} starts with {labels[summaries[0]]!r} and "
                "looks like a summary. Remove it."
            )
        # Concatenated exports repeat the header.
        candidates = kept[(labels == first_name).to_numpy()]
        repeats = [index for index in candidates if [cell.strip() for cell in chunk[index]] == header.names]
        kept = np.setdiff1d(kept, repeats, assume_unique=True)
        last_indices = filled_indices[last_filled[kept]]
        ends_with_number = (
            cells.gather(last_indices).str.contains(r"^[-+]?[\d.,]+([eE][-+]?\d+)?$").to_numpy()
        )
        layout = [widths[kept], last_indices - starts[kept] + 1, ends_with_number]
        layouts.append(np.stack(layout, 1, dtype=np.int32))
        row_numbers.append(first_row_number + kept)
        for column, column_chunks in chunks.items():
            column_chunks.append(cells.gather(np.where(column < widths, starts + column, ends[-1])[kept]))
        first_row_number += len(chunk)
        row_count += len(kept)
        if row_count > _MAX_ROWS:
            raise UserError(f"{name} exceeds the limit of {MAX_REAL_STEPS:,} steps.")
    series = {column: pl.concat(chunks.pop(column), rechunk=True).replace("", None) for column in columns}
    return Table(name, fill_header(header.names), np.concatenate(row_numbers), series), np.concatenate(
        layouts
    )


def validate_row_widths(table: Table, layout: np.ndarray, header: Header) -> None:
    """Raises `UserError` if an extra or a missing cell may have shifted the values of a row.

    Writers differ in whether they add or omit trailing empty cells, so a row of another width is accepted
    if the other rows show that nothing was shifted.
    """
    if not len(table):
        return
    widths, filled_widths, ends_with_number = layout.T
    named_width = max(
        (index + 1 for index, name in enumerate(header.names) if name), default=len(header.names)
    )
    usual_width = max(named_width, int(np.bincount(widths).argmax()))
    is_usual = widths == usual_width
    is_long = widths > usual_width
    has_unnamed_value = filled_widths > named_width
    is_shifted = has_unnamed_value & ((widths > len(header.names)) | (is_long & (ends_with_number == 1)))
    # Without its extra cells, the row would end in as many empty cells as some other row does.
    unshifted_widths = filled_widths - (widths - usual_width)
    is_shifted |= is_long & ~has_unnamed_value & np.isin(unshifted_widths, filled_widths[is_usual])
    is_short = widths < named_width
    is_always_full = ((filled_widths >= named_width) & (ends_with_number == 1))[~is_short].all()
    if is_always_full and is_short.mean() <= _MAX_SHORT_ROW_FRACTION:
        # A shorter row, and the last one, can hold only the final observation of an episode.
        is_shifted |= (
            (widths == named_width - 1) & (filled_widths == widths) & (np.arange(len(table)) < len(table) - 1)
        )
    if is_shifted.any():
        index = is_shifted.argmax()
        expected = usual_width if is_long[index] else named_width
        raise UserError(
            f"Row {table.row_numbers[index]} has {widths[index]} cells, but {table.name} has {expected} "
            "columns, so its values may be in the wrong columns. Quote any cell that contains the delimiter, "
            "and keep the delimiter of an empty cell."
        )


def _validate_multiline_cell(name: str, cell: str, row_number: int, header: Header, delimiter: str) -> None:
    """Raises `UserError` if the quoted `cell` contains rows of the table and not merely several lines."""
    first_line, _, later_lines = cell.partition("\n")
    has_number = any(is_number(part.strip()) for part in re.split(f"[\n{delimiter}]", later_lines))
    if has_number and cell.count(delimiter) >= sum(map(bool, header.names)) - 1:
        raise UserError(
            f"Row {row_number} of {name} has an unclosed quote before {first_line[:60]!r}, so that cell "
            "contains the rows after it. Close or remove the quote."
        )
