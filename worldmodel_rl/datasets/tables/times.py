"""Finds a table's time column, and converts it to numbers."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import polars as pl

from worldmodel_rl.core.errors import UserError
from worldmodel_rl.datasets.tables.numbers import detect_decimal_separator, is_number, parse_numbers
from worldmodel_rl.datasets.tables.table import Table, normalize_text

_DAY_SECONDS = 86_400
_MIN_YEAR = 1678  # The lower limit of nanosecond timestamps. %Y also matches a two-digit day or year.
_TIME_HEADER_PATTERN = re.compile(
    r"(t|time|time[ _]?stamp|date[ _]?time|(elapsed|unix|epoch)[ _]time)"
    r"([ _]*[(\[].*[)\]]|[ _](s|sec|seconds|ms|min|minutes|h|hours|utc))?"
)
_CLOCK_PATTERN = r"(?i)^(\d+):(\d\d)(?::(\d\d(?:[.,]\d+)?))?\s*([ap]m)?$"
_DATE_PATTERN = r"^\d{1,4}[-/. ]\w{1,9}[-/. ]\d{2,4}|^[A-Za-z]{3,9} \d{1,2},? \d{4}"
_UNAMBIGUOUS_DATE_FORMATS = (
    *("%Y-%m-%d", "%Y/%m/%d", "%Y.%m.%d", "%d-%b-%Y", "%d-%b-%y", "%d %b %Y", "%d %B %Y"),
    *("%b %d, %Y", "%B %d, %Y", "%b %d %Y"),
)
_CLOCK_FORMATS = (
    *(" %H:%M:%S", "T%H:%M:%S", "", " %H:%M", "T%H:%M", " %I:%M:%S %p", " %I:%M %p"),
    *(f"{separator}%H:%M:%S%.f{zone}" for separator in " T" for zone in ("", "%#z", " %#z", " UTC")),
    *("T%H:%M%#z", " %H:%M:%S,%3f", " %I:%M:%S%.f %p"),
)


class Times(NamedTuple):
    """The time of each row, or NaN, and whether it is in seconds. A numeric column's unit is unknown."""

    values: np.ndarray
    is_in_seconds: bool


class InvalidTimeError(UserError):
    """A cell is not a time. `values` has a time for each row, which is NaN for such cells."""

    def __init__(self, message: str, values: np.ndarray) -> None:
        super().__init__(message)
        self.values = values


def find_time_columns(sample: Table, candidates: Sequence[int]) -> list[int]:
    """Returns the time column among `candidates`, or a date and a time-of-day column, or an empty list.

    Raises:
        UserError: If several columns hold times, and they disagree on the order of the rows.
    """
    kinds = {column: _classify_column(sample, column) for column in candidates}
    dates = [column for column, kind in kinds.items() if kind == "date"]
    clocks = [column for column, kind in kinds.items() if kind == "clock"]
    times = {}
    options = [(date, clock) for date in dates for clock in clocks if len(dates) == len(clocks) == 1]
    named = [column for column, kind in kinds.items() if kind and _has_time_header(sample.header[column])]
    for columns in [*options, *((column,) for column in dict.fromkeys([*dates, *named]))]:
        try:
            values = parse_times(sample, columns, None).values
        except InvalidTimeError as error:
            values = error.values
        except UserError:
            continue
        directions = np.sign(np.nan_to_num(np.diff(values)))
        # A number under such a header can also be a duration, which is in no particular order.
        is_ordered = abs(directions.sum()) > 0.5 * np.abs(directions).sum()
        if directions.any() and (is_ordered or kinds[columns[0]] == "date"):
            times[columns] = values
    if not times:
        return []
    if options and options[0] in times:
        return [*options[0]]
    best = max(times, key=lambda columns: (len(np.unique(times[columns])), columns[0] in named))
    for columns, values in times.items():
        is_opposed = np.diff(values) * np.diff(times[best]) < 0
        if is_opposed.any() and (np.diff(times[best]) < 0).any() and kinds[columns[0]] == kinds[best[0]]:
            raise UserError(
                f"The columns {sample.header[best[0]]!r} and {sample.header[columns[0]]!r} of {sample.name} "
                f"order row {sample.row_numbers[is_opposed.argmax() + 1]} differently. "
                "Add time=NAME to columns."
            )
    return [*best]


def parse_times(table: Table, columns: Sequence[int], time_format: str | None) -> Times:
    """Parses `columns`: one column of times, or a date and a time of day.

    `time_format` is a `strftime` format for the first column, or None to recognize the format.
    """
    column = columns[0]
    cells = table.columns[column]
    kind = "date" if time_format else _classify_column(table, column)
    if kind == "number":
        try:
            return Times(parse_numbers(table, column, detect_decimal_separator(table, [column], ",")), False)
        except UserError as error:
            raise InvalidTimeError(str(error), cells.cast(pl.Float64, strict=False).to_numpy()) from None
    if kind == "clock":
        seconds = _parse_clock_times(table, column)
        is_known = ~np.isnan(seconds)
        if len(columns) == 1 and (seconds[is_known] < _DAY_SECONDS).all():
            seconds[is_known] = np.unwrap(seconds[is_known], period=_DAY_SECONDS)
    elif cells.dtype in (pl.Datetime, pl.Date):
        seconds = cells.dt.epoch("us").to_numpy() / 1e6
    else:
        seconds = _parse_dates(table, column, time_format)
    if len(columns) == 2:
        if kind == "clock":
            return Times(parse_times(table, columns[1:], time_format).values + seconds, True)
        if np.nansum(seconds % _DAY_SECONDS):
            raise UserError(f"The column {table.header[column]!r} of {table.name} already has a time of day.")
        seconds = seconds + _parse_clock_times(table, columns[1])
    return Times(seconds, True)


