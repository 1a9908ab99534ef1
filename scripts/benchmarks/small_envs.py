"""Two small tasks: one that requires memory, and one with image observations and sparse rewards."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Discrete


class Cue(gymnasium.Env[np.ndarray, Any]):
    """A binary cue is shown at one of the first three steps. At step `delay`, a flag queries its value.

    The reward is 1 for the correct answer and -1 otherwise, so a memoryless policy has expected return 0.
    """

    observation_space = Box(-np.inf, np.inf, (3,))
    action_space = Discrete(2)

    def __init__(self, delay: int = 30) -> None:
        self._delay = delay

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        super().reset(seed=seed)
        self._answer, self._cue_step = self.np_random.integers([2, 3]).tolist()
        self._step_index = 0
        return self._get_observation(), {}

    def step(self, action: int) -> Any:
        is_query = self._step_index == self._delay
        self._step_index += 1
        return (
            self._get_observation(),
            is_query * (1.0 if action == self._answer else -1.0),
            is_query,
            False,
            {},
        )

    def _get_observation(self) -> np.ndarray:
        cue = (2 * self._answer - 1) * (self._step_index == self._cue_step)
        return np.array([cue, self._step_index == self._delay, self.np_random.normal()], np.float32)


class Seek(gymnasium.Env[np.ndarray, Any]):
    """Navigation on a 7×7 grid in 20 steps. The only reward is 1 at the goal, so return is success rate."""

    observation_space = Box(0, 255, (14, 14, 3), np.uint8)
    action_space = Discrete(4)
    _MOVES = np.array([[0, 1], [1, 0], [0, -1], [-1, 0]])

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        super().reset(seed=seed)
        self._position, self._goal = np.transpose(divmod(self.np_random.choice(49, 2, replace=False), 7))
        self._step_index = 0
        return self._get_observation(), {}

    def step(self, action: int) -> Any:
        self._position = np.clip(self._position + self._MOVES[action], 0, 6)
        self._step_index += 1
        is_at_goal = bool((self._position == self._goal).all())
        return self._get_observation(), float(is_at_goal), is_at_goal, self._step_index == 20, {}

    def _get_observation(self) -> np.ndarray:
        grid = np.zeros((7, 7, 3), np.uint8)
        grid[(*self._position, 0)] = grid[(*self._goal, 1)] = 255
        return grid.repeat(2, axis=0).repeat(2, axis=1)


gymnasium.register("Cue-v0", f"{__name__}:Cue")
gymnasium.register("Seek-v0", f"{__name__}:Seek")
