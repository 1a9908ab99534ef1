"""Gymnasium `Env` and `VectorEnv` adapters for a trained world model."""

from collections.abc import Sequence
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from worldmodel_rl.config.reward_function import RewardFunction
from worldmodel_rl.core import nests
from worldmodel_rl.core.errors import UserError, make_unknown_name_error
from worldmodel_rl.core.files import PathLike
from worldmodel_rl.deploy.rendering import render_observation
from worldmodel_rl.deploy.simulator import MAX_BATCH_SIZE, Simulator
from worldmodel_rl.runs.run_spec import validate_component_keywords

_RENDER_METADATA = {"render_modes": ["rgb_array"], "render_fps": 15}
_RESET_OPTIONS = ("reset_mask", "observations", "actions", "rewards")


class SimulatedBatchGymEnv(VectorEnv[Any, Any, np.ndarray]):
    """A batch of simulated envs, with the real env's action space and rewards in the real env's units.

    Args:
        model_dir: A run directory, or its `world_model/` directory under any name.
        batch_size: The number of envs, from 1 to 65,536.
        max_episode_steps: The step at which episodes are truncated, or -1 for no limit. The default is the
            real env's limit.
        random_starts: Whether episodes start at any stored real state, instead of only at initial states.
        autoreset_mode: A Gymnasium `AutoresetMode` or its value. By default, an env whose episode has ended
            is reset by the next `step`.
        render_mode: None or "rgb_array".
        policy_dir: The directory of the policy for `policy_outputs`. The default is `model_dir`.
        reward_function: A known reward, as in training, which replaces the model's learned reward.
        **components: The custom `world_model`, `network` or `actor_critic` that the run was trained with.

    Raises:
        FileNotFoundError: If `model_dir` contains no trained world model. The error is also a `UserError`.
        UserError: If `batch_size`, `autoreset_mode`, `render_mode` or a keyword is invalid, a required
            custom component is missing, or the weights are corrupt.
    """

    def __init__(
        self,
        model_dir: PathLike,
        batch_size: int = 1,
        *,
        max_episode_steps: int | None = None,
        random_starts: bool = False,
        autoreset_mode: AutoresetMode | str = AutoresetMode.NEXT_STEP,
        render_mode: str | None = None,
        policy_dir: PathLike | None = None,
        reward_function: Any = None,
        **components: Any,
    ) -> None:
        if not isinstance(batch_size, int | np.integer) or not 1 <= batch_size <= MAX_BATCH_SIZE:
            raise UserError(
                f"batch_size must be an integer from 1 to {MAX_BATCH_SIZE:,}, got {batch_size!r}."
            )
        if render_mode not in (None, "rgb_array"):
            raise make_unknown_name_error("render_mode", str(render_mode), ["rgb_array"])
        mode_names = [mode.value for mode in AutoresetMode]
        if autoreset_mode not in (*AutoresetMode, *mode_names):
            raise make_unknown_name_error("autoreset_mode", str(autoreset_mode), mode_names)
        self.num_envs = int(batch_size)
        self.render_mode = render_mode
        self.metadata = {**_RENDER_METADATA, "autoreset_mode": AutoresetMode(autoreset_mode)}
        self._simulator = Simulator(
            model_dir,
            policy_dir or model_dir,
            self.num_envs,
            validate_component_keywords(components),
            random_starts=random_starts,
            reward_function=None if reward_function is None else RewardFunction(reward_function),
        )
        self.single_observation_space = self._simulator.observation_space
        self.single_action_space = self._simulator.action_space
        self.observation_space = batch_space(self.single_observation_space, self.num_envs)
        self.action_space = batch_space(self.single_action_space, self.num_envs)
        limit = self._simulator.run_spec.episode_limit if max_episode_steps is None else max_episode_steps
        self.max_episode_steps = limit if limit and limit > 0 else None
        self._episode_steps = np.zeros(self.num_envs, np.int64)
        self._is_done = np.zeros(self.num_envs, bool)
        self._has_reset = False

    def reset(
        self, *, seed: int | Sequence[int] | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        """Starts new episodes, at stored real states or at the end of a given history.

        Args:
            seed: Seeds the one random generator that all envs share.
            options: May contain `reset_mask`, a bool array of shape [num_envs] that selects the envs to
                reset, and a history: n `observations` and the n - 1 `actions` between them, with their
                `rewards` if a recurrent policy is to be queried. Each element of the history is either one
                value for all envs or a batch with one value per env.

        Returns:
            The observations of all envs, and an empty info dict.

        Raises:
            UserError: If an option is unknown or invalid, or the first reset does not include every env.
        """
        options = options or {}
        for name in options.keys() - set(_RESET_OPTIONS):
            raise make_unknown_name_error("reset option", name, _RESET_OPTIONS)
        mask = np.asarray(options.get("reset_mask", np.ones(self.num_envs, bool)))
        if mask.shape != (self.num_envs,) or mask.dtype != bool:
            raise UserError(f"reset_mask must be {self.num_envs} bools, got {options['reset_mask']!r}.")
        if not (self._has_reset or mask.all()):
            raise UserError("reset_mask must be true for every env in the first call of reset().")
        if seed is not None:
            self.np_random = np.random.default_rng(seed)
            self._np_random_seed = int(seed) if isinstance(seed, int | np.integer) else -1
        if options.keys() & {"observations", "actions", "rewards"}:
            self._simulator.reset_to_history(
                mask, options.get("observations", ()), options.get("actions", ()), options.get("rewards")
            )
            self._reset_counters(mask)
        else:
            self._reset_envs(mask)
        self._has_reset = True
        return self._simulator.get_observations(), {}

    def step(self, actions: Any) -> tuple[Any, np.ndarray, np.ndarray, np.ndarray, dict[str, Any]]:
        """Simulates one step of every env.

        Args:
            actions: One action per env, or one for all. Continuous values are clipped to their bounds.

        Returns:
            `(observations, rewards, terminated, truncated, info)`, each batched over the envs. With the
            autoreset mode "SameStep", `info["final_obs"]` has the last observation of each ended episode.

        Raises:
            gymnasium.error.ResetNeeded: If `reset` has not been called.
            UserError: If `actions` do not match the action space.
        """
        self._require_reset()
        autoreset_mode = self.metadata["autoreset_mode"]
        was_done = self._is_done
        result = self._simulator.step(actions, self._sample_seed())
        self._episode_steps += 1
        rewards = result.reward.astype(np.float64)
        terminated = result.terminated
        truncated = self._episode_steps >= (self.max_episode_steps or np.inf)
        info: dict[str, Any] = {}
        if autoreset_mode == AutoresetMode.NEXT_STEP and was_done.any():
            rewards[was_done] = 0.0
            terminated[was_done] = False
            truncated[was_done] = False
            self._reset_envs(was_done.copy())
        self._is_done = terminated | truncated
        if autoreset_mode == AutoresetMode.SAME_STEP and self._is_done.any():
            final_observations = self._simulator.get_observations()
            for env_index in np.flatnonzero(self._is_done).tolist():
                env_info = {"final_obs": nests.index(final_observations, env_index), "final_info": {}}
                info = self._add_info(info, env_info, env_index)
            self._reset_envs(self._is_done.copy())
        return self._simulator.get_observations(), rewards, terminated, truncated, info

    def render(self) -> tuple[Any, ...] | None:
        """Renders each env's observation: an image as it is, and other values as a bar chart.

        Returns:
            One uint8 array of shape [height, width, 3] per env, or None if `render_mode` is None.

        Raises:
            gymnasium.error.ResetNeeded: If `reset` has not been called.
        """
        if self.render_mode is None:
            return None
        self._require_reset()
        observations = nests.unstack(self._simulator.get_observations())
        return tuple(
            render_observation(observation, self._simulator.run_spec) for observation in observations
        )

    def policy_outputs(self) -> dict[str, Any]:
        """Evaluates the trained policy at the current state of each env.

        Returns:
            Batches of the most likely `action`, the state `value` and, if the action space has discrete
            components, the `action_probabilities`.

        Raises:
            gymnasium.error.ResetNeeded: If `reset` has not been called.
            FileNotFoundError: If `policy_dir` contains no trained policy. The error is also a `UserError`.
            UserError: If the policy's encoder is incompatible with the world model's, or the policy is
                recurrent and an episode started from a history without `rewards`.
        """
        self._require_reset()
        return self._simulator.compute_policy_outputs()

    def uncertainty(self, actions: Any) -> np.ndarray:
        """Computes the model's uncertainty about the result of `actions`, without taking a step.

        Args:
            actions: One action per env, or one for all.

        Returns:
            An array of shape [num_envs]. Larger values mean less reliable predictions.

        Raises:
            gymnasium.error.ResetNeeded: If `reset` has not been called.
            UserError: If `actions` do not match the action space.
        """
        self._require_reset()
        return self._simulator.compute_uncertainty(actions)

    def _reset_envs(self, mask: np.ndarray) -> None:
        self._simulator.reset(mask, self._sample_seed())
        self._reset_counters(mask)

    def _reset_counters(self, mask: np.ndarray) -> None:
        self._episode_steps[mask] = 0
        self._is_done[mask] = False

    def _sample_seed(self) -> np.uint64:
        return self.np_random.integers(2**64, dtype=np.uint64)

    def _require_reset(self) -> None:
        if not self._has_reset:
            raise gymnasium.error.ResetNeeded("Call reset() first.")


class SimulatedGymEnv(gymnasium.Env[Any, Any]):
    """A single simulated env, registered with Gymnasium as `WorldModel-v0`.

    Args:
        model_dir: A run directory, or its `world_model/` directory under any name.
        render_mode: None or "rgb_array".
        **options: `max_episode_steps`, `random_starts`, `policy_dir` and custom components, as for
            `SimulatedBatchGymEnv`.

    Raises:
        FileNotFoundError: If `model_dir` contains no trained world model. The error is also a `UserError`.
        UserError: If `render_mode` or an option is invalid, a required custom component is missing, or the
            weights are corrupt.
    """

    metadata = _RENDER_METADATA

    def __init__(self, model_dir: PathLike, render_mode: str | None = None, **options: Any) -> None:
        self._batch_env = SimulatedBatchGymEnv(
            model_dir, 1, autoreset_mode=AutoresetMode.DISABLED, render_mode=render_mode, **options
        )
        self.render_mode = render_mode
        self.observation_space = self._batch_env.single_observation_space
        self.action_space = self._batch_env.single_action_space

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        """Starts an episode, at a stored real state or at the end of a given history.

        Args:
            seed: Seeds the env's random generator.
            options: May contain a history: n `observations`, the n - 1 `actions` between them, and their
                `rewards` if a recurrent policy is to be queried.

        Returns:
            The observation, and an empty info dict.

        Raises:
            UserError: If an option is unknown or invalid.
        """
        super().reset(seed=None if seed is None else int(seed))
        self._batch_env.np_random = self.np_random
        return nests.index(self._batch_env.reset(options=options)[0], 0), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        """Simulates one step.

        Args:
            action: An action in `action_space`. Continuous values are clipped to their bounds.

        Returns:
            `(observation, reward, terminated, truncated, info)`, with an empty `info`.

        Raises:
            gymnasium.error.ResetNeeded: If `reset` has not been called.
            UserError: If `action` does not match the action space.
        """
        observations, rewards, terminated, truncated, _ = self._batch_env.step(action)
        return nests.index(observations, 0), float(rewards[0]), bool(terminated[0]), bool(truncated[0]), {}

    def render(self) -> Any:
        """Renders the observation: an image as it is, and other values as a bar chart.

        Returns:
            A uint8 array of shape [height, width, 3], or None if `render_mode` is None.

        Raises:
            gymnasium.error.ResetNeeded: If `reset` has not been called.
        """
        frames = self._batch_env.render()
        return frames and frames[0]

    def policy_outputs(self) -> dict[str, Any]:
        """Evaluates the trained policy at the current state.

        Returns:
            The outputs of `SimulatedBatchGymEnv.policy_outputs`, without the batch dimension.

        Raises:
            gymnasium.error.ResetNeeded: If `reset` has not been called.
            UserError: If `policy_dir` contains no trained policy, or one incompatible with the world model.
        """
        return dict(nests.index(self._batch_env.policy_outputs(), 0))

    def uncertainty(self, action: Any) -> float:
        """Computes the model's uncertainty about the result of `action`, without taking a step.

        Args:
            action: An action in `action_space`.

        Returns:
            The uncertainty. Larger values mean less reliable predictions.

        Raises:
            gymnasium.error.ResetNeeded: If `reset` has not been called.
            UserError: If `action` does not match the action space.
        """
        return float(self._batch_env.uncertainty(action)[0])
