"""Converts a table of arrays, with one table row per step, to a dataset.

A table row holds an observation, the action taken in it, and the resulting reward and termination flags.
A dataset row follows the replay buffer's layout instead: it holds an action and the resulting observation,
and each episode starts with a reset row.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete

from worldmodel_rl.core import spaces
from worldmodel_rl.core.errors import UserError, make_unknown_name_error
from worldmodel_rl.datasets.dataset import Dataset

REQUIRED_ROLES = ("observation", "action")
ROLES = (*REQUIRED_ROLES, "reward", "exogenous", "terminated", "truncated", "episode", "next_observation")
MAX_DISCRETE_ACTIONS = 32  # Integer actions with a wider range are treated as continuous.
# The names that D4RL and Minari use.
_SYNONYMS = {
    "terminal": "terminated",
    "termination": "terminated",
    "timeout": "truncated",
    "truncation": "truncated",
}


def normalize_keys(mapping: Mapping[str, Any], valid_keys: tuple[str, ...]) -> dict[str, Any]:
    """Returns `mapping` with keys from `valid_keys`. Case, plurals and D4RL's names make no difference."""
    keys_by_singular = {key.removesuffix("s"): key for key in valid_keys} | _SYNONYMS
    normalized = {}
    for name, value in mapping.items():
        key = keys_by_singular.get(str(name).lower().removesuffix("s"))
        if key is None:
            raise make_unknown_name_error("data field", str(name), valid_keys)
        if key in normalized:
            raise UserError(f"The data field {key} is given twice, once as {name!r}.")
        normalized[key] = value
    return normalized


def is_auxiliary_key(key: Any) -> bool:
    """Returns whether `key` is one of D4RL's `infos` or `metadata`, which training does not use."""
    return str(key).partition("/")[0] in ("infos", "metadata")


