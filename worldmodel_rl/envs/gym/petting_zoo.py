"""A cooperative PettingZoo env as one Gymnasium env, whose reward is the sum of the agents' rewards."""

import copy
from collections.abc import Mapping
from typing import Any

import gymnasium

from worldmodel_rl.core import multi_agent
from worldmodel_rl.core.errors import UserError
from worldmodel_rl.core.events import Event, get_events, with_events

_MAX_ZERO_SUM_STEPS = 10


def is_petting_zoo_env(env: object) -> bool:
    """Returns whether `env` is an instance of PettingZoo's AEC or parallel API."""
    return not isinstance(env, type) and hasattr(env, "possible_agents") and hasattr(env, "step")


class FromPettingZoo(gymnasium.Env[Any, Any]):
    """Adapts a PettingZoo env. A step is one agent's turn in an AEC env, and all agents' in a parallel env.

    The episode ends when no agent remains. It is truncated if any of the last agents was truncated.
    """

    def __init__(self, env: Any) -> None:
        self._env = env
        self._is_turn_based = hasattr(env, "agent_iter")
        self._agents = {str(agent): agent for agent in env.possible_agents}
        observation_spaces = {name: env.observation_space(agent) for name, agent in self._agents.items()}
        action_spaces = {name: env.action_space(agent) for name, agent in self._agents.items()}
        self.observation_space, self.action_space = multi_agent.make_joint_spaces(
            observation_spaces, action_spaces, turn_based=self._is_turn_based
        )
        self._previous_events: list[Event] = []
        self._zero_sum_step_count: int | None = 0  # None once a nonzero sum has occurred.

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        super().reset(seed=seed)
        self._views: dict[str, Any] = {}
        self._last_actions: dict[str, Any] = {}
        result = self._env.reset(seed=seed, options=options)
        views, infos = self._observe_agents() if self._is_turn_based else result
        return self._make_observation(views, infos)

    def step(self, action: Any) -> Any:
        env = self._env
        if self._is_turn_based:
            name = str(env.agent_selection)
            self._last_actions[name] = copy.deepcopy(action[name])
            env.step(action[name])
            rewards = dict(env.rewards)
            views, infos = self._observe_agents()
            truncations = dict(env.truncations)
            while env.agents and (env.terminations[agent := env.agent_selection] or env.truncations[agent]):
                env.step(None)
            if env.agents:
                views, infos = self._observe_agents()
        else:
            agent_actions = {agent: action[str(agent)] for agent in env.agents}
            views, rewards, _, truncations, infos = env.step(agent_actions)
        observation, info = self._make_observation(views, infos)
        is_done = not env.agents
        truncated = is_done and any(truncations.values())
        return observation, self._sum_rewards(rewards), is_done and not truncated, truncated, info

    def close(self) -> None:
        self._env.close()

    def _observe_agents(self) -> tuple[dict[Any, Any], dict[Any, Any]]:
        """Returns the observations and the infos of an AEC env's agents."""
        return {agent: self._env.observe(agent) for agent in self._env.agents}, dict(self._env.infos)

    def _make_observation(
        self, views: Mapping[Any, Any], infos: Mapping[Any, Any]
    ) -> tuple[Any, dict[str, Any]]:
        """Returns the joint observation and info, from the agents' observations `views` and their `infos`."""
        env = self._env
        self._views |= {str(agent): copy.deepcopy(view) for agent, view in views.items()}
        acting_agents = [
            str(agent) for agent in env.agents if not self._is_turn_based or agent == env.agent_selection
        ]
        infos = {
            str(agent): info or {} for agent, info in (infos or {}).items() if str(agent) in self._agents
        }
        observation = multi_agent.make_joint_observation(
            self.observation_space, self.action_space, acting_agents, self._views, infos, self._last_actions
        )
        # An AEC env keeps each info until that agent's next turn, so events are deduplicated by identity.
        events = [event for info in infos.values() for event in get_events(info)]
        new_events = [
            event for event in events if not any(event is previous for previous in self._previous_events)
        ]
        self._previous_events = events
        return observation, with_events(infos, new_events) if new_events else infos

    def _sum_rewards(self, rewards: Mapping[Any, float]) -> float:
        """Returns the sum of `rewards`, and raises `UserError` if the env appears to be zero-sum."""
        total = float(sum(rewards.values()))
        if total:
            self._zero_sum_step_count = None
        elif self._zero_sum_step_count is not None and any(rewards.values()):
            self._zero_sum_step_count += 1
            if self._zero_sum_step_count == _MAX_ZERO_SUM_STEPS:
                raise UserError(
                    "The agents' rewards always sum to zero, but training maximizes that sum. "
                    "To train one side of a competitive game, make the opponent part of the env."
                )
        return total
