"""Maps pressed keys to actions."""

from collections.abc import Sequence, Set
from typing import Any

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box, Discrete

from worldmodel_rl.core import spaces

_KEY_MEANINGS = {"w": "UP", "a": "LEFT", "s": "DOWN", "d": "RIGHT", "space": "FIRE"}
_AXIS_KEYS = (("a", "d"), ("s", "w"), ("", "space"))  # The keys for each axis's lower and upper bound.


class Keymap:
    """Maps the keys "w", "a", "s", "d", "space" and the digits to actions in `action_space`.

    With `action_meanings` such as "UPFIRE", the keys emulate a joystick. Otherwise A and D select the first
    and last discrete action, or the bounds of the first action dimension. S and W control the second
    dimension, and space the third. A digit selects the discrete action with that index.
    """

    def __init__(self, action_space: Space[Any], action_meanings: Sequence[str] = ()) -> None:
        self.action_space = action_space
        self._keys_by_action = [
            {key for key, key_meaning in _KEY_MEANINGS.items() if key_meaning in meaning}
            for meaning in action_meanings
        ]

    def get_action(self, keys: Set[str]) -> Any:
        """Returns the action for the pressed `keys`. It is always inside `action_space`."""
        return spaces.map_leaves(lambda space: self._get_leaf_action(space, keys), self.action_space)

    def _get_leaf_action(self, space: Space[Any], keys: Set[str]) -> Any:
        if isinstance(space, Discrete):
            return space.start + self._get_action_index(keys, int(space.n))
        starts, sizes = spaces.get_discrete_ranges(space)
        bounds = (space.low, space.high) if isinstance(space, Box) else (starts, starts + sizes - 1)
        low = np.ravel(bounds[0]).astype(np.float64)
        high = np.ravel(bounds[1]).astype(np.float64)
        action = np.clip(0.0, low, high)
        low = np.where(low < -spaces.MAX_FINITE_BOUND, action - 1, low)
        high = np.where(high > spaces.MAX_FINITE_BOUND, action + 1, high)
        for axis, (low_key, high_key) in enumerate(_AXIS_KEYS[: len(action)]):
            if high_key in keys:
                action[axis] = high[axis]
            elif low_key in keys:
                action[axis] = low[axis]
        return action.astype(space.dtype).reshape(space.shape or ())

    def _get_action_index(self, keys: Set[str], action_count: int) -> int:
        if digits := [int(key) for key in keys if key.isdecimal() and int(key) < action_count]:
            return min(digits)
        if self._keys_by_action:
            # Selects the action that uses the largest subset of the pressed keys.
            key_counts = [len(required) if required <= keys else -1 for required in self._keys_by_action]
            return int(np.argmax(key_counts))
        return action_count - 1 if "d" in keys else 0 if "a" in keys else (action_count - 1) // 2


def find_nearest_allowed_action(action_space: Space[Any], action: Any, mask: np.ndarray) -> Any:
    """Returns `action` with each discrete value that `mask` excludes replaced by the nearest allowed one."""
    mask_flags = iter(np.ravel(mask))

    def project_leaf(space: Space[Any], leaf: Any) -> Any:
        values = np.array(leaf, space.dtype)
        for i, (start, size) in enumerate(zip(*spaces.get_discrete_ranges(space), strict=True)):
            allowed = start + np.flatnonzero([next(mask_flags) for _ in range(size)])
            if len(allowed):
                values.flat[i] = allowed[np.argmin(np.abs(allowed - values.flat[i]))]
        return values[()]

    return spaces.map_leaves(project_leaf, action_space, action)