def _has_time_header(name: str) -> bool:
    return bool(_TIME_HEADER_PATTERN.fullmatch(normalize_text(name)))


def _classify_column(table: Table, column: int) -> str | None:
    """Returns "date", "clock", "number" or None, by the column's type or its first value."""
    cells = table.columns[column].drop_nulls().head(1)
    if not len(cells):
        return None
    if cells.dtype in (pl.Datetime, pl.Date):
        return "date"
    if cells.dtype in (pl.Time, pl.Duration):
        return "clock"
    if cells.dtype != pl.String:
        return "number" if cells.dtype.is_numeric() else None
    if is_number(cells[0]):
        return "number"
    return (
        "clock"
        if re.match(_CLOCK_PATTERN, cells[0])
        else "date"
        if re.match(_DATE_PATTERN, cells[0])
        else None
    )


def _parse_clock_times(table: Table, column: int) -> np.ndarray:
    """Returns the seconds of times of day or of durations."""
    cells = table.columns[column]
    if cells.dtype in (pl.Time, pl.Duration):
        return cells.cast(pl.Duration("us")).dt.total_microseconds().to_numpy() / 1e6
    hours, minutes, seconds, meridiem = (
        cells.cast(pl.String).str.extract_groups(_CLOCK_PATTERN).struct.unnest()
    )
    _validate_parsed(table, column, hours)
    hour_values = hours.cast(pl.Float64).to_numpy()
    is_afternoon = (meridiem.str.to_lowercase() == "pm").fill_null(False).to_numpy()
    hour_values = np.where(meridiem.is_null().to_numpy(), hour_values, hour_values % 12 + 12 * is_afternoon)
    second_values = seconds.str.replace(",", ".").cast(pl.Float64).fill_null(0).to_numpy()
    return 3600 * hour_values + 60 * minutes.cast(pl.Float64).to_numpy() + second_values


def _parse_dates(table: Table, column: int, time_format: str | None) -> np.ndarray:
    """Returns seconds since 1970. The rows may differ in format, but not in the order of day and month."""
    cells = table.columns[column].cast(pl.String)
    if time_format:
        try:
            results = [cells.str.to_datetime(time_format, time_unit="us", strict=False).dt.epoch("us")]
        except pl.exceptions.PolarsError as error:
            raise UserError(f"time_format={time_format!r} is invalid: {error}") from None
    elif cells.str.contains(r"^\d{1,2}[-/.]\d").any():
        results = [
            _apply_formats(cells, [mark.join([*order, year]) for mark in "/.-" for year in ("%Y", "%y")])
            for order in (("%d", "%m"), ("%m", "%d"))
        ]
    else:
        results = [_apply_formats(cells, [])]
    # If every day is at most 12, both orders parse. The wrong one spreads consecutive days over months.
    best = min(
        results,
        key=lambda result: (
            result.null_count(),
            np.ptp(result.drop_nulls().to_numpy()) if result.count() else 0,
        ),
    )
    _validate_parsed(table, column, best)
    return best.to_numpy() / 1e6


def _apply_formats(cells: pl.Series, numeric_date_formats: list[str]) -> pl.Series:
    """Returns microseconds since 1970. Stops at the first cell that no format matches, leaving nulls."""
    formats = [
        date + clock
        for date in (*numeric_date_formats, *_UNAMBIGUOUS_DATE_FORMATS)
        for clock in _CLOCK_FORMATS
    ]
    result = pl.Series(dtype=pl.Int64).extend_constant(None, len(cells))
    while len(indices := (result.is_null() & cells.is_not_null()).arg_true()):
        remaining = cells.gather(indices)
        matching = next((text for text in formats if _apply_format(remaining.head(1), text).count()), None)
        if matching is None:
            break
        formats.remove(matching)
        result.scatter(indices, _apply_format(remaining, matching))
    return result


def _apply_format(cells: pl.Series, time_format: str) -> pl.Series:
    times = cells.str.to_datetime(time_format, time_unit="us", strict=False, cache=False)
    return times.dt.epoch("us").set((times.dt.year() < _MIN_YEAR).fill_null(False), None)


def _validate_parsed(table: Table, column: int, parsed: pl.Series) -> None:
    if len(indices := (parsed.is_null() & table.columns[column].is_not_null()).arg_true()):
        raise InvalidTimeError(
            f"{table.format_value(column, indices[0])} is not a time in a known format. Correct it, or add "
            "time_format to columns, such as time_format='%d.%m.%Y %H:%M'.",
            parsed.cast(pl.Float64).to_numpy(),
        )
