import gymnasium
import numpy as np
import pytest

import worldmodel_rl
from support import read_metrics
from worldmodel_rl.replay.buffer import ReplayBuffer

SMALL = {"model_train_steps": 600, "ppo_epochs_num": 60, "simulated_batch_size": 64}


class Tank(gymnasium.Env):
    """The best level is 2. `hold_level_at_one` holds it at 1, and scores about -20."""

    observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (1,), np.float64)
    action_space = gymnasium.spaces.Box(0, 2, (1,), np.float64)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.level = self.np_random.uniform(0.5, 2)
        self.step_count = 0
        return np.array([self.level]), {}

    def step(self, action):
        self.level = 0.5 * self.level + action[0]
        self.step_count += 1
        return np.array([self.level]), -abs(self.level - 2), False, self.step_count == 20, {}


def hold_level_at_one(observation):
    return 1 - 0.5 * observation


@pytest.fixture(scope="module")
def online_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("online")
    settings = {"baseline_policy": hold_level_at_one, "max_action_deviation": 0.15, **SMALL}
    return worldmodel_rl.train(Tank, directory, num_real_env_frames=300, epochs=3, **settings)


def test_every_real_step_stays_within_the_deviation(online_run):
    replay = ReplayBuffer(
        online_run.directory / "data", Tank.observation_space, Tank.action_space, writable=False
    )
    steps = replay.get_step_indices()
    baseline_actions = hold_level_at_one(replay["observation"][replay["previous"][steps]])
    assert np.abs(replay["action"][steps] - baseline_actions).max() == pytest.approx(0.3)


def test_policy_takes_over_from_the_baseline(online_run):
    first, _, last = read_metrics(online_run.directory)
    assert first["real/return"] == pytest.approx(-20, abs=2.5)
    assert last["real/return"] > -16.5


def test_loaded_agent_needs_no_baseline_function_and_honors_the_deviation(online_run):
    assert worldmodel_rl.load_agent(online_run.directory).act([1.2]) == pytest.approx([0.4 + 0.3], abs=0.05)


def test_policy_comparison_estimates_the_real_difference(online_run):
    comparison = online_run.results["policy_comparison"]
    assert comparison["baseline_return"] == pytest.approx(-20, abs=1)
    assert np.mean(comparison["difference_interval"]) == pytest.approx(6, abs=1)


def test_default_final_evaluation_takes_at_most_half_the_budget(online_run):
    assert online_run.results["eval_steps"] == 140


@pytest.mark.parametrize(("mode", "tolerance"), [("agent_real", 1e-4), ("agent_simulated", 1)])
def test_evaluate_scores_a_function(online_run, mode, tolerance):
    evaluation = online_run.evaluate(agent=hold_level_at_one, mode=mode, eval_batch_size=2)
    assert evaluation.returns == pytest.approx([-20, -20], abs=tolerance)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"max_action_deviation": 0.1}, "require baseline_policy or logged data"),
        ({"baseline_policy": 3}, "baseline_policy must be a callable"),
        ({"baseline_policy": hold_level_at_one, "learn_from_real_steps": True}, "learn_from_real_steps"),
    ],
)
def test_unusable_baseline_is_refused_before_anything_is_written(tmp_path, settings, message):
    with pytest.raises(worldmodel_rl.UserError, match=message):
        worldmodel_rl.train(Tank, tmp_path / "run", **settings)
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_reward_function_turns_a_log_without_rewards_into_a_better_policy(tmp_path):
    rng = np.random.default_rng(0)
    levels = np.ones([1500, 1])
    actions = np.zeros([1500, 1])
    for t in range(1499):
        actions[t] = hold_level_at_one(levels[t]) + rng.normal(0, 0.2)
        levels[t + 1] = 0.5 * levels[t] + actions[t]
    run = worldmodel_rl.train(
        None,
        tmp_path,
        data={"observation": levels, "action": actions},
        reward_function=lambda observation, action, next_observation: -np.abs(next_observation[:, 0] - 1.3),
        epochs=4,
        **SMALL,
    )
    assert 0.5 + run.agent().act([1.0]) == pytest.approx([1.3], abs=0.1)
    assert run.results["policy_comparison"]["verdict"] == "better"
