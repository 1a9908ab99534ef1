"""Training in the real env, without a world model."""

import numpy as np
import pytest

import worldmodel_rl
from support import ListWriter, read_metrics
from toy_envs import Catch, Corridor, Counter
from worldmodel_rl.replay.buffer import ReplayBuffer


@pytest.fixture(scope="module")
def ppo_runs(tmp_path_factory):
    """Two runs with the same settings and seed."""
    settings = {"num_real_env_frames": 3004, "real_batch_size": 4, "real_ppo_epoch_length": 64}
    return [
        worldmodel_rl.train(Corridor, tmp_path_factory.mktemp("ppo"), "rlmf_base", **settings)
        for _ in range(2)
    ]


def test_ppo_solves_corridor_with_exact_budget(ppo_runs):
    results = ppo_runs[0].results
    assert results["eval_returns"] == [6] * 10
    assert results["real_steps"] == 3004
    assert results["simulated_steps"] == 0


def test_same_seed_gives_identical_step_log(ppo_runs):
    first, second = ((run.directory / "data" / "steps.log").read_bytes() for run in ppo_runs)
    assert first == second


def test_a2c_value_normalization_tracks_returns(tmp_path):
    """Every return is 1. With a learning rate of 0, each rollout halves the value error."""
    settings = {"base_algo": "a2c", "a2c_learning_rate_constant": 0, "a2c_epoch_length": 4, "epochs": 4}
    worldmodel_rl.train(
        lambda: Counter([1]), tmp_path, "rlmf_base", num_real_env_frames=16, eval_batch_size=0, **settings
    )
    values = [epoch["real_a2c/value"] for epoch in read_metrics(tmp_path) if "real_a2c/value" in epoch]
    assert values[:3] == pytest.approx([0.5, 0.75, 0.875])


@pytest.fixture(scope="module")
def burn_in_run(tmp_path_factory):
    """An A2C run with a constant return, which ends during the critic's burn-in."""
    settings = {"base_algo": "a2c", "a2c_critic_burn_in": 99, "a2c_epoch_length": 6, "eval_batch_size": 0}
    directory = tmp_path_factory.mktemp("burn_in")
    return worldmodel_rl.train(
        Counter, directory, "rlmf_tiny", num_real_env_frames=120, epochs=10, patience=2, **settings
    )


@pytest.mark.slow
def test_early_stopping_ends_run_without_improvement(burn_in_run):
    assert burn_in_run.results["real_steps"] == 3 * 12


@pytest.mark.slow
def test_critic_burn_in_updates_value_head_but_not_action_head(burn_in_run):
    first, last = (np.load(burn_in_run.directory / "policy" / f"epoch-{epoch:07}.npz") for epoch in (1, 3))
    assert np.array_equal(first["policy/action_head/output/kernel"], last["policy/action_head/output/kernel"])
    assert not np.array_equal(
        first["policy/value_head/output/kernel"], last["policy/value_head/output/kernel"]
    )


class CorridorWithTestEpisodes(Corridor):
    """Penalizes each step of a test episode: by 1,000 in its second episode, or by the reset option."""

    reset_count = 0

    def reset(self, *, seed=None, options=None):
        self.reset_count += 1
        self.penalty = options["penalty"] if options else 1000 * (self.reset_count == 2)
        return super().reset(seed=seed)[0], {"is_test": self.penalty == 1000}

    def step(self, action):
        cell, reward, terminated, truncated, info = super().step(action)
        return cell, reward - self.penalty, terminated, truncated, info


@pytest.fixture(scope="module")
def dqn_run(tmp_path_factory):
    return worldmodel_rl.train(
        CorridorWithTestEpisodes,
        tmp_path_factory.mktemp("dqn"),
        "rlmf_base",
        base_algo="dqn",
        dqn_sampler="prioritised",
        dqn_warm_up=100,
        num_real_env_frames=1200,
        epochs=6,
        test_every_episodes=10,
        test_reset_options={"penalty": 100},
        eval_batch_size=0,
    )


@pytest.mark.slow
def test_replay_excludes_test_episodes(dqn_run):
    replay = ReplayBuffer(dqn_run.directory / "data", Corridor.observation_space, Corridor.action_space)
    assert replay.num_steps == 1200
    assert set(replay["reward"][replay.get_step_indices()]) == {-1, 10}


