"""Replaces the model's rewards in simulated rollouts by those of `reward_function`.

Python code cannot run inside a compiled rollout. So the rollout stores each step's observations, and one
batched call relabels it afterwards.
"""

import numpy as np
import tensorflow as tf

from worldmodel_rl.config.reward_function import RewardFunction
from worldmodel_rl.core import nests
from worldmodel_rl.core.nests import Nest
from worldmodel_rl.core.random import Seed
from worldmodel_rl.envs.batched.batch_env import BatchEnv, StepResult, Wrapper
from worldmodel_rl.rollout.buffer import RolloutBuffer

_EXTRA_NAME = "reward_inputs"


class RecordRewardInputs(Wrapper):
    """Adds the inputs of `relabel_rewards` to a simulator's extras: both observations, and its reward."""

    def __init__(self, env: BatchEnv) -> None:
        super().__init__(env)
        observation_spec = nests.infer_output_spec(lambda: env.observe_unwrapped(env.initial_state()))
        extras = {_EXTRA_NAME: (observation_spec, observation_spec, env.step_result_spec.reward)}
        self.step_result_spec = env.step_result_spec._replace(extras=env.step_result_spec.extras | extras)

    def step(self, state: Nest, action: Nest, seed: Seed) -> tuple[Nest, StepResult]:
        next_state, result = self.env.step(state, action, seed)
        inputs = (self.env.observe_unwrapped(state), self.env.observe_unwrapped(next_state), result.reward)
        return next_state, result._replace(extras=result.extras | {_EXTRA_NAME: inputs})


def relabel_rewards(buffer: RolloutBuffer, reward_function: RewardFunction, *, clip_rewards: bool) -> float:
    """Exchanges the model's part of each reward in `buffer`, which keeps bonuses and penalties.

    Returns:
        The mean change of the rewards.
    """
    result = buffer.steps.step_result
    count = result.reward.shape.num_elements()
    observations, next_observations, model_rewards, actions = tf.nest.map_structure(
        lambda variable: variable.numpy().reshape(count, *variable.shape[2:]),
        (*result.extras[_EXTRA_NAME], buffer.steps.policy_step.action),
    )
    rewards = reward_function.compute_rewards(observations, actions, next_observations, count)
    changes = np.sign(rewards) - np.sign(model_rewards) if clip_rewards else rewards - model_rewards
    result.reward.assign_add(changes.reshape(result.reward.shape))
    return float(changes.mean())
