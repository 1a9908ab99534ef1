"""Reads the input of a forecast: the latest rows of a log, followed by rows of planned actions."""

import itertools
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from worldmodel_rl.core.errors import UserError
from worldmodel_rl.datasets.dataset import TableSchema
from worldmodel_rl.datasets.tables import numbers
from worldmodel_rl.datasets.tables.readers import open_table
from worldmodel_rl.datasets.tables.roles import ColumnRequest, assign_roles, get_unassigned_columns
from worldmodel_rl.datasets.tables.table import Table
from worldmodel_rl.datasets.tables.times import find_time_columns, parse_times

_PERIOD_TOLERANCE = 0.5  # A fraction of the sampling period.
_LOGGER = logging.getLogger(__name__)


class PlanLayout(NamedTuple):
    """The columns of a run, and how its log was read if that was a table."""

    observation_names: Sequence[str]
    action_names: Sequence[str]
    exogenous_columns: list[int]
    schema: TableSchema | None


class Plan(NamedTuple):
    """The arguments of a forecast as [steps, columns] arrays, and the time cells of the rows to predict."""

    past_observations: np.ndarray
    past_actions: np.ndarray
    actions: np.ndarray
    exogenous: np.ndarray | None
    times: dict[str, list[str]]


def read_plan(path: Path, columns: Mapping[str, Any], layout: PlanLayout) -> Plan:
    """Reads a table that ends with the rows to predict, whose only observations are the exogenous ones.

    Args:
        path: A CSV, Parquet or Excel file. As in a log, a row's action follows its observation.
        columns: Roles and options that replace those with which the run's log was read.
        layout: The columns to read.
    """
    if not path.is_file():
        raise UserError(f"The data file {str(path)!r} does not exist.")
    request = _make_request(columns, layout)
    source = open_table(path, request)
    roles = assign_roles(request, source.sample)
    observation_columns = roles["observation"] + roles.get("exogenous", [])
    for role, found, names in (
        ("observation", observation_columns, layout.observation_names),
        ("action", roles["action"], layout.action_names),
    ):
        if len(found) != len(names):
            raise UserError(f"columns gives {len(found)} {role} columns, but the run has {list(names)}.")
    if "time" not in request.references:
        roles["time"] = find_time_columns(source.sample, get_unassigned_columns(roles, source.sample))
    table = source.read_columns(sorted(set(itertools.chain(*roles.values()))))
    value_columns = observation_columns + roles["action"]
    values = _parse_values(table, value_columns, layout, request, source.delimiter)
    observations, actions = np.hsplit(values, [len(observation_columns)])

    is_measured = ~np.isnan(np.delete(observations, layout.exogenous_columns, axis=1)).all(axis=1)
    if not is_measured.any() or is_measured[-1]:
        raise UserError(
            f"{table.name} must have rows with observations, and then a row for each step to predict, in "
            "which the observations that are not exogenous are empty."
        )
    present = int(np.flatnonzero(is_measured)[-1])
    exogenous = observations[present + 1 :, layout.exogenous_columns]
    has_exogenous = not np.isnan(exogenous).all()
    is_required = np.zeros(values.shape, bool)
    is_required[present, : len(observation_columns)] = True
    is_required[present:-1, len(observation_columns) :] = True
    is_required[present:, layout.exogenous_columns] |= has_exogenous
    for index, position in np.argwhere(is_required & np.isnan(values)):
        raise UserError(f"The cell in {table.format_cell(value_columns[position], index)} is empty.")

    # Entry i of both masks describes the step from row i to row i + 1.
    is_gap = _find_gaps(table, roles.get("time", []), request, layout.schema)
    for index in present + 1 + np.flatnonzero(is_gap[present:]):
        raise UserError(
            f"{table.format_value(roles['time'][-1], index)} is not one sampling period of the run's log "
            "after the previous row."
        )
    is_unusable = is_gap | np.isnan(values[:-1]).any(axis=1)
    for column in roles.get("unit", []) + roles.get("episode", []):
        labels = table.columns[column].to_numpy()
        is_unusable |= labels[1:] != labels[:-1]
    start = np.flatnonzero(is_unusable[:present]).max(initial=-1) + 1
    if start:
        _LOGGER.info("The history starts at row %d, after a gap or an empty cell.", table.row_numbers[start])
    return Plan(
        observations[start : present + 1],
        actions[start:present],
        actions[present:-1],
        exogenous if has_exogenous else None,
        {
            table.header[column]: [str(cell) for cell in table.columns[column][present + 1 :]]
            for column in roles.get("time", [])
        },
    )


def _make_request(columns: Mapping[str, Any], layout: PlanLayout) -> ColumnRequest:
    """Returns `columns`, with the log's columns or else the names in `layout` as defaults."""
    request = ColumnRequest.parse(columns)
    stored = ColumnRequest.parse(layout.schema["columns"] if layout.schema else {})
    references: dict[str, list[Any]] = {role: [] for role in ("reward", "terminated", "truncated")}
    references |= {"observation": [*layout.observation_names], "action": [*layout.action_names]}
    if "observation" in stored.references:
        references |= {role: stored.references.get(role, []) for role in ("observation", "exogenous")}
    if "action" in stored.references:
        references["action"] = stored.references["action"]
    return ColumnRequest(references | request.references, stored.options | request.options)


def _parse_values(
    table: Table, columns: list[int], layout: PlanLayout, request: ColumnRequest, delimiter: str
) -> np.ndarray:
    """Returns the observation and action `columns` as [rows, columns], with NaN in empty cells."""
    categories = layout.schema["categories"] if layout.schema else {}
    names = dict(zip(columns, [*layout.observation_names, *layout.action_names], strict=True))
    separator = numbers.DECIMAL_SEPARATORS.get(request.options.get("decimal", ""))
    numeric_columns = [column for column in columns if names[column] not in categories]
    separator = separator or numbers.detect_decimal_separator(table, numeric_columns, delimiter)
    return np.column_stack(
        [
            numbers.parse_numbers(table, column, separator)
            if column in numeric_columns
            else numbers.encode_categories(table, column, categories[names[column]])
            for column in columns
        ]
    )


def _find_gaps(
    table: Table, time_columns: list[int], request: ColumnRequest, schema: TableSchema | None
) -> np.ndarray:
    """Returns whether the interval [rows - 1] after each row differs from the sampling period of the log."""
    if time_columns and schema and (period := schema["period_seconds"]):
        times = parse_times(table, time_columns, request.options.get("time_format"))
        if times.is_in_seconds:
            return np.asarray(np.abs(np.diff(times.values) / period - 1) >= _PERIOD_TOLERANCE)
    return np.zeros(len(table) - 1, bool)
