"""Learns to hold a tank's level while a proportional controller runs it. Run it again to resume.

python examples/learn_online.py runs/tank 1000
"""

import sys
from typing import Any

import numpy as np
from gymnasium.spaces import Box

import worldmodel_rl

OBSERVATION_SPACE = Box(0, 2, (1,))  # The level.
ACTION_SPACE = Box(0, 1, (1,))  # The opening of the inlet valve.
SETPOINT = 1.0


class Tank:
    """Stands for a plant that runs without resets."""

    def __init__(self) -> None:
        self.level = np.array([0.5], np.float32)
        self._rng = np.random.default_rng(0)

    def apply_action(self, valve: np.ndarray) -> None:
        """Advances the level by one control period."""
        change = 0.3 * valve - 0.2 * np.sqrt(self.level) + self._rng.normal(0, 0.005)
        self.level = np.clip(self.level + change, 0, 2, dtype=np.float32)


def control_level(observation: np.ndarray) -> np.ndarray:
    """The current controller, which settles below the setpoint."""
    return 0.3 + (SETPOINT - observation)


def main(output_directory: str, step_count: int | str = 1000, **settings: Any) -> worldmodel_rl.Run:
    """Controls the tank for `step_count` steps, and returns the finished run."""
    tank = Tank()
    with worldmodel_rl.OnlineLearner(
        output_directory, OBSERVATION_SPACE, ACTION_SPACE, baseline_policy=control_level, **settings
    ) as learner:
        action = learner.act(tank.level)
        for step in range(1, int(step_count) + 1):
            tank.apply_action(action)
            action = learner.act(tank.level, reward=-abs(tank.level[0] - SETPOINT))
            if step % 100 == 0:
                learner.wait_for_training()  # A real plant is slow enough without it.
    return worldmodel_rl.open_run(output_directory)


if __name__ == "__main__":
    main(*sys.argv[1:])
