"""The declared bounds of an observation space, with a tolerance for rounding errors."""

from typing import Any, NamedTuple

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box

from worldmodel_rl.core import spaces

# Relative to a Box's range. For a half-open range, it is relative to max(abs(bound), 1).
_TOLERANCE = 1e-3


class LeafBounds(NamedTuple):
    """The flat float64 bounds of one Box in a space, including the tolerance."""

    leaf_index: int
    name: str
    space: Box
    low: np.ndarray
    high: np.ndarray


def get_leaf_bounds(space: Space[Any], root_name: str) -> list[LeafBounds]:
    """Returns the bounds of each Box in `space` that a value of its dtype can exceed.

    The name of a leaf is its path, starting with `root_name`.
    """
    leaf_bounds = []
    for index, (name, leaf) in enumerate(spaces.get_leaves(space, root_name).items()):
        if not isinstance(leaf, Box):
            continue
        dtype_low, dtype_high = spaces.get_dtype_range(leaf.dtype)
        if (leaf.low <= dtype_low).all() and (leaf.high >= dtype_high).all():
            continue
        low = np.clip(leaf.low.ravel().astype(np.float64), -1e300, 1e300)
        high = np.clip(leaf.high.ravel().astype(np.float64), -1e300, 1e300)
        is_finite_range = (high - low < 1e8) & (low < high)
        low_tolerance = _TOLERANCE * np.where(is_finite_range, high - low, np.maximum(abs(low), 1))
        high_tolerance = _TOLERANCE * np.where(is_finite_range, high - low, np.maximum(abs(high), 1))
        leaf_bounds.append(LeafBounds(index, name, leaf, low - low_tolerance, high + high_tolerance))
    return leaf_bounds
