"""Tests of the legacy adapters, against the real `gym` package."""

import gymnasium
import numpy as np
import pytest

import worldmodel_rl
from worldmodel_rl.envs.gym.legacy import FromLegacy
from worldmodel_rl.runs.resolve import resolve_new_run

gym = pytest.importorskip("gym")


class LegacyCorridor(gym.Env):
    observation_space = gym.spaces.Discrete(4)
    action_space = gym.spaces.Discrete(2)
    is_seeded = False
    is_closed = False

    def seed(self, seed=None):
        self.is_seeded = True

    def reset(self):
        self.cell = 0
        self.step_index = 0
        return self.cell

    def step(self, action):
        self.cell += action
        self.step_index += 1
        truncated = self.step_index == 5 and self.cell < 3
        return self.cell, -1.0, self.cell == 3 or truncated, {"TimeLimit.truncated": truncated}

    def close(self):
        self.is_closed = True


def test_from_legacy_reports_termination():
    env = FromLegacy(LegacyCorridor())
    assert env.reset(seed=0) == (0, {})
    assert [env.step(1)[2:4] for _ in range(3)][-2:] == [(False, False), (True, False)]


def test_from_legacy_reports_time_limit_as_truncation():
    env = FromLegacy(LegacyCorridor())
    env.reset()
    assert [env.step(0)[2:4] for _ in range(5)][-1] == (False, True)


@pytest.mark.slow
def test_train_learns_legacy_instance_without_closing_it(tmp_path):
    env = LegacyCorridor()
    settings = {"num_real_env_frames": 1024, "real_ppo_epoch_length": 128}
    assert worldmodel_rl.train(env, tmp_path, "rlmf_base", **settings).results["eval_returns"] == [-3] * 10
    assert env.is_seeded
    assert not env.is_closed


def test_id_registered_only_in_gym_is_created_with_episode_limit():
    gym.register("OnlyInGym-v0", "gym.envs.classic_control:CartPoleEnv", max_episode_steps=3)
    run_spec, env = resolve_new_run(None, {"rl_env_name": "OnlyInGym-v0"}, None)
    assert run_spec.episode_limit == 3
    assert run_spec.action_space == gymnasium.spaces.Discrete(2)
    assert np.array_equal(env.reset(seed=1)[0], env.reset(seed=1)[0])
    assert [env.step(0)[3] for _ in range(3)] == [False, False, True]


def test_legacy_simulator_has_four_value_step_api(corridor_run):
    env = worldmodel_rl.LegacySimulatedGymEnv(corridor_run.directory, max_episode_steps=2)
    assert isinstance(env, gym.Env)
    assert env.action_space == gym.spaces.Discrete(3, start=-1)
    assert env.reset() == 10
    assert env.step(1) == (11, -1, False, {})
    assert env.step(1) == (12, -1, True, {"TimeLimit.truncated": True})


def test_legacy_batch_simulator_resets_selected_indices(corridor_run):
    envs = worldmodel_rl.LegacySimulatedBatchGymEnv(corridor_run.directory, 2)
    envs.reset()
    envs.step([1, 1])
    assert envs.reset([1]).tolist() == [10]
    assert [array.tolist() for array in envs.step([1, 1])] == [[12, 11], [-1, -1], [False, False]]
