import threading

import numpy as np
import pytest
import tensorflow as tf

from toy_envs import Counter
from worldmodel_rl import UserError
from worldmodel_rl.core import nests
from worldmodel_rl.core.coding import Flat
from worldmodel_rl.envs.batched.real import RealBatchEnv
from worldmodel_rl.policies.actor import PolicyStep
from worldmodel_rl.rollout.collector import Collector

SEED = tf.constant(0, tf.uint64)


class ConstantActor:
    """Always takes action 1. Its value is 10 times the observation, and its log-probability the negation."""

    def initial_state(self, batch_size):
        return ()

    def act(self, state, features, temperature, seed):
        value = self.compute_value(state, features)
        raw_action = Flat(features[:, :0], tf.ones_like(features, tf.int32))
        return state, PolicyStep(
            tf.ones_like(value, tf.int64), raw_action, -features[:, 0], value, value >= 0
        )

    def record_transition(self, state, action, reward):
        return state

    def compute_value(self, state, features):
        return 10 * features[:, 0]


def collect_rollout(*envs, length, **options):
    collector = Collector(RealBatchEnv(envs), ConstantActor(), length, **options)
    return collector, collector.collect(SEED), nests.to_numpy(collector.read_rollout())


@pytest.fixture(scope="module")
def two_env_collection():
    """Four steps of an env that truncates after 2 steps, and of one that terminates after 3."""
    return collect_rollout(Counter((2,), truncates=True), Counter((3,)), length=4)


def test_rollout_stores_each_step(two_env_collection):
    _, _, rollout = two_env_collection
    assert rollout.observation[..., 0].T.tolist() == [[0, 1, 0, 1], [0, 1, 2, 0]]
    assert rollout.step_result.reward.T.tolist() == [[1, 2, 1, 2], [1, 2, 3, 1]]
    assert rollout.step_result.terminated.T.tolist() == [[0, 0, 0, 0], [0, 0, 1, 0]]
    assert rollout.step_result.truncated.T.tolist() == [[0, 1, 0, 1], [0, 0, 0, 1]]
    assert rollout.policy_step.log_prob[:, 1].tolist() == [0, -1, -2, 0]
    assert rollout.policy_step.action.all()


def test_next_value_at_truncation_uses_final_observation(two_env_collection):
    _, _, rollout = two_env_collection
    assert rollout.next_value[:, 0].tolist() == [10, 20, 10, 20]
    assert rollout.next_value[3, 1] == 10


def test_summary_averages_finished_episodes(two_env_collection):
    _, summary, _ = two_env_collection
    assert summary == (8, 13 / 8, 3, (3 + 3 + 6) / 3, (2 + 2 + 3) / 3)


def test_episode_continues_across_rollouts():
    collector, _, _ = collect_rollout(Counter((3,)), length=2)
    summary = collector.collect(SEED)
    assert collector.read_rollout().observation.numpy().ravel().tolist() == [2, 0]
    assert (summary.num_episodes, summary.mean_return) == (1, 6)


def test_forced_reset_starts_new_episode():
    collector, _, _ = collect_rollout(Counter((3,)), length=2, reset_probability=1.0)
    summary = collector.collect(SEED)
    assert collector.read_rollout().observation.numpy().ravel().tolist() == [0, 1]
    assert summary.num_episodes == 0


def test_forced_reset_discards_partial_return_and_length():
    # The first rollout ends one step into an episode. Retaining that step would give return 4 and length 3.
    collector, _, _ = collect_rollout(Counter((2,)), length=3, reset_probability=1.0)
    summary = collector.collect(SEED)
    assert (summary.num_episodes, summary.mean_return, summary.mean_length) == (1, 3, 2)


def test_reset_probability_applies_to_each_env_independently():
    collector, _, _ = collect_rollout(*(Counter((2,)) for _ in range(400)), length=1, reset_probability=0.25)
    summary = collector.collect(tf.constant(1, tf.uint64))
    assert summary.num_episodes == pytest.approx(300, abs=30)
    assert collector.collect(tf.constant(2, tf.uint64)).mean_return == 3


def test_effective_num_agents_splits_rollout_into_bootstrapped_segments():
    _, _, rollout = collect_rollout(Counter((100,)), length=6, effective_num_agents=3)
    assert rollout.observation[..., 0].T.tolist() == [[0, 1], [2, 3], [4, 5]]
    assert rollout.next_value[-1].tolist() == [20, 40, 60]


@pytest.fixture(scope="module")
def partially_filled_collector():
    collector, _, _ = collect_rollout(Counter((100,)), length=4)
    collector.collect(SEED, length=2)
    return collector


def test_short_rollout_is_truncated_and_remainder_is_invalid(partially_filled_collector):
    rollout = nests.to_numpy(partially_filled_collector.read_rollout())
    assert rollout.valid.ravel().tolist() == [1, 1, 0, 0]
    assert (rollout.step_result.truncated[1, 0], rollout.next_value[1, 0]) == (True, 60)


def test_short_rollout_does_not_retrace(partially_filled_collector):
    assert partially_filled_collector.compiled_loop.experimental_get_tracing_count() == 1


def test_evaluation_includes_long_episodes():
    collector = Collector(RealBatchEnv([Counter((1,)), Counter((4,))]), ConstantActor(), max_episodes=5)
    returns, _ = collector.evaluate(SEED, 5)
    assert sorted(returns) == [1, 1, 1, 10, 10]


def test_evaluation_takes_no_extra_step_or_reset():
    env = Counter((2, 3))
    assert Collector(RealBatchEnv([env]), ConstantActor(), max_episodes=3).evaluate(SEED, 3) == ([3, 6, 3], 7)
    assert env.reset_count == 3


def test_env_steps_on_calling_thread():
    thread_ids = set()

    class ThreadRecordingEnv(Counter):
        def step(self, action):
            thread_ids.add(threading.get_ident())
            return super().step(action)

    collect_rollout(ThreadRecordingEnv((9,)), length=3)
    assert thread_ids == {threading.get_ident()}


def test_env_exception_propagates_unchanged(capfd):
    class FailingEnv(Counter):
        def step(self, action):
            if self.step_index == 2:
                raise ZeroDivisionError("in the user's env")
            return super().step(action)

    with pytest.raises(ZeroDivisionError, match="user's env"):
        collect_rollout(FailingEnv((9,)), length=5)
    assert capfd.readouterr().err == ""


def test_nan_reward_is_rejected():
    class NanRewardEnv(Counter):
        def step(self, action):
            return np.float32([0]), np.nan, False, False, {}

    with pytest.raises(UserError, match="reward nan"):
        collect_rollout(NanRewardEnv(), length=2)
