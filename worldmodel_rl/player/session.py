"""Steps the real env, the simulator or both with the same actions, independently of any display."""

import collections
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from worldmodel_rl.core import nests, spaces
from worldmodel_rl.deploy.agent import Agent
from worldmodel_rl.deploy.gym_env import SimulatedGymEnv
from worldmodel_rl.deploy.rendering import render_observation
from worldmodel_rl.envs.gym.types import Env
from worldmodel_rl.player.keymap import Keymap, find_nearest_allowed_action
from worldmodel_rl.runs.run_spec import RunSpec
from worldmodel_rl.stats.video import make_comparison_frame

HISTORY_LENGTH = 20  # The number of real observations from which the simulator's state is initialized.
type History = dict[str, list[Any]]


class PlaySession:
    """An interactive sequence of episodes.

    An episode ends with the real env's episode, or with the simulator's if there is no real env. The next
    episode then starts automatically. Without a real env, episodes start from `start_histories`, if given.

    Attributes:
        keymap: Maps keys to actions.
        observations: The latest observation of each source in use: "real", "simulated" or both.
        returns: The return of each source in the current episode.
        step_count: The number of steps in the current episode.
    """

    def __init__(
        self,
        run_spec: RunSpec,
        *,
        real_env: Env | None,
        simulator: SimulatedGymEnv | None,
        agent: Agent | None = None,
        action_meanings: Sequence[str] = (),
        start_histories: Iterator[History] | None = None,
    ) -> None:
        self.keymap = Keymap(run_spec.action_space, action_meanings)
        self._run_spec = run_spec
        self._real_env = real_env
        self._simulator = simulator
        self._agent = agent
        self._start_histories = start_histories
        # In display order.
        self._sources = [name for name, env in (("real", real_env), ("simulated", simulator)) if env]
        # The latest (action, resulting observation) pairs of the real env.
        self._history: collections.deque[tuple[Any, Any]] = collections.deque(maxlen=HISTORY_LENGTH)
        self._agent_action: Any = None
        self._seed: int | None = run_spec.hparams.seed
        self.observations: dict[str, Any] = {}
        self.reset()

    def reset(self) -> None:
        """Starts an episode. Only the first one is seeded."""
        self.step_count = 0
        self._history.clear()
        if self._agent:
            self._agent.reset()
        if self._real_env:
            self._record_real_observation(None, self._real_env.reset(seed=self._seed)[0])
            self.sync_simulator()
        elif self._simulator:
            history = next(self._start_histories) if self._start_histories else None
            self.observations["simulated"] = self._simulator.reset(seed=self._seed, options=history)[0]
        self._seed = None
        self.returns = dict.fromkeys(self._sources, 0.0)

    def sync_simulator(self) -> None:
        """Resets the simulator to the real env's current state, if the session has both."""
        if self._real_env and self._simulator:
            actions, observations = zip(*self._history, strict=True)
            history = {"observations": observations, "actions": actions[1:]}
            self.observations["simulated"] = self._simulator.reset(seed=self._seed, options=history)[0]

    def step(self, action: Any) -> None:
        """Applies `action` to each source. The real env's action mask overrides the simulator's."""
        self.step_count += 1
        if self._run_spec.hparams.action_masks:
            mask = self.observations["real" if self._real_env else "simulated"][spaces.ACTION_MASK]
            action = find_nearest_allowed_action(self._run_spec.action_space, action, mask)
        if self._simulator:
            self.observations["simulated"], reward, terminated, truncated, _ = self._simulator.step(action)
            self.returns["simulated"] += reward
        if self._real_env:
            observation, real_reward, terminated, truncated, _ = self._real_env.step(action)
            self.returns["real"] += float(real_reward)
            self._record_real_observation(action, observation, float(real_reward))
        if terminated or truncated:
            self.reset()

    def get_policy_action(self) -> Any:
        """Returns the trained policy's action for the current state, or None if there is no policy."""
        if self._real_env or not (self._agent and self._simulator):
            return self._agent_action
        return self._simulator.policy_outputs()["action"]

    def render_frame(self) -> np.ndarray:
        """Returns an RGB frame. With both sources, it shows the real, simulated and difference images."""
        frames = [render_observation(self.observations[source], self._run_spec) for source in self._sources]
        return make_comparison_frame(*frames) if len(frames) > 1 else frames[0]

    def format_status(self) -> str:
        """Returns one line with the step count and the returns of the current episode."""
        returns = [f"{source} return {self.returns[source]:g}" for source in self._sources]
        return ", ".join([f"Step {self.step_count}", *returns])

    def _record_real_observation(self, action: Any, observation: Any, reward: float = 0.0) -> None:
        observation = nests.to_numpy(
            spaces.validate_value(self._run_spec.observation_space, observation, "The env's observation")
        )
        self._history.append((action, observation))
        preprocessed_batch = self._run_spec.preprocessor(nests.index(observation, None))
        [self.observations["real"]] = nests.unstack(preprocessed_batch)
        if self._agent:
            self._agent_action = self._agent.act(observation, reward, last_action=action)