def convert_arrays(arrays: Mapping[str, Any], has_action: np.ndarray | None = None) -> Dataset:
    """Builds a dataset from one array, or nest of arrays, per role.

    Args:
        arrays: Values by role, each with one entry per step. The optional keys `observation_space` and
            `action_space` replace the spaces that are otherwise inferred from the values.
        has_action: [rows] bool. A row without an action holds only the final observation of its episode.
    """
    arrays = {key: values for key, values in arrays.items() if not is_auxiliary_key(key)}
    table = normalize_keys(arrays, (*ROLES, "observation_space", "action_space"))
    for role in REQUIRED_ROLES:
        if role not in table:
            raise UserError(f"The data has no {role}. The required fields are {', '.join(REQUIRED_ROLES)}.")
    exogenous_columns = _append_exogenous(table) if "exogenous" in table else ()
    observation_space = table.get("observation_space")
    action_space = table.get("action_space")
    has_inferred_spaces = observation_space is None or action_space is None
    has_rewards = "reward" in table
    if has_rewards:
        rewards = _to_numeric_array("reward", table["reward"]).ravel()
    else:
        action_space = action_space or _infer_space(
            "action", table["action"], has_action if has_action is not None else slice(None)
        )
        first_leaf = spaces.flatten_value(action_space, table["action"], "The data's action")[0]
        rewards = np.zeros(len(_to_numeric_array("action", first_leaf)))
    row_count = len(rewards)
    row_indices = np.arange(row_count)
    has_action = np.ones(row_count, bool) if has_action is None else has_action
    if not has_action.any():
        raise UserError("The data contains no steps.")
    observation_space = observation_space or _infer_space("observation", table["observation"], slice(None))
    observations = _flatten_columns(
        observation_space, "observation", table["observation"], row_count, max_extra_rows=1
    )
    action_space = action_space or _infer_space("action", table["action"], has_action)
    actions = _flatten_columns(action_space, "action", table["action"], row_count)
    terminated = _read_flags(table, "terminated", row_count)
    truncated = _read_flags(table, "truncated", row_count)
    episode_ids = np.ravel(table.get("episode", np.zeros(row_count)))
    if len(episode_ids) != row_count:
        raise UserError(f"The data has {row_count:,} steps, but {len(episode_ids):,} values of episode.")
    is_last = (
        terminated
        | truncated
        | find_episode_ends(
            episode_ids,
            lambda index: f"{np.asarray(episode_ids[index]).item()!r} appears again at index {index}",
        )
    )
    # A row without an action holds the result of the previous row, even if that row ended the episode.
    is_last = np.where(has_action, is_last & np.append(has_action[1:], True), True)
    terminated = terminated | np.append(terminated[1:] & ~has_action[1:], False)
    truncated = truncated | np.append(truncated[1:] & ~has_action[1:], False)

    if "next_observation" in table:
        next_observations = _flatten_columns(
            observation_space, "observation", table["next_observation"], row_count
        )
        for name, column in observations.items():
            is_last[:-1] |= (column[1:row_count] != next_observations[name][:-1]).any(axis=1)
        is_step = has_action
    else:
        has_final_observation = all(len(column) > row_count for column in observations.values())
        is_last[-1] = True
        has_next = ~is_last | ((row_indices == row_count - 1) & has_final_observation)
        next_observations = {name: column[row_indices + has_next] for name, column in observations.items()}
        is_step = has_action & (has_next | terminated)
    is_first = np.append(True, is_last[:-1])
    start_indices = np.maximum.accumulate(np.where(is_first, row_indices, 0))
    episode_limit = int(np.max((row_indices - start_indices + 1)[truncated & has_action], initial=0))
    # If a truncated step is dropped because its next observation is unknown, truncate the previous step.
    truncated = truncated | np.append((truncated & ~is_step)[1:] & ~is_last[:-1], False)

    # The first table row of an episode yields two dataset rows: the reset and the step.
    indices = np.repeat(np.flatnonzero(is_step), 1 + is_first[is_step])
    is_reset = np.append(indices[:-1] == indices[1:], False)[: len(indices)]
    step_columns = {"reward": rewards, "terminated": terminated, "truncated": truncated, **actions}
    columns = {
        name: _select_rows(is_reset, np.zeros((), column.dtype), column[indices])
        for name, column in step_columns.items()
    }
    for name, column in observations.items():
        columns[name] = _select_rows(is_reset, column[indices], next_observations[name][indices])
    columns |= {"first": is_reset, "env": np.zeros(len(indices), int), "life_lost": np.zeros_like(is_reset)}
    return Dataset(
        observation_space,
        action_space,
        lambda: iter([columns]),
        episode_limit or None,
        has_inferred_spaces,
        has_rewards=has_rewards,
        exogenous_columns=exogenous_columns,
        notes=() if has_rewards else ("The data has no reward.",),
    )


def _append_exogenous(table: dict[str, Any]) -> tuple[int, ...]:
    """Appends the exogenous columns of `table` to its observations, and returns their indices."""
    observations = _to_numeric_array("observation", table["observation"])
    exogenous = _to_numeric_array("exogenous", table["exogenous"])
    if len(observations) != len(exogenous) or max(observations.ndim, exogenous.ndim) > 2:
        raise UserError(
            "observation and exogenous must have one row for each observation, and at most two axes, "
            f"got the shapes {observations.shape} and {exogenous.shape}."
        )
    table["observation"] = np.column_stack([observations, exogenous])
    return tuple(range(math.prod(observations.shape[1:]), table["observation"].shape[1]))


def _select_rows(mask: np.ndarray, if_true: np.ndarray, if_false: np.ndarray) -> np.ndarray:
    return np.where(mask.reshape(-1, *[1] * (if_false.ndim - 1)), if_true, if_false)


def _to_numeric_array(name: str, values: Any) -> np.ndarray:
    try:
        array = np.asarray(values)
    except ValueError as error:
        raise UserError(f"The data's {name} cannot be converted to one array: {error}") from None
    if array.dtype.kind not in "biuf" or not array.ndim:
        raise UserError(f"The data's {name} must be a numeric array with one entry per step.")
    if array.dtype.kind == "f" and len(invalid := np.argwhere(~np.isfinite(array))):
        raise UserError(f"The data's {name} is {array[*invalid[0]]} at index {invalid[0].tolist()}.")
    return array


