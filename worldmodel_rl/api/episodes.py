"""Runs a policy for single episodes in a plain Python loop, outside any TensorFlow graph."""

import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from gymnasium import Space

from worldmodel_rl.core import nests, spaces
from worldmodel_rl.deploy.agent import Agent
from worldmodel_rl.envs.batched.real import reset_env, validate_step_result
from worldmodel_rl.envs.gym.action_masks import EXECUTED_ACTION_KEY
from worldmodel_rl.envs.gym.types import Env
from worldmodel_rl.evaluation.evaluator import get_eval_episode_limit

# Maps (observation, reward, is_first) to an action.
type HostPolicy = Callable[[Any, float, bool], Any]


class Trajectory(NamedTuple):
    """One episode of T steps. Observations and actions are nests like their spaces, stacked on axis 0.

    Attributes:
        observations: [T + 1, ...], starting with the observation of the reset.
        actions: [T, ...].
        rewards: [T].
        terminated: [T] bool.
        truncated: [T] bool.
    """

    observations: Any
    actions: Any
    rewards: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray


class TimeStep(NamedTuple):
    """An action and its results. A reset has the action None."""

    observation: Any
    info: Mapping[str, Any]
    action: Any = None
    reward: float = 0.0
    terminated: bool = False
    truncated: bool = False


def run_episode(env: Env, agent: Agent, deterministic: bool | None, seed: int) -> Trajectory:
    """Runs `agent` for one episode, up to the evaluation's step limit, and then closes `env`."""
    with env:
        policy = make_agent_policy(agent, deterministic)
        reset, *steps = iterate_episode(env, policy, seed, get_eval_episode_limit(agent.run_spec))
    return Trajectory(
        observations=nests.stack([step.observation for step in (reset, *steps)]),
        actions=nests.stack([step.action for step in steps]),
        rewards=np.array([step.reward for step in steps]),
        terminated=np.array([step.terminated for step in steps]),
        truncated=np.array([step.truncated for step in steps]),
    )


def iterate_episode(
    env: Env, policy: HostPolicy, seed: int | None, max_steps: int | None
) -> Iterator[TimeStep]:
    """Yields the reset and each step of one episode. Observations and actions are validated copies."""
    observation, info = reset_env(env, seed)
    reward = 0.0
    yield TimeStep(_copy_value(env.observation_space, observation, "The env's observation"), info)
    for step_count in itertools.count(1):
        action = policy(observation, reward, step_count == 1)
        action = _copy_value(env.action_space, action, "The policy's action")
        # The env gets its own copy, since it may modify the action in place.
        step_result = env.step(_copy_value(env.action_space, action, "The policy's action"))
        observation, reward, terminated, truncated, info = validate_step_result(step_result)
        if EXECUTED_ACTION_KEY in info:
            action = info.pop(EXECUTED_ACTION_KEY)
        truncated = truncated or step_count == max_steps
        observation_copy = _copy_value(env.observation_space, observation, "The env's observation")
        yield TimeStep(observation_copy, info, action, reward, terminated, truncated)
        if terminated or truncated:
            return


def make_agent_policy(agent: Agent, deterministic: bool | None) -> HostPolicy:
    """Returns a policy that calls `agent`, and resets it at the start of each episode."""

    def select_action(observation: Any, reward: float, is_first: bool) -> Any:
        if is_first:
            agent.reset()
        return agent.act(observation, reward, deterministic)

    return select_action


def _copy_value(space: Space[Any], value: Any, name: str) -> Any:
    validated = spaces.validate_value(space, value, name)
    return spaces.map_leaves(lambda _, leaf_value: np.array(leaf_value)[()], space, validated)
