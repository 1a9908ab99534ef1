"""Converts a table of any format to a dataset: parse the cells, order the rows, repair, and split."""

import dataclasses
import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np
import polars as pl

from worldmodel_rl.core import spaces
from worldmodel_rl.core.errors import UserError
from worldmodel_rl.datasets.arrays import convert_arrays, find_episode_ends
from worldmodel_rl.datasets.dataset import Dataset, TableSchema
from worldmodel_rl.datasets.tables import actions, missing, numbers, ordering
from worldmodel_rl.datasets.tables.readers import open_table
from worldmodel_rl.datasets.tables.roles import (
    FLAG_ROLES,
    ColumnRequest,
    RoleColumns,
    assign_roles,
    get_role_names,
    get_unassigned_columns,
)
from worldmodel_rl.datasets.tables.table import Table
from worldmodel_rl.datasets.tables.times import InvalidTimeError, Times, find_time_columns, parse_times

_STEP_ROLES = ("action", "reward", "next_observation")  # Empty in the row of an episode's final observation.
_NUMERIC_ROLES = ("observation", *_STEP_ROLES, *FLAG_ROLES)
_MIN_COARSE_REPEAT_FRACTION = 0.1

type _Arrays = dict[str, np.ndarray]  # [rows, columns] by role.


def read_table(data: Any, columns: Mapping[str, Any], schema: TableSchema | None) -> Dataset:
    """Reads a table.

    Args:
        data: The `Path` of a CSV, Parquet or Excel file, or a pandas or Polars DataFrame.
        columns: The headers or indices of each role, and options such as `decimal`.
        schema: The schema of an earlier table, whose category codes apply, and whose roles are the defaults.
    """
    request = ColumnRequest.parse(columns)
    if schema:
        earlier = ColumnRequest.parse(schema["columns"])
        request = ColumnRequest(earlier.references | request.references, earlier.options | request.options)
    source = open_table(data, request)
    roles = assign_roles(request, source.sample)
    unassigned_columns = get_unassigned_columns(roles, source.sample)
    if "time" not in request.references and (found := find_time_columns(source.sample, unassigned_columns)):
        roles["time"] = found
    table = source.read_columns(sorted(set(itertools.chain(*roles.values()))))
    if not len(table):
        raise UserError(f"{table.name} contains no steps.")
    names = {
        role: get_role_names(request, roles, table.header, role)
        for role in ("observation", "exogenous", "action")
    }
    exogenous_start = len(roles["observation"])
    roles["observation"] = roles["observation"] + roles.pop("exogenous", [])
    names["observation"] += names.pop("exogenous")

    decimal = numbers.DECIMAL_SEPARATORS.get(request.options.get("decimal", ""))
    arrays, categories = _parse_cells(
        table, roles, names, schema["categories"] if schema else {}, decimal, source.delimiter
    )
    units = ordering.encode_labels(table, roles.get("unit", []))
    episodes = ordering.encode_labels(table, roles.get("unit", []) + roles.get("episode", []))
    order, is_in_seconds = _order_rows(table, source.sample, request, roles, arrays, units, episodes)
    notes = [*order.notes]
    if units.any():
        notes.append(f"Separated {units.max() + 1:,} units by {table.header[roles['unit'][0]]!r}.")
    for name, labels in categories.items():
        notes.append(
            f"Coded {name!r} as {', '.join(f'{label}={code}' for code, label in enumerate(labels))}."
        )
    arrays = {role: array[order.indices] for role, array in arrays.items()}
    arrays, indices, has_action = _repair_rows(table, roles, arrays, order, episodes[order.indices], notes)

    text_names = [
        name
        for name, column in zip(names["action"], roles["action"], strict=True)
        if name in categories or _is_switch(table.columns[column])
    ]
    options = actions.add_discrete_types(request.options, names["action"], text_names)
    action_space, action_note = actions.make_action_space(
        table, roles["action"], names["action"], indices[has_action], arrays["action"][has_action], options
    )
    fields: dict[str, Any] = {**arrays, "action_space": action_space}
    if spaces.is_nested(action_space):
        fields["action"] = tuple(arrays["action"].T)
    dataset = convert_arrays(fields, has_action)
    return dataclasses.replace(
        dataset,
        observation_names=tuple(names["observation"]),
        action_names=tuple(names["action"]),
        exogenous_columns=tuple(range(exogenous_start, len(names["observation"]))),
        notes=(f"Read {len(table):,} rows of {table.name}.", *notes, action_note, *dataset.notes),
        table_schema=TableSchema(
            columns=request.references
            | {
                name: request.options[name]
                for name in ("decimal", "time_format", "action_type")
                if name in request.options
            },
            categories=categories,
            period_seconds=order.period if is_in_seconds else None,
        ),
    )


