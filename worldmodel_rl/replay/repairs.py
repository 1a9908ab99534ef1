"""The replacements that a replay buffer returns in place of suspect readings."""

from typing import NamedTuple

import numpy as np


class Repair(NamedTuple):
    """The suspect readings of one scalar column.

    Attributes:
        field: The replay column: "reward", or a leaf of the observation.
        element: The flat index within that leaf.
        column: The index among the observation's columns, or None for the reward.
        rows: The ascending replay indices of the readings.
        recorded: Their stored values.
        replacements: The values that are returned instead.
    """

    field: str
    element: int
    column: int | None
    rows: np.ndarray
    recorded: np.ndarray
    replacements: np.ndarray

    def replace_values(self, values: np.ndarray, indices: np.ndarray) -> None:
        """Overwrites the suspect readings in `values`, which holds `field` at the replay `indices`."""
        positions = np.minimum(np.searchsorted(self.rows, indices), len(self.rows) - 1)
        is_suspect = self.rows[positions] == indices
        element = np.unravel_index(self.element, values.shape[np.ndim(indices) :])
        values[(is_suspect, *element)] = self.replacements[positions[is_suspect]]


def find_first_changed_row(old: list[Repair], new: list[Repair]) -> int | None:
    """Returns the lowest replay index at which the repairs `old` and `new` differ, if they do."""
    old_entries, new_entries = (
        {
            (row, repair.column, value)
            for repair in repairs
            for row, value in zip(repair.rows.tolist(), repair.replacements.tolist(), strict=True)
        }
        for repairs in (old, new)
    )
    return min((row for row, _, _ in old_entries ^ new_entries), default=None)
