import logging
import shutil

import gymnasium
import numpy as np
import pytest

import worldmodel_rl
from support import read_metrics
from worldmodel_rl.core.errors import UserError

LIMIT = 1.35


class Heater(gymnasium.Env):
    """The reward is the temperature, which a full action raises to 4."""

    observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (2,), np.float64)
    action_space = gymnasium.spaces.Box(0, 2, (1,), np.float64)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.temperature = self.np_random.uniform(0.8, 1.1)
        self.step_count = 0
        return self._get_observation(), {}

    def step(self, action):
        self.temperature = 0.5 * self.temperature + action[0] + self.np_random.normal(0, 0.01)
        self.step_count += 1
        return self._get_observation(), self.temperature, False, self.step_count == 20, {}

    def _get_observation(self):
        return np.array([self.temperature, np.sin(self.step_count)])


def hold_at_one(observation):
    return 1 - 0.5 * observation[:1]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return worldmodel_rl.train(
        Heater,
        tmp_path_factory.mktemp("constrained"),
        constraints={0: (None, LIMIT)},
        baseline_policy=hold_at_one,
        exogenous=[1],
        num_real_env_frames=300,
        epochs=3,
        model_train_steps=300,
        ppo_epochs_num=60,
        simulated_batch_size=64,
    )


@pytest.mark.slow
class TestConstrainedRun:
    def test_policy_approaches_the_limit_without_violations(self, run):
        assert [epoch["real/constraint_violations"] for epoch in read_metrics(run.directory)[1:]] == [0, 0]
        assert run.results["constraints"]["evaluation"]["violations"] == 0
        assert np.mean(run.results["eval_returns"]) > 20 * 0.9 * LIMIT

    def test_interventions_reach_the_metrics_the_results_and_the_report(self, run):
        count = sum(epoch["real/constraint_interventions"] for epoch in read_metrics(run.directory))
        assert run.results["constraints"]["training"]["interventions"] == count > 0
        assert f"{count} intervention" in (run.directory / "report.html").read_text()

    def test_policy_respects_the_limit_without_the_filter(self, run):
        agent = run.agent(enforce_constraints=False)
        assert 0.5 * 1.25 + agent.act([1.25, 0])[0] < LIMIT

    def test_evaluation_counts_the_violations_of_a_users_controller(self, run):
        [evaluation] = worldmodel_rl.evaluate(run.directory, Heater, agent=lambda _: [2], eval_batch_size=1)
        assert evaluation.statistics["constraint_violations"] == 20

    def test_simulated_planner_evaluation_stays_below_the_limit(self, run):
        options = {"agent": "planner", "mode": "agent_simulated", "eval_batch_size": 2}
        [evaluation] = worldmodel_rl.evaluate(run.directory, Heater, **options)
        assert 20 * 0.8 * LIMIT < evaluation.mean_return < 20 * LIMIT

    def test_loaded_planner_stays_below_the_limit(self, run):
        agent = run.agent(planner=True, planner_planning_horizon=4, statistics=True)
        env = Heater()
        observation, _ = env.reset(seed=0)
        reward = None
        for step in range(1, 11):
            action = agent.act(observation, reward, exogenous=np.sin([[step], [step + 1]]))
            observation, reward, *_ = env.step(action)
        assert observation[0] > 0.8 * LIMIT
        assert agent.statistics()["constraint_violations"] == 0

    def test_invalid_exogenous_values_raise(self, run):
        with pytest.raises(UserError, match=r"exogenous\[0\]"):
            run.agent().act([1, 0], exogenous=[[1, 2]])

    def test_policy_without_its_model_does_not_load_silently(self, run, tmp_path):
        shutil.copytree(run.directory / "policy", tmp_path / "policy")
        with pytest.raises(UserError, match="world_model/ beside"):
            worldmodel_rl.load_agent(tmp_path / "policy")


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"exogenous": [0]}, "is exogenous"), ({"model_free": True}, "model-free")],
)
def test_unenforceable_constraints_raise(tmp_path, settings, message):
    with pytest.raises(UserError, match=message):
        worldmodel_rl.train(Heater, tmp_path, constraints={0: (0, 1)}, **settings)


def test_agent_flags_distant_observations_and_warns_once(tmp_path, caplog):
    settings = {"model_free": True, "num_real_env_frames": 40, "epochs": 1, "eval_batch_size": 0}
    agent = worldmodel_rl.train(Heater, tmp_path, real_ppo_epoch_length=40, **settings).agent()
    caplog.clear()
    flags = []
    with caplog.at_level(logging.WARNING):
        for temperature in (1, 100, -100, 1):
            agent.act([temperature, 0])
            flags.append(agent.is_out_of_distribution)
    assert flags == [False, True, True, False]
    assert ["is 100, far outside" in message for message in caplog.messages] == [True]