def _is_switch(cells: pl.Series) -> bool:
    """Returns whether `cells` are on and off."""
    return cells.dtype == pl.String and str(cells.drop_nulls().first()).lower() in ("on", "off")


def _parse_cells(
    table: Table,
    roles: RoleColumns,
    names: Mapping[str, list[str]],
    known_categories: Mapping[str, list[str]],
    decimal_separator: str | None,
    delimiter: str,
) -> tuple[_Arrays, dict[str, list[str]]]:
    """Returns the values of the numeric roles, with NaN where missing, and the labels of text columns."""
    values: dict[int, np.ndarray] = {}
    categories = {}
    for role, role_names in names.items():
        for position, name in enumerate(role_names):
            # An observation and the next one share their codes.
            columns = [roles[key][position] for key in (role, f"next_{role}") if key in roles]
            if labels := known_categories.get(name) or numbers.find_categories(table, columns):
                categories[name] = labels
                values |= {column: numbers.encode_categories(table, column, labels) for column in columns}
    numeric_roles = {role: roles[role] for role in _NUMERIC_ROLES if role in roles}
    columns = [
        column for column in dict.fromkeys(itertools.chain(*numeric_roles.values())) if column not in values
    ]
    separator = decimal_separator or numbers.detect_decimal_separator(table, columns, delimiter)
    values |= {column: numbers.parse_numbers(table, column, separator) for column in columns}
    for column in itertools.chain(*(roles.get(role, []) for role in FLAG_ROLES)):
        is_invalid = ~np.isin(values[column], (0, 1)) & table.columns[column].is_not_null().to_numpy()
        if is_invalid.any():
            raise UserError(
                f"The cell in {table.format_cell(column, is_invalid.argmax())} must be true or false."
            )
    arrays = {
        role: np.stack([values[column] for column in columns], 1) for role, columns in numeric_roles.items()
    }
    return arrays, categories


def _find_done_rows(arrays: _Arrays) -> np.ndarray:
    is_done = np.zeros(len(arrays["action"]), bool)
    for role in arrays.keys() & FLAG_ROLES:
        is_done |= arrays[role][:, 0] == 1
    return is_done


def _find_observation_only_rows(arrays: _Arrays) -> np.ndarray:
    return np.isnan(np.hstack([arrays[role] for role in ("action", "reward") if role in arrays])).all(axis=1)


def _order_rows(
    table: Table,
    sample: Table,
    request: ColumnRequest,
    roles: RoleColumns,
    arrays: _Arrays,
    units: np.ndarray,
    episodes: np.ndarray,
) -> tuple[ordering.RowOrder, bool]:
    """Returns the order of the rows, and whether its period is in seconds.

    A time column that the user did not name is ignored if it cannot serve as a clock, provided that nothing
    suggests that the rows are out of order.
    """
    notes = []
    if "time" in roles:
        is_stated = "time" in request.references
        is_end = _find_done_rows(arrays) | _find_observation_only_rows(arrays)
        values = [column for array in arrays.values() for column in array.T]
        times = None
        try:
            times = parse_times(table, roles["time"], request.options.get("time_format"))
            order = ordering.order_by_time(table, roles["time"][-1], times, episodes, values, is_end)
        except UserError as error:
            if isinstance(error, InvalidTimeError):
                times = Times(error.values, False)
            advice = ""
            unit_name = None
            is_conflict = False
            if times is not None and isinstance(error, ordering.RepeatedTimeError):
                # Timestamps that are coarser than the sampling repeat throughout.
                is_conflict = np.mean(np.diff(times.values) == 0) < _MIN_COARSE_REPEAT_FRACTION
                unit_name = _find_unit_column(sample, roles)
                advice = f" If the log has several units, add unit={unit_name or 'NAME'} to columns."
            is_backward = (
                times is not None
                and ((np.diff(times.values) < 0) & (np.diff(episodes) == 0) & ~is_end[:-1]).any()
            )
            if is_stated or unit_name or is_backward or is_conflict:
                raise UserError(
                    f"{error}{advice} To take the rows as equal steps in their present order, set time to ''."
                ) from None
            notes.append(f"Took the rows as equal steps in their present order. {error}")
        else:
            return order, times.is_in_seconds
    order = ordering.order_by_unit(units)
    if "episode" in roles:
        [column] = roles["episode"]
        find_episode_ends(
            episodes[order.indices],
            lambda index: (
                f"{str(table.columns[column][int(order.indices[index])])!r} appears again at "
                f"row {table.row_numbers[order.indices[index]]}"
            ),
        )
    return dataclasses.replace(order, notes=tuple(notes)), False


