"""A wrapper's statistics from training also apply in evaluation, in deployment and after a resume."""

import gymnasium
import numpy as np
import pytest
from gymnasium.wrappers import NormalizeObservation, NormalizeReward, RecordEpisodeStatistics

import worldmodel_rl
from toy_envs import Boiler
from worldmodel_rl.envs.gym.subprocess_env import SubprocessEnv
from worldmodel_rl.envs.gym.wrapper_state import (
    WrapperStateTracker,
    read_wrapper_state,
    restore_wrapper_state,
)
from worldmodel_rl.runs.bundles import PolicyBundle

COUNT_NAME = "NormalizeObservation/0/obs_rms/count"


class PeakScaling(gymnasium.ObservationWrapper):
    def __init__(self, env, gain=1.0):
        super().__init__(env)
        self.gain = gain
        self._peak = None

    def observation(self, observation):
        self._peak = np.maximum(np.abs(observation), 0 if self._peak is None else self._peak)
        return self.gain * observation / self._peak


def make_normalized_env(env_id="Pendulum-v1"):
    return NormalizeReward(NormalizeObservation(RecordEpisodeStatistics(gymnasium.make(env_id))))


def run_steps(env, seed):
    env.reset(seed=seed)
    env.action_space.seed(seed)
    return [env.step(env.action_space.sample())[:2] for _ in range(10)]


def accumulate_state(env):
    tracker = WrapperStateTracker(env)
    run_steps(env, seed=0)
    return tracker.read_changes()


def test_restored_normalizers_continue_as_originals():
    original = make_normalized_env()
    restored = make_normalized_env()
    restore_wrapper_state(restored, accumulate_state(original))
    original.discounted_reward *= 0  # It belongs to the episode in progress.
    np.testing.assert_equal(run_steps(restored, seed=1), run_steps(original, seed=1))


def test_frozen_statistics_do_not_change():
    state = accumulate_state(make_normalized_env())
    env = make_normalized_env()
    restore_wrapper_state(env, state, freeze=True)
    run_steps(env, seed=1)
    np.testing.assert_equal(read_wrapper_state(env), state)


def test_custom_wrapper_receives_statistics_and_keeps_its_parameters():
    original = PeakScaling(Boiler())
    restored = PeakScaling(Boiler(), gain=2.0)
    restore_wrapper_state(restored, accumulate_state(original))
    assert (restored._peak.tolist(), restored.gain) == (original._peak.tolist(), 2)


def test_state_cannot_assign_other_attributes():
    env = PeakScaling(Boiler())
    restore_wrapper_state(env, {"PeakScaling/0/env": np.array(1), "PeakScaling/0/step": np.array(1)})
    assert isinstance(env.env, Boiler)
    assert callable(env.step)


def test_state_reaches_wrappers_in_subprocess():
    state = accumulate_state(make_normalized_env())
    with SubprocessEnv(lambda: NormalizeReward(NormalizeObservation(gymnasium.make("Pendulum-v1")))) as env:
        env.connect()
        restore_wrapper_state(env, state)
        np.testing.assert_equal(read_wrapper_state(env), state)


@pytest.fixture(scope="module")
def created_envs():
    return []


@pytest.fixture(scope="module")
def run(tmp_path_factory, created_envs):
    """A run of 32 steps that is resumed for 16 more, with one episode and an evaluation each."""

    def make_env():
        created_envs.append(NormalizeObservation(gymnasium.make("Pendulum-v1", max_episode_steps=50)))
        return created_envs[-1]

    settings = {"num_real_env_frames": 32, "epochs": 1, "real_batch_size": 1, "eval_batch_size": 1}
    return worldmodel_rl.train(make_env, tmp_path_factory.mktemp("run"), "rlmf_tiny", **settings).train(16)


@pytest.mark.slow
def test_resumed_run_continues_statistics(run):
    assert PolicyBundle.load(run.directory).wrapper_state[COUNT_NAME] == pytest.approx(33 + 17, abs=0.01)


@pytest.mark.slow
def test_evaluation_uses_frozen_statistics(run, created_envs):
    assert created_envs[-1].obs_rms.count == pytest.approx(50, abs=0.01)
    assert not created_envs[-1].update_running_mean


@pytest.mark.slow
def test_prepared_env_normalizes_as_in_training(run):
    agent = run.agent()
    env = agent.prepare_env(NormalizeObservation(gymnasium.make("Pendulum-v1")))
    raw_observation, _ = gymnasium.make("Pendulum-v1").reset(seed=0)
    state = PolicyBundle.load(run.directory).wrapper_state
    mean, variance = (state[f"NormalizeObservation/0/obs_rms/{name}"] for name in ("mean", "var"))
    assert env.reset(seed=0)[0] == pytest.approx((raw_observation - mean) / np.sqrt(variance), rel=1e-3)
