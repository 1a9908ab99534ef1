"""Training from logged steps."""

import contextlib
import io

import numpy as np
import pytest

import worldmodel_rl
from support import load_example_main, read_metrics
from toy_envs import QUICK_SETTINGS, Catch, Corridor
from worldmodel_rl import UserError
from worldmodel_rl.cli.main import main
from worldmodel_rl.datasets.sources import load_dataset
from worldmodel_rl.replay.buffer import ReplayBuffer
from worldmodel_rl.runs.builders import adapt_env
from worldmodel_rl.runs.resolve import resolve_new_run
from worldmodel_rl.training.dataset_loader import DatasetLoader

CORRIDOR_LOG = {"observation": [10, 11, 11], "action": [1, 0], "reward": [-1, -1]}


@pytest.fixture(scope="module")
def log_example(tmp_path_factory):
    """The run of `examples/learn_from_a_log.py`, and the example's standard output."""
    directory = tmp_path_factory.mktemp("log_example")
    settings = QUICK_SETTINGS | {"epochs": 2}
    with contextlib.redirect_stdout(io.StringIO()) as stdout:
        run = load_example_main("learn_from_a_log")(directory, "Corridor-v0", 600, **settings)
    return run, stdout.getvalue()


def test_log_example_solves_corridor_from_logged_steps_only(log_example):
    _, output = log_example
    assert "In the simulator: 6.0\nEvaluation at temperature 0: mean return 6 " in output


def test_further_training_adds_real_steps_to_logged_steps(log_example):
    run, _ = log_example
    step_counts = [(epoch["logged_steps"], epoch["real_steps"]) for epoch in read_metrics(run.directory)]
    assert step_counts == [(600, 0), (600, 0), (600, 60)]  # The first epoch loads the whole log.
    assert run.results["real_steps"] == 60
    assert load_dataset(run.directory).num_steps == 660


def test_further_training_keeps_optimal_policy(log_example):
    run, _ = log_example
    assert run.results["eval_returns"] == [6] * 4
    assert run.rollout(policy="best").observations.tolist() == [10, 11, 12, 13, 14, 15]


def test_further_training_rejects_changed_setting(log_example):
    run, _ = log_example
    with pytest.raises(UserError, match="cannot change when a run is trained further: seed was 0"):
        run.train(10, seed=1)


@pytest.fixture(scope="module")
def offline_run_directory(tmp_path_factory):
    """A run on a CSV log in which the reward equals the position, and no position exceeds 1."""
    directory = tmp_path_factory.mktemp("offline")
    rng = np.random.default_rng(0)
    positions = rng.uniform(-1, 0.9, 400)
    actions = rng.uniform(-0.1, 0.1, 400)
    lines = [
        f"{position:.5f};{action:.5f};{position:.5f};{position + action:.5f}".replace(".", ",")
        for position, action in zip(positions, actions, strict=True)
    ]
    (directory / "log.csv").write_text("\n".join(["Position;Force;Score;Next", *lines]))
    main(
        [
            *("train", f"--output_dir={directory / 'run'}", f"--data={directory / 'log.csv'}"),
            "--columns=observation=position,action=force,reward=score,next_observation=next",
            "--loop_hparams=epochs=1,model_hidden_size=32,ppo_epochs_num=60,eval_world_model=false",
        ]
    )
    return directory / "run"


@pytest.mark.slow
def test_offline_policy_stays_near_logged_states(offline_run_directory):
    agent = worldmodel_rl.load_agent(offline_run_directory)
    position = 0.0
    for _ in range(60):
        position += agent.act([position])[0]
    assert 0.7 < position < 1.6


@pytest.mark.slow
def test_offline_report_states_that_no_real_evaluation_ran(offline_run_directory):
    assert "No evaluation in the real env was run." in (offline_run_directory / "report.html").read_text()


@pytest.fixture(scope="module")
def image_dataset(tmp_path_factory):
    return load_dataset(worldmodel_rl.collect(Catch, tmp_path_factory.mktemp("log"), num_real_env_frames=30))


@pytest.fixture(scope="module")
def image_run_spec(image_dataset):
    run_spec, _ = resolve_new_run("rlmb_tiny", {"num_real_env_frames": 30}, Catch, image_dataset)
    return run_spec


def load_replay(dataset, run_spec, target_step_counts):
    """Loads up to each of `target_step_counts` with a new `DatasetLoader`, as resumed processes do."""
    replay = ReplayBuffer(None, run_spec.preprocessor.space, run_spec.action_space)
    for target_step_count in target_step_counts:
        DatasetLoader(dataset, run_spec, replay).load_steps(target_step_count)
    return replay


def test_schedule_has_separate_stage_for_logged_steps(image_run_spec):
    assert image_run_spec.stages == ((30, 1),)
    assert image_run_spec.hparams.epochs == 2


def test_resumed_dataset_loader_repeats_no_rows(image_dataset, image_run_spec):
    replay = load_replay(image_dataset, image_run_spec, [13, 30])
    [rows] = image_dataset.iterate_shards()
    assert replay["action"].tolist() == rows["action"].tolist()


def test_dataset_loader_preprocesses_frames(image_dataset, image_run_spec):
    replay = load_replay(image_dataset, image_run_spec, [13, 30])
    [rows] = image_dataset.iterate_shards()
    assert (replay["observation"] == np.round(255 * rows["observation"]).transpose(0, 2, 3, 1)).all()


def test_env_is_adapted_to_spaces_inferred_from_log():
    run_spec, env = resolve_new_run(None, {}, None, load_dataset(CORRIDOR_LOG))
    assert env is None
    adapted_env = adapt_env(run_spec, Corridor())
    assert adapted_env.reset()[0].tolist() == [10]
    assert adapted_env.step(1)[0].tolist() == [11]


def test_env_with_other_spaces_than_log_is_rejected():
    run_spec, _ = resolve_new_run(None, {}, None, load_dataset(CORRIDOR_LOG))
    with pytest.raises(UserError, match="but the env has"):
        adapt_env(run_spec, Catch())


def test_real_step_budget_requires_env():
    with pytest.raises(UserError, match=r"num_real_env_frames.* requires an env"):
        resolve_new_run(None, {"num_real_env_frames": 5}, None, load_dataset(CORRIDOR_LOG))


def test_model_free_set_rejects_logged_data():
    with pytest.raises(UserError, match=r"model-free .* logged data"):
        resolve_new_run("rlmf_base", {}, Corridor, load_dataset(CORRIDOR_LOG))
