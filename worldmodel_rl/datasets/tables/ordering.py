"""Puts the rows of a table in time order, and finds where consecutive rows are not consecutive steps."""

import dataclasses
from collections.abc import Callable

import numpy as np
import polars as pl

from worldmodel_rl.core.errors import UserError
from worldmodel_rl.datasets.tables.table import Table, normalize_text
from worldmodel_rl.datasets.tables.times import Times

# An interval within this range, in sampling periods, is one step with jitter.
_MIN_INTERVAL = 0.25
_MAX_INTERVAL = 1.75
_MAX_IRREGULAR_FRACTION = 0.3
_MAX_RESTART_FRACTION = 0.25  # With more backward intervals than this, the rows are in no order.
_OVERLAP_INTERVAL = 0.75  # Merging two sequences that overlap in time creates intervals shorter than this.


class RepeatedTimeError(UserError):
    """Two consecutive rows have the same time and different values."""


@dataclasses.dataclass(frozen=True)
class RowOrder:
    """The rows to use, in order.

    Attributes:
        indices: The row indices in the table.
        is_start: For each of `indices`, whether the row does not follow the previous one in time.
        period: The median interval between rows, or None without times.
        notes: What was changed.
    """

    indices: np.ndarray
    is_start: np.ndarray
    period: float | None = None
    notes: tuple[str, ...] = ()


def encode_labels(table: Table, columns: list[int]) -> np.ndarray:
    """Returns an integer for each row, which is equal for rows that have the same labels in `columns`."""
    codes = np.zeros(len(table), np.int64)
    for column in columns:
        cells = table.columns[column]
        if cells.has_nulls():
            raise UserError(
                f"The cell in {table.format_cell(column, cells.is_null().arg_true()[0])} is empty."
            )
        if cells.dtype == pl.String:
            cells = cells.replace({text: normalize_text(text).rstrip(".") for text in cells.unique()})
        codes = _number_by_first_appearance(codes * (len(table) + 1) + cells.rank("dense").to_numpy())
    return codes


def order_by_unit(units: np.ndarray) -> RowOrder:
    """Groups the rows by `units`, and otherwise keeps their order."""
    indices = np.argsort(units, kind="stable")
    return RowOrder(indices, np.append(True, np.diff(units[indices]) != 0))


def order_by_time(
    table: Table, column: int, times: Times, groups: np.ndarray, values: list[np.ndarray], is_end: np.ndarray
) -> RowOrder:
    """Orders the rows of each group by time, drops duplicates, and splits at gaps.

    Args:
        table: The table, for error messages.
        column: The index of the time column.
        times: The time of each row.
        groups: [rows] Equal for the rows of one unit and episode.
        values: The [rows] values of each column that is used. Duplicate rows are equal in all of them.
        is_end: [rows] Whether an episode is marked as ended at the row, so that the time may restart.

    Raises:
        RepeatedTimeError: If two rows of a group have the same time and different values.
        UserError: If many times are missing, or there is no common sampling period.
    """

    def get_intervals(indices: np.ndarray) -> np.ndarray:
        """Returns the time from each row to the next, which is NaN between groups."""
        return np.where(np.diff(groups[indices]) == 0, np.diff(times.values[indices]), np.nan)

    def find_duplicates(indices: np.ndarray) -> np.ndarray:
        """Returns whether each row after the first repeats the previous one."""
        is_duplicate = get_intervals(indices) == 0
        earlier = indices[:-1][is_duplicate]
        later = indices[1:][is_duplicate]
        is_equal = [np.isclose(array[earlier], array[later], 0, 0, equal_nan=True) for array in values]
        is_duplicate[is_duplicate] = np.all(is_equal, axis=0)
        return is_duplicate

    name = repr(table.header[column])
    notes = []
    indices = np.flatnonzero(~np.isnan(times.values))
    if len(indices) < len(table):
        first_index = np.isnan(times.values).argmax()
        if len(indices) < 0.9 * len(table):
            raise UserError(f"The cell in {table.format_cell(column, first_index)} is empty.")
        notes.append(f"Dropped {table.format_rows(np.flatnonzero(np.isnan(times.values)))} with no {name}.")
    file_indices = indices
    indices = _group_rows(file_indices, groups)
    intervals = get_intervals(indices)
    if np.sum(intervals < 0) > np.sum(intervals > 0):
        indices = _group_rows(file_indices[::-1], groups)
    indices = _sort_unless_time_restarts(
        indices, times.values, groups, is_end, get_intervals, find_duplicates
    )
    if (np.diff(indices)[np.diff(groups[indices]) == 0] < 0).any():
        notes.append(f"Sorted the rows by {name}.")
    if (is_duplicate := find_duplicates(indices)).any():
        notes.append(f"Dropped {table.format_rows(indices[1:][is_duplicate], 'duplicate row')}.")
        indices = indices[np.append(True, ~is_duplicate)]

    order = _split_at_gaps(table, column, times, indices, get_intervals(indices), is_end)
    return dataclasses.replace(order, notes=(*notes, *order.notes))


