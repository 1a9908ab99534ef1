import numpy as np
import pytest
import tensorflow as tf
from gymnasium.spaces import Box, Discrete

from worldmodel_rl.envs.batched.batch_env import StepResult
from worldmodel_rl.learners.replay_source import SequenceBatch, SimulatedReplaySource
from worldmodel_rl.models.vector_encoder import VectorEncoder
from worldmodel_rl.policies.actor import PolicyStep
from worldmodel_rl.rollout.buffer import Rollout


def make_column(values, dtype):
    return tf.cast(tf.constant(values)[:, None], dtype)


def test_sequence_returns_bootstrap_at_last_valid_state_unless_terminated():
    valid = np.array([[1, 1, 1], [1, 1, 1], [1, 0, 0]], bool)
    terminated = np.array([[0, 0, 0], [0, 0, 1], [0, 0, 0]], bool)
    rewards = np.float32([[1] * 3, [2] * 3])
    values = np.float32([[5] * 3, [20] * 3, [40] * 3])
    returns = SequenceBatch((), (), (), terminated, valid).compute_returns(rewards, values, gamma=0.5)
    assert returns[0].numpy() == pytest.approx([1 + 1 + 10, 1 + 10, 1])


def test_simulated_source_drops_only_truncated_steps():
    def read_rollout():
        terminated = make_column([0, 1, 0, 0, 0, 0], tf.bool)
        truncated = make_column([0, 0, 0, 1, 0, 1], tf.bool)
        times = make_column([0, 1, 2, 3, 4, 5], tf.float32)
        policy_step = PolicyStep(tf.cast(times, tf.int64), (), (), (), ())
        step_result = StepResult(10 * times, terminated, truncated, {})
        return Rollout(times[..., None], policy_step, step_result, (), times >= 0)

    source = SimulatedReplaySource(read_rollout, VectorEncoder(Box(0, 9, (1,)), Discrete(9)))
    source.refresh()
    replay = source.replay
    indices = replay.get_step_indices()
    assert replay["observation"][replay["previous"][indices], 0].tolist() == [0, 1, 2, 4]
    assert replay["action"][indices].tolist() == [0, 1, 2, 4]
    assert replay["reward"][indices].tolist() == [0, 10, 20, 40]
    assert replay["terminated"][indices].tolist() == [0, 1, 0, 0]
