"""Opens CSV, Excel and Parquet files and DataFrames as a `TableSource`."""

import csv
import datetime
import functools
import itertools
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from worldmodel_rl.core.errors import UserError, make_unknown_name_error
from worldmodel_rl.datasets.extras import import_extra
from worldmodel_rl.datasets.tables.header import (
    MAX_TITLE_ROWS,
    Header,
    NumberedRows,
    find_header,
    make_missing_header_error,
)
from worldmodel_rl.datasets.tables.roles import ColumnRequest, is_index
from worldmodel_rl.datasets.tables.table import SAMPLE_ROW_COUNT, Table, TableSource, fill_header
from worldmodel_rl.datasets.tables.text_rows import collect_columns, validate_row_widths

_EXCEL_SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
_PARQUET_SUFFIXES = (".parquet", ".pq")

type _RowReader = Callable[[], Iterator[list[str]]]


def open_table(data: Any, request: ColumnRequest) -> TableSource:
    """Opens `data`, which is a `Path` or a pandas or Polars DataFrame."""
    suffix = data.suffix.lower() if isinstance(data, Path) else None
    if suffix in _EXCEL_SUFFIXES:
        return _open_workbook(data, request)
    if "sheet" in request.options:
        raise UserError("sheet in columns applies only to an Excel file.")
    if suffix in _PARQUET_SUFFIXES:
        return _open_polars(data.name, pl.scan_parquet(data.absolute(), glob=False))
    if isinstance(data, Path):
        return _open_csv(data, request)
    if isinstance(data, pl.DataFrame | pl.LazyFrame):
        return _open_polars("the DataFrame", data.lazy())
    return _open_pandas(data)


def _open_csv(path: Path, request: ColumnRequest) -> TableSource:
    # With no header to match, a decimal comma would pass for a delimiter, so the comma is tried late.
    has_only_indices = request.all_references and all(map(is_index, request.all_references))
    candidates = []
    for delimiter in "\t;|, " if has_only_indices else ",;\t| ":
        read_rows = functools.partial(_iterate_csv_rows, path, delimiter)
        first_rows = _read_first_rows(read_rows)
        if header := find_header(first_rows, request):
            return _open_text_rows(path.name, read_rows, header, delimiter)
        if delimiter != " ":
            candidates.append(first_rows)
    raise make_missing_header_error(path.name, candidates, request)


def _iterate_csv_rows(path: Path, delimiter: str) -> Iterator[list[str]]:
    row_count = 0
    try:
        with path.open(encoding="utf-8-sig") as file:
            for row in csv.reader(file, delimiter=delimiter, skipinitialspace=True):
                row_count += 1
                yield row
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not UTF-8 text ({error.reason}). Save it as CSV UTF-8.") from None
    except csv.Error as error:
        raise UserError(
            f"Row {row_count + 1} of {path.name} has an unclosed quote or is not valid CSV: {error}."
        ) from None


def _open_workbook(path: Path, request: ColumnRequest) -> TableSource:
    calamine = import_extra("python_calamine", "excel", f"Reading {path.name}")
    try:
        with calamine.CalamineWorkbook.from_path(path) as workbook:
            names = workbook.sheet_names
            if "sheet" in request.options:
                if (name := str(request.options["sheet"])) not in names:
                    raise make_unknown_name_error("sheet", name, names)
                names = [name]
            sheets = {
                name: workbook.get_sheet_by_name(name, load_merged_cells=False).to_python(
                    skip_empty_area=False
                )
                for name in names
            }
    except calamine.CalamineError as error:
        raise UserError(f"{path} is not a readable workbook: {error}") from None
    readers = {name: functools.partial(_iterate_sheet_rows, rows) for name, rows in sheets.items()}
    first_rows = {name: _read_first_rows(read_rows) for name, read_rows in readers.items()}
    headers = {name: header for name, rows in first_rows.items() if (header := find_header(rows, request))}
    if not headers:
        raise make_missing_header_error(path.name, first_rows.values(), request)
    if len(headers) > 1:
        raise UserError(f"The sheets {list(headers)} of {path.name} all match. Add sheet=NAME to columns.")
    [(name, header)] = headers.items()
    return _open_text_rows(path.name, readers[name], header, None)


