import gymnasium
import numpy as np
import pytest

import worldmodel_rl
from history_support import make_replay, simulate_tank
from worldmodel_rl.config.network_settings import ModelSettings
from worldmodel_rl.models.history.encoder import HistoryEncoder
from worldmodel_rl.models.history.model import HistoryModel
from worldmodel_rl.replay.screening import ReadingScreen
from worldmodel_rl.stats.metrics_file import read_epochs


class FaultyTank(gymnasium.Env):
    """The reward of step 123 is -1e12, and the observation of step 140 is -9999."""

    observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (1,), np.float64)
    action_space = gymnasium.spaces.Box(0, 0.5, (1,), np.float64)
    total_steps = 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.level = self.np_random.uniform(0, 4)
        return np.array([self.level]), {}

    def step(self, action):
        self.level = 0.9 * self.level + action[0]
        self.total_steps += 1
        reward = -1e12 if self.total_steps == 123 else -abs(self.level - 2)
        observation = np.array([-9999 if self.total_steps == 140 else self.level], float)
        return observation, reward, False, self.total_steps % 50 == 0, {}


@pytest.fixture(scope="module")
def model_free_run(tmp_path_factory):
    settings = {"num_real_env_frames": 200, "epochs": 2, "real_batch_size": 1, "eval_batch_size": 0}
    return worldmodel_rl.train(FaultyTank, tmp_path_factory.mktemp("faulty"), model_free=True, **settings)


def test_report_names_the_suspect_steps(model_free_run):
    report = (model_free_run.directory / "report.html").read_text(encoding="utf-8")
    assert "-1e+12 at step 123" in report
    assert "-9999 at step 140" in report


def test_model_free_learner_does_not_see_a_reward_spike(model_free_run):
    metrics = read_epochs(model_free_run.directory)[-1]
    assert abs(metrics["real_ppo/value"]) < 100
    assert metrics["real/return"] > -150


def test_sentinels_do_not_change_what_a_history_model_fits():
    levels, actions = simulate_tank(400, seed=0, process_std=0.05)
    clean = np.column_stack([levels, np.sin(np.arange(400) / 10)])
    faulty = clean.copy()
    faulty[20::50, 0] = -9999
    faulty[100:104, 1] = 1e12
    statistics = []
    for observations in (clean, faulty):
        replay, *spaces = make_replay(observations, actions)
        encoder = HistoryEncoder(*spaces, history_length=2, exogenous_columns=[1])
        model = HistoryModel(np.random.default_rng(0), encoder, ModelSettings())
        experience = model.make_experience(replay)
        ReadingScreen(replay).update_repairs()
        encoder.fit(replay)
        experience.refresh(from_scratch=True)
        model.fit(experience)
        variables = (encoder.normalizer.std, model.delta_normalizer.std, model.low, model.high)
        statistics.append(np.concatenate([*variables, model.exogenous_sequences.inverse_std]))
    np.testing.assert_allclose(*statistics, rtol=0.1)


@pytest.mark.slow
def test_policy_is_good_despite_faulty_readings(tmp_path):
    settings = {"epochs": 3, "model_train_steps": 400, "ppo_epochs_num": 25, "simulated_batch_size": 128}
    run = worldmodel_rl.train(FaultyTank, tmp_path, num_real_env_frames=600, **settings)
    assert run.results["suspect_steps"]["count"] == 2
    assert np.median(run.results["eval_returns"]) > -6
