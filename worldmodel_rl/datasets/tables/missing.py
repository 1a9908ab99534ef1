"""Handles missing cells: interpolates short runs of observations, and drops the steps that remain unknown."""

import numpy as np

from worldmodel_rl.core.errors import UserError
from worldmodel_rl.datasets.arrays import MAX_DISCRETE_ACTIONS
from worldmodel_rl.datasets.tables.table import Table

_MAX_INTERPOLATED_RUN = 3
# A column beyond these limits has another sampling rate, or its empty cells mean zero or "unchanged".
_MAX_MISSING_FRACTION = 0.5
_MAX_RUNS_PER_ROW = 0.1


def validate_missing_count(table: Table, column: int, indices: np.ndarray, is_missing: np.ndarray) -> None:
    """Raises `UserError` if `is_missing`, a mask over the rows `indices`, exceeds occasional dropouts."""
    run_count = np.sum(is_missing & ~np.append(False, is_missing[:-1]))
    if run_count > _MAX_RUNS_PER_ROW * len(indices) or is_missing.mean() > _MAX_MISSING_FRACTION:
        index = indices[is_missing.argmax()]
        problem = f"{table.format_value(column, index)} is not a value"
        if table.columns[column][int(index)] is None:
            problem = f"The cell in {table.format_cell(column, index)} is empty"
        raise UserError(
            f"{problem}. The column lacks {is_missing.sum():,} of {len(indices):,} values, which is too many "
            "to interpolate or skip. Fill them in, or leave the column out."
        )


def interpolate_short_runs(values: np.ndarray, episode_ids: np.ndarray) -> np.ndarray:
    """Fills short runs of NaN in the [rows] `values` in place, and returns the filled indices.

    Both neighbors of a run must be in its episode. A column of few integers, such as a mode, holds its
    previous value, so that no new value appears.
    """
    is_missing = np.isnan(values)
    missing = np.flatnonzero(is_missing)
    if not len(missing):
        return missing
    known = np.flatnonzero(~is_missing)
    positions = np.searchsorted(known, missing)
    before = known[np.maximum(positions - 1, 0)]
    after = known[np.minimum(positions, len(known) - 1)]
    is_fillable = (before < after) & (after - before - 1 <= _MAX_INTERPOLATED_RUN)
    is_fillable &= episode_ids[before] == episode_ids[after]
    filled = missing[is_fillable]
    if (values[known] % 1 == 0).all() and np.ptp(values[known]) < MAX_DISCRETE_ACTIONS:
        values[filled] = values[before[is_fillable]]
    else:
        values[filled] = np.interp(filled, known, values[known])
    return filled
