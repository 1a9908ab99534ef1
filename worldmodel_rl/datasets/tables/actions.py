"""Builds the action space of a table from its values and from the stated bounds and types."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box, Discrete, MultiDiscrete, Tuple

from worldmodel_rl.core.errors import UserError, make_unknown_name_error
from worldmodel_rl.datasets.arrays import MAX_DISCRETE_ACTIONS
from worldmodel_rl.datasets.tables.table import Table

_ACTION_TYPES = ("continuous", "discrete")


def make_action_space(
    table: Table,
    columns: list[int],
    names: list[str],
    indices: np.ndarray,
    actions: np.ndarray,
    options: Mapping[str, Any],
) -> tuple[Space[Any], str]:
    """Returns the action space, and a sentence that describes it.

    Columns of one type give a `Box`, a `Discrete` or a `MultiDiscrete`. Mixed types give a `Tuple` with one
    entry for each column.

    Args:
        table: The table, for error messages.
        columns: The indices of the action columns.
        names: Their names.
        indices: [steps] The row index of each action in `table`.
        actions: [steps, columns] The logged actions.
        options: The options in `columns`, of which `action_bounds` and `action_type` apply.
    """
    low = actions.min(axis=0)
    high = actions.max(axis=0)
    bounds = _parse_bounds(options.get("action_bounds", {}), names)
    for position, (stated_low, stated_high) in bounds.items():
        # A float32 log can exceed its bounds by a rounding error.
        tolerance = 1e-6 * (stated_high - stated_low)
        values = actions[:, position]
        if (is_outside := (values < stated_low - tolerance) | (values > stated_high + tolerance)).any():
            cell = table.format_value(columns[position], indices[is_outside.argmax()])
            raise UserError(f"{cell} is outside action_bounds, {stated_low:g} to {stated_high:g}.")
        low[position] = stated_low
        high[position] = stated_high
    is_fraction = actions % 1 != 0
    has_integer_bounds = (low % 1 == 0) & (high % 1 == 0) & (np.maximum(-low, high) < 2**31)
    is_small_integer = ~is_fraction.any(axis=0) & has_integer_bounds & (high - low < MAX_DISCRETE_ACTIONS)
    types = _parse_types(options.get("action_type", {}), names)
    unstated = [position for position in range(len(names)) if position not in types]
    is_discrete = np.full(len(names), is_small_integer[unstated].all())
    for position, action_type in types.items():
        is_discrete[position] = action_type == "discrete"
        if is_discrete[position] and is_fraction[:, position].any():
            cell = table.format_value(columns[position], indices[is_fraction[:, position].argmax()])
            raise UserError(f"{cell} is not an integer, but its action_type is discrete.")
        if is_discrete[position] and not has_integer_bounds[position]:
            raise UserError(f"The discrete action {names[position]!r} must have 32-bit integer bounds.")
    descriptions = [
        f"{name!r} is {_ACTION_TYPES[int(is_discrete[position])]} "
        f"from {low[position]:g} to {high[position]:g}"
        + ("" if position in bounds else " (the logged range)")
        for position, name in enumerate(names)
    ]
    note = f"The action {'; '.join(descriptions)}."
    if is_discrete.all() or not is_discrete.any():
        return _make_leaf(low, high, is_discrete[0]), note
    return Tuple(map(_make_leaf, low[:, None], high[:, None], is_discrete, strict=True)), note


def _make_leaf(low: np.ndarray, high: np.ndarray, is_discrete: bool) -> Space[Any]:
    if not is_discrete:
        return Box(low, high, dtype=np.float64)
    sizes = (high - low + 1).astype(np.int64)
    starts = low.astype(np.int64)
    return (
        Discrete(sizes.item(), start=starts.item()) if len(sizes) == 1 else MultiDiscrete(sizes, start=starts)
    )


def _find_position(option: str, name: Any, names: list[str]) -> int:
    if name not in names:
        raise make_unknown_name_error(f"action column in {option}", str(name), names)
    return names.index(name)


def _parse_bounds(bounds: Any, names: list[str]) -> dict[int, np.ndarray]:
    """Returns (low, high) by position, from a dict by name, one pair for all, or a pair for each column."""
    positions: Sequence[int] = range(len(names))
    values = bounds
    if isinstance(bounds, Mapping):
        positions = [_find_position("action_bounds", name, names) for name in bounds]
        values = list(bounds.values())
    try:
        pairs = np.broadcast_to(np.array(values, np.float64).reshape(-1, 2), (len(positions), 2))
        is_valid = bool(np.isfinite(pairs).all() and (pairs[:, 0] < pairs[:, 1]).all())
    except TypeError, ValueError:
        is_valid = False
    if not is_valid:
        raise UserError(
            "action_bounds must be a finite (low, high) with low < high, one such pair for each action "
            f"column, or a dict of pairs by header, got {bounds!r}."
        )
    return dict(zip(positions, pairs, strict=True))


def _parse_types(types: Any, names: list[str]) -> dict[int, str]:
    """Returns the type by position, from a dict by name, one type for all, or a type for each column."""
    if not isinstance(types, Mapping):
        types = types if isinstance(types, list | tuple) else [types] * len(names)
        if len(types) != len(names):
            raise UserError(f"action_type has {len(types)} entries, but the action columns are {names}.")
        types = dict(zip(names, types, strict=True))
    for action_type in types.values():
        if action_type not in _ACTION_TYPES:
            raise make_unknown_name_error("action_type", str(action_type), _ACTION_TYPES)
    return {_find_position("action_type", name, names): value for name, value in types.items()}


def add_discrete_types(options: Mapping[str, Any], names: list[str], text_names: list[str]) -> dict[str, Any]:
    """Returns `options` in which the columns `text_names` are discrete, unless their type is stated."""
    stated = _parse_types(options.get("action_type", {}), names)
    types = dict.fromkeys(text_names, "discrete") | {
        names[position]: value for position, value in stated.items()
    }
    return {**options, "action_type": types}