@pytest.mark.slow
def test_env_can_mark_test_episode_in_reset_info(dqn_run):
    assert read_metrics(dqn_run.directory)[0]["test/return"] < -2000


@pytest.mark.slow
def test_dqn_solves_scheduled_test_episodes_with_their_reset_options(dqn_run):
    assert read_metrics(dqn_run.directory)[-1]["test/return"] == 6 - 500


@pytest.mark.slow
def test_eval_steps_include_test_episodes(dqn_run):
    test_steps = sum(epoch.get("test/steps", 0) for epoch in read_metrics(dqn_run.directory))
    assert dqn_run.results["eval_steps"] == test_steps


@pytest.mark.slow
def test_worker_continues_episodes_across_calls(dqn_run):
    with worldmodel_rl.Worker(dqn_run.directory, Corridor, real_batch_size=2) as worker:
        evaluations = [worker.run(steps=14), worker.run(steps=6), worker.run(episodes=4)]
    assert [evaluation.returns for evaluation in evaluations] == [[6] * 2, [6] * 2, [6] * 4]
    assert [evaluation.steps for evaluation in evaluations] == [14, 6, 20]
    assert evaluations[0].steps_per_second == 14 / evaluations[0].seconds


@pytest.mark.slow
def test_evaluate_accepts_env_instance_despite_real_batch_size(dqn_run):
    [evaluation] = worldmodel_rl.evaluate(dqn_run.directory, Corridor(), real_batch_size=2, eval_batch_size=2)
    assert evaluation.returns == [6, 6]


@pytest.mark.slow
def test_evolution_strategies_solve_corridor(tmp_path):
    settings = {"base_algo": "es", "es_epoch_length": 20, "num_real_env_frames": 4000, "epochs": 10}
    run = worldmodel_rl.train(Corridor, tmp_path, "rlmf_base", **settings)
    assert run.results["eval_returns"] == [6] * 10


@pytest.mark.slow
def test_auxiliary_losses_decrease(tmp_path):
    writer = ListWriter()
    priors = ("temporal_coherence", "proportionality", "causality", "repeatability")
    settings = {
        "num_actors": 0,
        "real_batch_size": 1,
        "num_real_env_frames": 6400,
        "epochs": 4,
        "eval_batch_size": 0,
        "policy_conv_channels": [8, 8, 8],
        "aux_pixel_control": 1,
        "aux_value_replay": 1,
        "aux_reward_prediction": 1,
        **{f"aux_{name}": 0.1 for name in priors},
    }
    worldmodel_rl.train(Catch, tmp_path, "rlmf_unreal", writers=[writer], **settings)
    for name in ("pixel_control", "reward_prediction", "causality"):
        assert writer[-1][f"real_a2c/{name}"] < 0.9 * writer[1][f"real_a2c/{name}"]


@pytest.fixture(scope="module")
def image_training(tmp_path_factory):
    """A run on images with evaluation disabled, and the number of steps that its env received."""
    actions = []

    class RecordingCatch(Catch):
        def step(self, action):
            actions.append(action)
            return super().step(action)

    run = worldmodel_rl.train(
        RecordingCatch, tmp_path_factory.mktemp("catch"), "rlmf_tiny", eval_batch_size=0
    )
    return run, len(actions)


@pytest.mark.slow
def test_run_without_evaluation_takes_no_steps_outside_budget(image_training):
    _, step_count = image_training
    assert step_count == 256


@pytest.mark.slow
def test_image_policy_returns_valid_action(image_training):
    run, _ = image_training
    assert worldmodel_rl.load_agent(run.directory).act(Catch().reset()[0]) in Catch.action_space


@pytest.mark.slow
def test_nonterminating_evaluation_episode_is_truncated(tmp_path):
    settings = {"eval_rl_env_max_episode_steps": None, "eval_batch_size": 1, "eval_every_epochs": 2}
    run = worldmodel_rl.train(lambda: Counter((10**9,)), tmp_path, "rlmf_tiny", **settings)
    assert run.results["eval_returns"] == [1000 * 1001 / 2]
    assert run.results["eval_steps"] == 2000