def _flatten_columns(
    space: Space[Any], role: str, values: Any, row_count: int, max_extra_rows: int = 0
) -> dict[str, np.ndarray]:
    """Returns a [rows, size] array for each leaf of `space`, by column name."""
    spaces.validate_space(space, role)
    columns = {}
    leaf_values = spaces.flatten_value(space, values, f"The data's {role}")
    for (name, leaf), leaf_value in zip(spaces.get_leaves(space, role).items(), leaf_values, strict=True):
        array = _to_numeric_array(name, leaf_value)
        if not row_count <= len(array) <= row_count + max_extra_rows:
            raise UserError(f"The data has {row_count:,} steps, but {len(array):,} values of {name}.")
        if not spaces.is_same_shape(array.shape[1:], leaf.shape or ()):
            raise UserError(f"Each {name} has shape {array.shape[1:]}, but its space has shape {leaf.shape}.")
        columns[name] = array.reshape(len(array), -1)
    return columns


def _read_flags(table: Mapping[str, Any], role: str, row_count: int) -> np.ndarray:
    flags = _to_numeric_array(role, table.get(role, np.zeros(row_count))).ravel()
    if len(flags) != row_count or not np.isin(flags, (0, 1)).all():
        raise UserError(f"The data's {role} must be true or false for each of its {row_count:,} steps.")
    return flags.astype(bool)


def find_episode_ends(episode_ids: np.ndarray, format_repeat: Callable[[int], str]) -> np.ndarray:
    """Returns a [rows] mask of the rows after which the id changes.

    An id must not reappear. `format_repeat` describes the row index at which one does.
    """
    is_end = np.append(episode_ids[1:] != episode_ids[:-1], False)
    seen_ids = {episode_ids[0]}
    for index in (np.flatnonzero(is_end) + 1).tolist():
        if episode_ids[index] in seen_ids:
            raise UserError(
                f"The episode id {format_repeat(index)}. Sort the log by episode, and give each episode a "
                "unique id. For a table of interleaved units, add unit=NAME or time=NAME to columns."
            )
        seen_ids.add(episode_ids[index])
    return is_end


def _infer_space(role: str, values: Any, row_selector: np.ndarray | slice) -> Space[Any]:
    """Infers a space. Actions span the logged range; observations are unbounded unless they are images."""
    if isinstance(values, Mapping):
        return Dict({key: _infer_space(role, value, row_selector) for key, value in values.items()})
    array = _to_numeric_array(role, values)
    if isinstance(row_selector, slice) or len(row_selector) == len(array):
        array = array[row_selector]
    if not array.size:
        raise UserError("The data contains no steps.")
    shape = array.shape[1:] or (1,)
    if role == "observation":
        if array.dtype == bool and len(shape) == 1:
            return MultiBinary(shape[0])
        image_space: Space[Any]
        if array.dtype == np.uint8:
            image_space = Box(0.0, 255.0, shape, np.uint8)
        else:
            image_space = Box(float(min(0, array.min())), float(max(1, array.max())), shape, np.float32)
        return image_space if spaces.is_image(image_space) else Box(-np.inf, np.inf, shape, np.float64)
    low = array.min(axis=0).astype(np.float64).reshape(shape)
    high = array.max(axis=0).astype(np.float64).reshape(shape)
    if array.dtype.kind == "f" or (high - low).max() >= MAX_DISCRETE_ACTIONS:
        return Box(low, high, dtype=np.float64)
    sizes = (high - low + 1).astype(np.int64)
    starts = low.astype(np.int64)
    if sizes.size == 1:
        return Discrete(sizes.item(), start=starts.item())
    return MultiDiscrete(sizes, start=starts)
