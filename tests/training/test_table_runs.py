"""Runs that start from a table, and that add later logs."""

import json

import numpy as np
import polars as pl
import pytest

import worldmodel_rl
from toy_envs import QUICK_SETTINGS, Corridor
from worldmodel_rl import UserError
from worldmodel_rl.cli.main import main
from worldmodel_rl.datasets.sources import load_dataset
from worldmodel_rl.replay.buffer import ReplayBuffer
from worldmodel_rl.runs.logged_data import attach_later_log
from worldmodel_rl.runs.resolve import resolve_new_run
from worldmodel_rl.runs.schedule import compute_epoch_end_steps
from worldmodel_rl.training.dataset_loader import DatasetLoader

COLUMNS = {"observation": "<level>", "exogenous": "rain", "action": "valve"}
RESULTS = {"real_steps": 0, "epochs": 1}


def make_frame(seed, row_count=61, period_seconds=60):
    values = np.random.default_rng(seed).uniform(size=[3, row_count])
    times = np.datetime64("2026-01-01", "ms") + 1000 * period_seconds * np.arange(row_count)
    return pl.DataFrame({"time": times, **dict(zip(["<level>", "rain", "valve"], values, strict=True))})


def resolve_table_run(**overrides):
    return resolve_new_run(None, overrides, None, load_dataset(make_frame(0), COLUMNS))[0]


def test_table_roles_reach_run_spec():
    run_spec = resolve_table_run()
    assert (run_spec.observation_names, run_spec.action_names) == (("<level>", "rain"), ("valve",))
    assert (run_spec.hparams.exogenous, run_spec.has_rewards) == (["rain"], False)


def test_log_without_reward_cannot_precede_real_steps():
    with pytest.raises(UserError, match="The data has no reward"):
        resolve_new_run(None, {}, Corridor, load_dataset({"observation": [10, 11, 11], "action": [1, 0]}))


@pytest.mark.parametrize(
    ("frame", "results", "message"),
    [
        (make_frame(1, period_seconds=10), RESULTS, "sampling period is 10 s, but the run's is 60 s"),
        (make_frame(1).with_columns(reward=1), RESULTS, "has a reward, but the run has none"),
        (make_frame(1), None, "must be finished"),
    ],
)
def test_incompatible_later_log_is_rejected(frame, results, message):
    with pytest.raises(UserError, match=message):
        attach_later_log(resolve_table_run(), load_dataset(frame, COLUMNS), results)


def test_later_log_is_scheduled_after_real_steps():
    run_spec, _ = resolve_new_run(None, {"num_real_env_frames": 100, "epochs": 2}, Corridor)
    log = load_dataset({"observation": [10] * 11, "action": [1] * 10, "reward": [0] * 10})
    run_spec = attach_later_log(run_spec, log, {"real_steps": 100, "epochs": 2})
    counts = [(steps, run_spec.count_logged_steps(steps)) for steps in compute_epoch_end_steps(run_spec)]
    assert counts == [(50, 0), (100, 0), (105, 5), (110, 10)]


def test_resumed_later_log_repeats_no_rows():
    first, later = (load_dataset(make_frame(seed), COLUMNS) for seed in (0, 1))
    run_spec = resolve_table_run()
    replay = ReplayBuffer(None, run_spec.observation_space, run_spec.action_space)
    DatasetLoader(first, run_spec, replay).load_steps(60)
    run_spec = attach_later_log(run_spec, later, RESULTS)
    for target_step_count in (75, 120):
        DatasetLoader(later, run_spec, replay).load_steps(target_step_count)
    assert replay["observation"][:, 0].tolist() == [*make_frame(0)["<level>"], *make_frame(1)["<level>"]]


@pytest.fixture(scope="module")
def extended_run(tmp_path_factory):
    """A run on a DataFrame, to which the command line adds a file, and Python adds the same log again."""
    directory = tmp_path_factory.mktemp("table")
    settings = QUICK_SETTINGS | {"eval_world_model": False, "model_train_steps": 2, "model_xla": False}
    settings.pop("num_real_env_frames", None)
    run = worldmodel_rl.train(None, directory / "run", data=make_frame(0), columns=COLUMNS, **settings)
    make_frame(1, 41).write_csv(directory / "later.csv")
    main(["train", f"--output_dir={run.directory}", "--further", f"--data={directory / 'later.csv'}"])
    return run.train(0, data=make_frame(1, 41))


@pytest.mark.slow
def test_later_log_is_added_once(extended_run):
    assert (extended_run.results["logged_steps"], extended_run.results["real_steps"]) == (100, 0)
    assert load_dataset(extended_run.directory).num_steps == 100


@pytest.mark.slow
def test_run_stores_and_reports_data_notes(extended_run):
    assert (
        "Read 61 rows of the DataFrame."
        in json.loads((extended_run.directory / "run.json").read_text())["data_notes"]
    )
    assert "<li>Read 41 rows of later.csv.</li>" in (extended_run.directory / "report.html").read_text()
