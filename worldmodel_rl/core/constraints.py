"""The setting `constraints`: lower and upper limits on observation columns."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import Space

from worldmodel_rl.core import columns, spaces
from worldmodel_rl.core.errors import UserError

VIOLATIONS_KEY = "constraint_violations"
INTERVENTIONS_KEY = "constraint_interventions"

_EXAMPLE = "{'room_temp': (16, 26), 2: (None, 328)}, or on the command line {room_temp: [16, 26]}"


@dataclasses.dataclass(frozen=True, eq=False)
class Constraints:
    """Inclusive limits on columns of the observations of `space`.

    Attributes:
        space: The observation space.
        columns: The index of each constrained column.
        names: The header, index or path of each.
        low: [columns]: the lower limits, -inf where there is none.
        high: [columns]: the upper limits, inf where there is none.
    """

    space: Space[Any]
    columns: list[int]
    names: list[str]
    low: np.ndarray
    high: np.ndarray

    def find_violations(self, observations: Any) -> np.ndarray:
        """Returns whether each constrained column of `observations` [batch, ...] is outside its limits."""
        leaves = spaces.flatten_value(self.space, observations)
        values = np.hstack([np.reshape(leaf, [len(leaf), -1]) for leaf in leaves])[:, self.columns]
        return np.asarray((values < self.low) | (values > self.high))

    def to_json(self) -> dict[str, list[float | None]]:
        """Returns `[low, high]` by column name, with None for a missing limit."""
        return {
            name: [float(limit) if math.isfinite(limit) else None for limit in limits]
            for name, *limits in zip(self.names, self.low, self.high, strict=True)
        }


def normalize_constraints(setting: Any) -> dict[str, list[float | None]] | None:
    """Returns the value of `constraints` as it is stored: `[low, high]` by text key, or None if it is empty.

    Raises:
        UserError: If `setting` is not a mapping to pairs of increasing limits.
    """
    if setting is None:
        return None
    if not isinstance(setting, Mapping):
        raise UserError(f"constraints must map columns to limits, such as {_EXAMPLE}. Got {setting!r}.")
    return {str(column): _parse_limits(column, limits) for column, limits in setting.items()} or None


def parse_constraints(setting: Any, space: Space[Any], headers: Sequence[str] = ()) -> Constraints | None:
    """Resolves the columns of the setting `constraints`. A column that is named twice has both limits.

    Args:
        setting: The value of `constraints`.
        space: The observation space.
        headers: The header of each column, if the data has headers.

    Raises:
        UserError: If `setting` is malformed, a column is unknown or discrete, or its limits are disjoint.
    """
    normalized = normalize_constraints(setting)
    if normalized is None:
        return None
    names = list(headers) or columns.get_column_names(space)
    is_continuous = columns.get_continuous_mask(space)
    low = np.full(len(names), -np.inf)
    high = np.full(len(names), np.inf)
    for reference, (lower_limit, upper_limit) in normalized.items():
        for index in columns.find_columns("constraints", reference, space, headers):
            if not is_continuous[index]:
                raise UserError(f"constraints requires continuous columns, but {names[index]!r} is discrete.")
            low[index] = max(low[index], -np.inf if lower_limit is None else lower_limit)
            high[index] = min(high[index], np.inf if upper_limit is None else upper_limit)
            if low[index] >= high[index]:
                raise UserError(f"constraints gives column {names[index]!r} ranges that do not overlap.")
    indices = np.flatnonzero(np.isfinite(low) | np.isfinite(high)).tolist()
    return Constraints(space, indices, [names[index] for index in indices], low[indices], high[indices])


def _parse_limits(column: Any, limits: Any) -> list[float | None]:
    error = UserError(
        f"The constraints of column {column!r} must be (low, high) with low < high, and None for at most one "
        f"of them, got {limits!r}. For example: {_EXAMPLE}."
    )
    if not isinstance(limits, list | tuple | np.ndarray):
        raise error
    try:
        low, high = (
            default if str(limit) == "None" else float(limit)
            for limit, default in zip(limits, (-math.inf, math.inf), strict=True)
        )
    except TypeError, ValueError:
        raise error from None
    if not low < high or (math.isinf(low) and math.isinf(high)):
        raise error
    return [limit if math.isfinite(limit) else None for limit in (low, high)]