def _find_unit_column(sample: Table, roles: RoleColumns) -> str | None:
    """Returns the header of an unassigned column whose few values distinguish the rows of equal time."""
    times = [sample.columns[column] for column in roles["time"]]
    for column in get_unassigned_columns(roles, sample):
        cells = sample.columns[column]
        if not cells.dtype.is_nested() and 1 < cells.n_unique() <= len(sample) / 2:
            keys = pl.DataFrame({str(index): series for index, series in enumerate([cells, *times])})
            if keys.n_unique() == len(sample) > keys.drop("0").n_unique():
                return sample.header[column]
    return None


def _repair_rows(
    table: Table,
    roles: RoleColumns,
    arrays: _Arrays,
    order: ordering.RowOrder,
    episodes: np.ndarray,
    notes: list[str],
) -> tuple[_Arrays, np.ndarray, np.ndarray]:
    """Interpolates or drops what is missing, and appends what was done to `notes`.

    Returns:
        The arrays for `convert_arrays`, including `episode`; the table row index of each of their rows; and
        whether each row has an action.
    """
    indices = order.indices
    is_done = _find_done_rows(arrays)
    is_observation_only = _find_observation_only_rows(arrays)
    follows_done = np.append(False, is_done[:-1])
    is_new_episode = order.is_start | np.append(True, np.diff(episodes) != 0)
    is_final = is_observation_only & (is_done | follows_done | np.append(is_new_episode[1:], True))
    is_first = is_new_episode | (follows_done & ~is_final) | np.append(False, is_final[:-1])

    episode_ids = np.cumsum(is_first)
    for column, values in zip(roles["observation"], arrays["observation"].T, strict=True):
        missing.validate_missing_count(table, column, indices, np.isnan(values))
        if len(filled := missing.interpolate_short_runs(values, episode_ids)):
            rows = table.format_rows(indices[filled])
            notes.append(f"Filled the missing {table.header[column]!r} in {rows} from adjacent rows.")
    has_observation = ~np.isnan(arrays["observation"]).any(axis=1)
    if not has_observation.all():
        rows = table.format_rows(indices[~has_observation])
        notes.append(f"Dropped {rows} with a missing observation, and started a new episode after each run.")

    has_action = has_observation & ~is_final
    for role in (role for role in _STEP_ROLES if role in roles):
        for column, values in zip(roles[role], arrays[role].T, strict=True):
            is_missing = np.isnan(values) & has_observation & ~is_final
            missing.validate_missing_count(table, column, indices, is_missing)
            has_action &= ~is_missing
            if is_missing.any():
                rows = table.format_rows(indices[is_missing])
                notes.append(f"Ended the episode at {rows} with a missing {table.header[column]!r}.")
    if not has_action.any():
        raise UserError(f"{table.name} contains no steps.")

    # A row without an action is kept only as the result of the previous row's action.
    is_result = has_observation & np.append(False, has_action[:-1]) & ~order.is_start
    is_result &= np.where(follows_done, is_final, ~is_new_episode)
    is_kept = has_action | is_result
    for role in arrays.keys() & FLAG_ROLES:
        arrays[role][~has_action & ~is_final] = 0
    kept_arrays = {role: np.nan_to_num(array[is_kept], copy=False) for role, array in arrays.items()}
    kept_arrays["episode"] = np.cumsum(is_new_episode | ~is_kept)[is_kept]
    return kept_arrays, indices[is_kept], has_action[is_kept]
