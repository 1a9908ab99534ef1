"""The wrapper through which Python code, such as a user's controller, selects the actions."""

from collections.abc import Callable

import numpy as np
import tensorflow as tf

from worldmodel_rl.core import nests
from worldmodel_rl.core.coding import make_space_spec
from worldmodel_rl.core.nests import Nest
from worldmodel_rl.core.random import Seed
from worldmodel_rl.envs.batched.batch_env import BatchEnv, StepResult, Wrapper
from worldmodel_rl.envs.batched.host_callbacks import HostCallbackRunner

type ActionSelector = Callable[[Nest, Nest, np.ndarray], Nest]


class SelectActionOnHost(Wrapper):
    """Replaces each batch of actions by `select_actions(observations, actions, is_first)`.

    The observations are those of the innermost env. The wrappers inside this one see only the replacement.
    Its state is (the env's state, whether each env was just reset).
    """

    callback_runner: HostCallbackRunner

    def __init__(self, env: BatchEnv, select_actions: ActionSelector) -> None:
        super().__init__(env)
        self.callback_runner = env.callback_runner or HostCallbackRunner()
        self.use_xla = False
        self._select_actions = select_actions
        self._action_spec = nests.make_batch_spec(make_space_spec(env.action_space), env.batch_size)

    def initial_state(self) -> Nest:
        return self.env.initial_state(), tf.ones([self.batch_size], tf.bool)

    def reset(self, state: Nest, mask: tf.Tensor, seed: Seed) -> Nest:
        env_state, is_first = state
        return self.env.reset(env_state, mask, seed), is_first | mask

    def step(self, state: Nest, action: Nest, seed: Seed) -> tuple[Nest, StepResult]:
        env_state, is_first = state
        arguments = (self.env.observe_unwrapped(env_state), action, is_first)

        def select_on_host(*arrays: np.ndarray) -> list[np.ndarray]:
            return list(tf.nest.flatten(self._select_actions(*tf.nest.pack_sequence_as(arguments, arrays))))

        action = self.callback_runner.call_sync(select_on_host, tf.nest.flatten(arguments), self._action_spec)
        env_state, result = self.env.step(env_state, action, seed)
        return (env_state, tf.zeros_like(is_first)), result

    def observe(self, state: Nest) -> Nest:
        return self.env.observe(state[0])

    def observe_unwrapped(self, state: Nest) -> Nest:
        return self.env.observe_unwrapped(state[0])
