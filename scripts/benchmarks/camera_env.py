"""A simulated camera env: soft-edged objects on a textured surface, with sensor noise.

python scripts/benchmarks/camera_env.py    # prints the returns of a random policy and a scripted oracle
python scripts/benchmarks/sample_efficiency.py camera_env:Camera-v0 --target=0 --budgets=8000
"""

from collections.abc import Callable
from typing import Any

import gymnasium
import numpy as np
from scipy import ndimage

FRAME_SIZE = np.array([72, 96])
MOVES = 3.0 * np.array([[0, 0], [-1, 0], [1, 0], [0, -1], [0, 1]])
COLORS = np.array([[60, 110, 250], [250, 220, 60], [230, 40, 50]])
RADIUS = 3.5
CONTACT_DISTANCE = 7.0
NOISE_STD = 6.0
ROBOT, GOAL, HAZARD = range(3)


class Camera(gymnasium.Env[np.ndarray, np.int64]):
    """The reward is 1 for reaching the goal, which then moves, and -1 per step in contact with a hazard."""

    def __init__(self) -> None:
        self.observation_space = gymnasium.spaces.Box(0, 255, (*FRAME_SIZE, 3), np.uint8)
        self.action_space = gymnasium.spaces.Discrete(len(MOVES))
        texture = ndimage.gaussian_filter(np.random.default_rng(0).normal(size=(*FRAME_SIZE, 3)), (1.5, 4, 1))
        self._background = np.array([110, 115, 95]) + 18 * texture / texture.std()

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self.positions = self.np_random.uniform(CONTACT_DISTANCE, FRAME_SIZE - CONTACT_DISTANCE, (3, 2))
        self.hazard_velocity = self.np_random.choice([-1.5, 1.5], 2)
        return self._render_frame(), {}

    def step(self, action: np.int64) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        positions = self.positions
        positions[ROBOT] = np.clip(positions[ROBOT] + MOVES[action], RADIUS, FRAME_SIZE - RADIUS)
        positions[HAZARD] += self.hazard_velocity
        self.hazard_velocity[
            (positions[HAZARD] < CONTACT_DISTANCE) | (positions[HAZARD] > FRAME_SIZE - CONTACT_DISTANCE)
        ] *= -1
        in_contact = np.linalg.norm(positions - positions[ROBOT], axis=1) < CONTACT_DISTANCE
        if in_contact[GOAL]:
            positions[GOAL] = self.np_random.uniform(CONTACT_DISTANCE, FRAME_SIZE - CONTACT_DISTANCE)
        return self._render_frame(), float(in_contact[GOAL]) - float(in_contact[HAZARD]), False, False, {}

    def get_scripted_action(self) -> np.int64:
        """Returns the move toward the goal that avoids the hazard's next three positions."""
        next_positions = self.positions[ROBOT] + MOVES
        hazard_path = self.positions[HAZARD] + np.arange(1, 4)[:, None, None] * self.hazard_velocity
        hazard_cost = np.array([100, 3, 1]) @ (
            np.linalg.norm(next_positions - hazard_path, axis=-1) < CONTACT_DISTANCE
        )
        return np.argmin(np.linalg.norm(next_positions - self.positions[GOAL], axis=1) + hazard_cost)

    def _render_frame(self) -> np.ndarray:
        frame = self._background
        pixels = np.moveaxis(np.indices(tuple(FRAME_SIZE)), 0, -1)
        for position, color in zip(self.positions[::-1], COLORS[::-1], strict=True):
            alpha = np.clip(
                (RADIUS + 1.5 - np.linalg.norm(pixels - position, axis=-1, keepdims=True)) / 3, 0, 1
            )
            frame = frame + alpha * (color - frame)
        return np.clip(self.np_random.normal(frame, NOISE_STD), 0, 255).astype(np.uint8)


def compute_mean_return(policy: Callable[[Any], np.int64], episode_count: int = 30) -> float:
    """Returns the mean return of `policy`, which maps the unwrapped env to an action."""
    env = gymnasium.make("Camera-v0")
    total_reward = 0.0
    env.action_space.seed(0)
    for seed in range(episode_count):
        env.reset(seed=seed)
        truncated = False
        while not truncated:
            _, reward, _, truncated, _ = env.step(policy(env.unwrapped))
            total_reward += float(reward)
    return total_reward / episode_count


gymnasium.register("Camera-v0", f"{__name__}:Camera", max_episode_steps=200)

if __name__ == "__main__":
    print(f"random {compute_mean_return(lambda env: env.action_space.sample()):.1f}")
    print(f"scripted {compute_mean_return(Camera.get_scripted_action):.1f}")
