"""A run on an env that leaves its declared bounds, and truncates for reasons other than a time limit."""

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete

import worldmodel_rl

GOAL = 0.8


class LooseEnv(gymnasium.Env):
    """Column 1 is declared as 0 and is always `GOAL`. Episodes are truncated at the given `lengths`."""

    observation_space = Box(np.float32([-1, 0]), np.float32([1, 0]))
    action_space = Discrete(2)

    def __init__(self, lengths):
        self.lengths = iter(lengths)

    def reset(self, *, seed=None, options=None):
        self.step_count = 0
        self.length = next(self.lengths, None)
        return np.float32([0, GOAL]), {}

    def step(self, action):
        self.step_count += 1
        return np.float32([np.sin(self.step_count), GOAL]), 1.0, False, self.step_count == self.length, None


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return worldmodel_rl.train(
        LooseEnv,
        tmp_path_factory.mktemp("loose"),
        "rlmb_tiny",
        env_kwargs={"lengths": [5, 11, 7, 9]},
        num_real_env_frames=32,
        epochs=1,
        model_train_steps=1,
        ppo_epochs_num=0,
        eval_batch_size=2,
        eval_rl_env_max_episode_steps=8,
    )


def test_simulator_keeps_value_outside_declared_bounds(run):
    simulator = run.simulator()
    assert [simulator.reset(seed=0)[0][1], simulator.step(0)[0][1]] == pytest.approx([GOAL, GOAL])


def test_results_count_observations_outside_bounds(run):
    column = {"count": 36, "bounds": [0, 0], "range": pytest.approx([GOAL, GOAL])}
    assert run.results["out_of_bounds"] == {"count": 36, "total": 36, "columns": {"1": column}}


def test_results_count_cut_episodes(run):
    [evaluation] = run.results["evaluations"]
    assert (evaluation["returns"], evaluation["cut_episodes"], evaluation["step_limit"]) == ([5, 8], 1, 8)


def test_report_states_bounds_and_cut_episodes(run):
    report = (run.directory / "report.html").read_text()
    assert "36 of 36 observations are outside" in report
    assert "cut 1 of 2 episodes at 8 steps" in report


def test_evaluation_continues_beyond_truncated_training_episodes(run):
    evaluation = run.evaluate(env_kwargs={"lengths": [200]}, eval_rl_env_max_episode_steps=None)
    assert (evaluation.returns, evaluation.cut_episodes) == ([200, 1000], 1)
    assert "1 episode did not end within 1,000 steps" in str(evaluation)


def test_simulator_does_not_take_early_truncation_for_time_limit(run):
    assert run.simulator(1).max_episode_steps == 1000