def _split_at_gaps(
    table: Table, column: int, times: Times, indices: np.ndarray, intervals: np.ndarray, is_end: np.ndarray
) -> RowOrder:
    """Finds the sampling period of the ordered rows `indices`, and the `intervals` that are not one step."""
    name = repr(table.header[column])
    is_in_episode = ~is_end[indices[:-1]] & ~np.isnan(intervals)
    if (is_repeated := (intervals == 0) & is_in_episode).any():
        earlier, later = indices[is_repeated.argmax() :][:2]
        raise RepeatedTimeError(
            f"The time {table.format_value(column, later)} is also that of row {table.row_numbers[earlier]}, "
            "which has other values."
        )
    is_start = np.append(True, np.isnan(intervals))
    if not (is_forward := (intervals > 0) & is_in_episode).any():
        return RowOrder(indices, is_start)
    period = float(np.quantile(intervals[is_forward], 0.5, method="lower"))
    period_text = f"{period:.4g} s" if times.is_in_seconds else f"{period:.4g}"
    is_break = is_in_episode & ((intervals < _MIN_INTERVAL * period) | (intervals > _MAX_INTERVAL * period))
    if is_break.sum() > max(1, _MAX_IRREGULAR_FRACTION * is_in_episode.sum()):
        cell = table.format_cell(column, indices[is_break.argmax() + 1])
        raise UserError(
            f"The sampling is irregular: {is_break.sum():,} of {is_in_episode.sum():,} intervals are far "
            f"from the median of {period_text}, first at {cell}."
        )
    notes = [f"The time column is {name}, with a sampling period of {period_text}."]
    for noun, mask in (("gap", intervals > period), ("restart or early sample", intervals < period)):
        if (mask & is_break).any():
            rows = table.format_rows(indices[1:][mask & is_break])
            notes.append(f"Started a new episode at {rows}, after a {noun} in {name}.")
    return RowOrder(indices, is_start | np.append(False, is_break), period, tuple(notes))


def _sort_unless_time_restarts(
    indices: np.ndarray,
    times: np.ndarray,
    groups: np.ndarray,
    is_end: np.ndarray,
    get_intervals: Callable[[np.ndarray], np.ndarray],
    find_duplicates: Callable[[np.ndarray], np.ndarray],
) -> np.ndarray:
    """Sorts each group by time, unless that would interleave sequences that overlap in time.

    Those come from a clock that restarts with each experiment, or that is set back when summer time ends.
    """
    intervals = get_intervals(indices)
    is_backward = (intervals < 0) & ~is_end[indices[:-1]]
    if not is_backward.any():
        return indices
    sorted_indices = indices[np.lexsort([times[indices], _number_by_first_appearance(groups[indices])])]
    if is_backward.mean() > _MAX_RESTART_FRACTION or not (intervals > 0).any():
        return sorted_indices
    limit = _OVERLAP_INTERVAL * np.median(intervals[intervals > 0])

    def count_overlaps(order: np.ndarray) -> int:
        return int(np.sum((np.abs(get_intervals(order)) < limit) & ~find_duplicates(order)))

    return indices if count_overlaps(sorted_indices) > count_overlaps(indices) else sorted_indices


def _group_rows(indices: np.ndarray, groups: np.ndarray) -> np.ndarray:
    return indices[np.argsort(_number_by_first_appearance(groups[indices]), kind="stable")]


def _number_by_first_appearance(codes: np.ndarray) -> np.ndarray:
    _, first_indices, inverse = np.unique(codes, return_index=True, return_inverse=True)
    return np.argsort(np.argsort(first_indices))[inverse]