def _iterate_sheet_rows(rows: list[list[Any]]) -> Iterator[list[str]]:
    return ([*map(_format_cell, row)] for row in rows)


def _format_cell(value: Any) -> str:
    """Returns text that parses to exactly `value`, whatever the separators in the cells that are text."""
    if isinstance(value, float):
        return str(int(value)) if value.is_integer() else f"{value:.17e}"
    if isinstance(value, datetime.timedelta):
        minutes, seconds = divmod(value.total_seconds(), 60)
        return f"{minutes // 60:.0f}:{minutes % 60:02.0f}:{seconds:09.6f}"
    return str(value)


def _read_first_rows(read_rows: _RowReader) -> NumberedRows:
    rows = ((number, [cell.strip() for cell in row]) for number, row in enumerate(read_rows(), 1))
    return list(itertools.islice((item for item in rows if any(item[1])), MAX_TITLE_ROWS))


def _open_text_rows(name: str, read_rows: _RowReader, header: Header, delimiter: str | None) -> TableSource:
    def read_columns(columns: Collection[int]) -> Table:
        table, layout = collect_columns(name, read_rows(), header, columns, delimiter)
        if delimiter:
            validate_row_widths(table, layout, header)
        return table

    sample_rows = itertools.islice(read_rows(), header.skipped_row_count + SAMPLE_ROW_COUNT)
    sample, _ = collect_columns(name, sample_rows, header, range(len(header.names)), delimiter)
    return TableSource(sample, read_columns, delimiter or ";")


def _open_polars(name: str, frame: pl.LazyFrame) -> TableSource:
    def collect_frame(query: pl.LazyFrame) -> pl.DataFrame:
        try:
            return query.collect()
        except (pl.exceptions.PolarsError, OSError) as error:
            raise UserError(f"Cannot read {name}: {str(error).partition('\n')[0]}") from None

    def read_columns(columns: Collection[int]) -> Table:
        selected = collect_frame(frame.select(pl.nth(*columns)))
        return _make_table(name, sample.columns, dict(zip(columns, selected, strict=True)))

    sample = collect_frame(frame.head(SAMPLE_ROW_COUNT))
    return TableSource(_make_table(name, sample.columns, dict(enumerate(sample))), read_columns)


def _open_pandas(frame: Any) -> TableSource:
    # The levels of a named or time index follow the columns, so that the column indices are the frame's.
    series = [frame.iloc[:, column] for column in range(frame.shape[1])]
    levels = map(frame.index.get_level_values, range(frame.index.nlevels))
    series += [level.to_series() for level in levels if level.name is not None or level.dtype.kind in "mM"]
    header = ["index" if values.name is None else str(values.name) for values in series]

    def read_columns(columns: Collection[int], row_count: int | None = None) -> Table:
        converted = {column: _convert_pandas_series(series[column].iloc[:row_count]) for column in columns}
        return _make_table("the DataFrame", header, converted)

    return TableSource(read_columns(range(len(header)), SAMPLE_ROW_COUNT), read_columns)


def _convert_pandas_series(values: Any) -> pl.Series:
    """Converts through NumPy, because `polars.from_pandas` needs PyArrow and rejects mixed types."""
    kind = values.dtype.kind
    if kind in "mM":
        return pl.Series(values.to_numpy(f"{kind}8[us]"))
    if kind in "biu" and not values.hasnans:
        return pl.Series(values.to_numpy(f"{kind}{values.dtype.itemsize}"))
    if kind in "biuf":
        return pl.Series(values.to_numpy(np.float64, na_value=np.nan))
    cells = values.astype(object).where(values.notna(), "")
    return pl.Series([*map(_format_cell, cells.tolist())], dtype=pl.String)


def _make_table(name: str, header: list[str], columns: dict[int, pl.Series]) -> Table:
    for column, cells in columns.items():
        if cells.dtype in (pl.String, pl.Categorical, pl.Enum):
            columns[column] = cells.cast(pl.String).str.strip_chars().replace("", None)
        elif cells.dtype.is_float():
            columns[column] = cells.fill_nan(None)
    row_count = max(map(len, columns.values()), default=0)
    return Table(name, fill_header([name.strip() for name in header]), np.arange(row_count), columns)
