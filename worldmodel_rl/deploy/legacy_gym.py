"""Adapters from a trained world model to the API of the legacy `gym` package, an optional dependency."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from worldmodel_rl.core import nests
from worldmodel_rl.core.errors import UserError
from worldmodel_rl.core.files import PathLike
from worldmodel_rl.deploy.gym_env import SimulatedBatchGymEnv, SimulatedGymEnv
from worldmodel_rl.envs.gym.legacy import convert_space

try:
    import gym
except ImportError:
    raise UserError(
        'The legacy adapters require the gym package: pip install "worldmodel-rl[gym]".'
    ) from None


class _LegacyAdapter(gym.Env):
    """The base class of the single and the batched adapter. `simulator` is the wrapped Gymnasium env."""

    metadata = {"render.modes": ["rgb_array"], "render_modes": ["rgb_array"]}  # noqa: RUF012

    def __init__(self, env: Any, observation_space: Any, action_space: Any) -> None:
        self.simulator = env
        self.observation_space = convert_space(observation_space, gym.spaces)
        self.action_space = convert_space(action_space, gym.spaces)

    def seed(self, seed: int | None = None) -> list[int | None]:
        """Seeds all subsequent resets and steps.

        Args:
            seed: The seed, or None to use entropy from the operating system.

        Returns:
            `[seed]`.
        """
        self.simulator.np_random = np.random.default_rng(seed)
        return [seed]

    def render(self, mode: str = "rgb_array") -> Any:
        """Renders the current observation.

        Args:
            mode: Ignored. Only "rgb_array" is supported.

        Returns:
            A uint8 array of shape [height, width, 3], or for a batched env a tuple with one per env.

        Raises:
            gymnasium.error.ResetNeeded: If `reset` has not been called.
        """
        return self.simulator.render()


class LegacySimulatedGymEnv(_LegacyAdapter):
    """`SimulatedGymEnv` as a legacy `gym.Env`.

    Args:
        model_dir: A run directory, or its `world_model/` directory under any name.
        new_step_api: Whether `reset` and `step` return two and five values, as in gym 0.26.
        **options: The options of `SimulatedGymEnv`, except `render_mode`.

    Raises:
        UserError: As for `SimulatedGymEnv`, or if legacy `gym` has no equivalent of a space.
    """

    def __init__(self, model_dir: PathLike, *, new_step_api: bool = False, **options: Any) -> None:
        env = SimulatedGymEnv(model_dir, "rgb_array", **options)
        super().__init__(env, env.observation_space, env.action_space)
        self._new_step_api = new_step_api

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        """Starts an episode.

        Args:
            seed: Seeds the env's random generator.
            options: The options of `SimulatedGymEnv.reset`.

        Returns:
            The observation, or `(observation, info)` with `new_step_api`.

        Raises:
            UserError: If an option is unknown or invalid.
        """
        result = self.simulator.reset(seed=seed, options=options)
        return result if self._new_step_api else result[0]

    def step(self, action: Any) -> Any:
        """Simulates one step.

        Args:
            action: An action in `action_space`.

        Returns:
            `(observation, reward, done, info)`, where `info` has "TimeLimit.truncated" at the step limit.
            With `new_step_api`, `(observation, reward, terminated, truncated, info)`.

        Raises:
            gymnasium.error.ResetNeeded: If `reset` has not been called.
            UserError: If `action` does not match the action space.
        """
        observation, reward, terminated, truncated, info = self.simulator.step(action)
        if self._new_step_api:
            return observation, reward, terminated, truncated, info
        time_limit_info = {"TimeLimit.truncated": not terminated} if truncated else {}
        return observation, reward, terminated or truncated, info | time_limit_info


class LegacySimulatedBatchGymEnv(_LegacyAdapter):
    """A batch of simulated envs with the API of tensor2tensor's `SimulatedBatchGymEnv`.

    The spaces are those of a single env, and there is no autoreset.

    Args:
        model_dir: A run directory, or its `world_model/` directory under any name.
        batch_size: The number of envs.
        **options: The options of `SimulatedBatchGymEnv`, except `autoreset_mode` and `render_mode`.

    Raises:
        UserError: As for `SimulatedBatchGymEnv`, or if legacy `gym` has no equivalent of a space.
    """

    def __init__(self, model_dir: PathLike, batch_size: int = 1, **options: Any) -> None:
        env = SimulatedBatchGymEnv(
            model_dir, batch_size, autoreset_mode="Disabled", render_mode="rgb_array", **options
        )
        super().__init__(env, env.single_observation_space, env.single_action_space)
        self.batch_size = batch_size

    def reset(self, indices: Sequence[int] | None = None) -> Any:
        """Starts new episodes.

        Args:
            indices: The indices of the envs to reset. The default is all envs.

        Returns:
            The observations of those envs, in the order of `indices`.

        Raises:
            IndexError: If an index is out of range.
            UserError: If the first reset does not include every env.
        """
        all_indices = np.arange(self.batch_size)
        reset_indices = all_indices if indices is None else all_indices[list(indices)]
        observations, _ = self.simulator.reset(options={"reset_mask": np.isin(all_indices, reset_indices)})
        return nests.index(observations, reset_indices)

    def step(self, actions: Any) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Simulates one step of every env.

        Args:
            actions: One action per env.

        Returns:
            `(observations, rewards, dones)`, each batched over the envs.

        Raises:
            gymnasium.error.ResetNeeded: If `reset` has not been called.
            UserError: If `actions` do not match the action space.
        """
        observations, rewards, terminated, truncated, _ = self.simulator.step(actions)
        return observations, rewards, terminated | truncated
