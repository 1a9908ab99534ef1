"""The interface of batched in-graph envs, both real and simulated."""

import abc
from typing import Any, NamedTuple

import tensorflow as tf
from gymnasium import Space

from worldmodel_rl.core.nests import Nest
from worldmodel_rl.core.random import Seed
from worldmodel_rl.envs.batched.host_callbacks import HostCallbackRunner


class StepResult(NamedTuple):
    """The result of a step, without the observation. Each tensor is [batch, ...]."""

    reward: tf.Tensor
    terminated: tf.Tensor  # The episode reached a terminal state, whose value is zero.
    truncated: tf.Tensor  # The episode was cut off, so its last observation's value is bootstrapped.
    extras: dict[str, Nest]


STEP_RESULT_SPEC = StepResult(
    reward=tf.TensorSpec([], tf.float32),
    terminated=tf.TensorSpec([], tf.bool),
    truncated=tf.TensorSpec([], tf.bool),
    extras={"life_lost": tf.TensorSpec([], tf.bool)},
)


class BatchEnv(abc.ABC):
    """`batch_size` envs that step in lockstep. State and seeds are arguments, so it can run in any graph.

    There is no automatic reset. After an episode's last step, `observe` returns that episode's last
    observation until the caller resets the env.

    Attributes:
        step_result_spec: The specs of one env's `StepResult`.
        callback_runner: Runs the env's Python ops, if it has any.
        use_xla: Whether a rollout loop over this env should be compiled with XLA.
    """

    batch_size: int
    action_space: Space[Any]
    step_result_spec: StepResult = STEP_RESULT_SPEC
    callback_runner: HostCallbackRunner | None = None
    use_xla = False

    @abc.abstractmethod
    def initial_state(self) -> Nest:
        """Returns a placeholder state of the correct shape. Every env must be reset before its first step."""

    @abc.abstractmethod
    def reset(self, state: Nest, mask: tf.Tensor, seed: Seed) -> Nest:
        """Returns `state` with a new episode in each env where `mask` [batch] is true."""

    @abc.abstractmethod
    def step(self, state: Nest, action: Nest, seed: Seed) -> tuple[Nest, StepResult]:
        """Applies `action` [batch, ...] of `action_space`, and returns the next state and the result."""

    @abc.abstractmethod
    def observe(self, state: Nest) -> Nest:
        """Returns each env's observation in `state`."""

    def observe_unwrapped(self, state: Nest) -> Nest:
        """Returns the innermost env's observation in `state`, as a value of its observation space."""
        return self.observe(state)


class Wrapper(BatchEnv):
    """A batch env that delegates every method to `env`. Subclasses override what they change."""

    def __init__(self, env: BatchEnv) -> None:
        self.env = env
        self.batch_size = env.batch_size
        self.action_space = env.action_space
        self.step_result_spec = env.step_result_spec
        self.callback_runner = env.callback_runner
        self.use_xla = env.use_xla

    def initial_state(self) -> Nest:
        return self.env.initial_state()

    def reset(self, state: Nest, mask: tf.Tensor, seed: Seed) -> Nest:
        return self.env.reset(state, mask, seed)

    def step(self, state: Nest, action: Nest, seed: Seed) -> tuple[Nest, StepResult]:
        return self.env.step(state, action, seed)

    def observe(self, state: Nest) -> Nest:
        return self.env.observe(state)

    def observe_unwrapped(self, state: Nest) -> Nest:
        return self.env.observe_unwrapped(state)
