"""The structured dtype in which runs and datasets store a step."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import Space

from worldmodel_rl.core import spaces

FLAG_COLUMNS = ("first", "terminated", "truncated", "life_lost")


def make_row_dtype(
    observation_space: Space[Any],
    action_space: Space[Any],
    callbacks: Mapping[str, tuple[int, ...]] | None = None,
) -> np.dtype:
    """Returns the dtype of a row: env index, flags, reward, action, callback results and observation.

    `callbacks` maps the name of each step callback to the shape of its result.
    """
    fields: list[Any] = [
        ("env", np.int32),
        *((name, np.bool_) for name in FLAG_COLUMNS),
        ("reward", np.float32),
        *_make_leaf_fields(action_space, "action"),
        *((f"callbacks/{name}", np.float64, shape) for name, shape in (callbacks or {}).items()),
        *_make_leaf_fields(observation_space, "observation"),
    ]
    return np.dtype(fields)


def _make_leaf_fields(space: Space[Any], prefix: str) -> list[Any]:
    return [(name, leaf.dtype, leaf.shape) for name, leaf in spaces.get_leaves(space, prefix).items()]
