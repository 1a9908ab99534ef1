"""The rollout buffer: the variables into which the collector writes a rollout."""

from typing import NamedTuple

import tensorflow as tf

from worldmodel_rl.core import nests
from worldmodel_rl.core.nests import Nest
from worldmodel_rl.envs.batched.batch_env import StepResult
from worldmodel_rl.policies.actor import PolicyStep


class Step(NamedTuple):
    """One time step of all envs, each field [batch, ...]."""

    observation: Nest
    policy_step: PolicyStep
    step_result: StepResult
    final_value: tf.Tensor  # The next observation's value. Computed only at a truncation or the last step.


class Rollout(NamedTuple):
    """The steps that a learner trains on, each field [time, batch, ...]."""

    observation: Nest
    policy_step: PolicyStep
    step_result: StepResult  # `truncated` is also true on the rollout's last step.
    next_value: tf.Tensor
    valid: tf.Tensor  # False past the end of a rollout that is shorter than the buffer.

    @property
    def restarts(self) -> tf.Tensor:
        """[time, batch]: true on the first step of the rollout and on the first step of each episode."""
        done = self.step_result.terminated | self.step_result.truncated
        return tf.concat([tf.ones_like(done[:1]), done[:-1]], axis=0)


class RolloutBuffer:
    """One variable [capacity, batch_size, ...] for each leaf of `spec`."""

    def __init__(self, spec: Step, capacity: int, batch_size: int) -> None:
        self.capacity = capacity
        self._batch_size = batch_size
        self.steps = nests.make_variables(nests.zeros(spec, capacity, batch_size))
        self.length = tf.Variable(0, dtype=tf.int64, trainable=False)

    def write(self, t: tf.Tensor, step: Step) -> None:
        """Stores `step` at time index `t`."""
        for variable, value in zip(tf.nest.flatten(self.steps), tf.nest.flatten(step), strict=True):
            if variable.shape.num_elements():
                variable.scatter_nd_update([[t]], tf.cast(value[None], variable.dtype))

    def read(self, num_segments: int = 1) -> Rollout:
        """Returns the stored rollout, reshaped to [capacity / num_segments, batch_size * num_segments]."""
        steps = nests.read_variables(self.steps)
        time_index = tf.broadcast_to(tf.range(self.capacity)[:, None], [self.capacity, self._batch_size])
        length = tf.cast(self.length, tf.int32)
        truncated = steps.step_result.truncated | (time_index == length - 1)
        next_value = tf.where(truncated, steps.final_value, tf.roll(steps.policy_step.value, -1, axis=0))
        step_result = steps.step_result._replace(truncated=truncated)
        rollout = Rollout(steps.observation, steps.policy_step, step_result, next_value, time_index < length)
        if num_segments > 1:
            rollout = tf.nest.map_structure(
                lambda leaf: tf.concat(tf.split(leaf, num_segments), axis=1), rollout
            )
        return rollout
