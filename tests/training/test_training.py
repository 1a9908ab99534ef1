"""The life cycle of a run: its budget, its directory, reproducibility and invalid requests."""

import json
import shutil

import numpy as np
import pytest

import worldmodel_rl
from support import read_all_files
from toy_envs import CORRIDOR_SETTINGS, QUICK_SETTINGS, Boiler, Catch, Corridor
from worldmodel_rl import UserError
from worldmodel_rl.runs.directory import RunDirectory
from worldmodel_rl.runs.resolve import resolve_new_run

# Three real steps are too few to learn `Corridor`, so an optimal policy must come from the copied model.
FROZEN_MODEL_SETTINGS = QUICK_SETTINGS | {"epochs": 1, "model_train_steps": 0, "num_real_env_frames": 3}


def make_default_run_spec():
    run_spec, _ = resolve_new_run(None, {}, Corridor)
    return run_spec


def test_run_solves_corridor_with_exact_budget(corridor_run):
    results = json.loads((corridor_run.directory / "results.json").read_text())
    assert results["eval_returns"] == [6, 6, 6, 6]
    assert results["real_steps"] == 400
    assert results["eval_steps"] == 20
    assert results["simulated_steps"] == 3 * 25 * 256 * 32


def test_train_does_not_modify_finished_run(corridor_run):
    original_files = read_all_files(corridor_run.directory)
    run = worldmodel_rl.train(Corridor, corridor_run.directory, num_real_env_frames=400, **CORRIDOR_SETTINGS)
    assert run == corridor_run
    assert read_all_files(corridor_run.directory) == original_files


def test_train_reports_settings_that_differ_from_stored_run(corridor_run):
    original_files = read_all_files(corridor_run.directory)
    settings = CORRIDOR_SETTINGS | {"num_real_env_frames": 500, "seed": 5}
    with pytest.raises(UserError, match="different settings") as error_info:
        worldmodel_rl.train(Corridor, corridor_run.directory, **settings)
    assert "seed was 0 and is now 5" in str(error_info.value)
    assert "num_real_env_frames was 400 and is now 500" in str(error_info.value)
    assert read_all_files(corridor_run.directory) == original_files


def test_evaluate_does_not_modify_run(corridor_run):
    original_files = read_all_files(corridor_run.directory)
    [evaluation] = worldmodel_rl.evaluate(corridor_run.directory, Corridor, eval_batch_size=3)
    assert evaluation.returns == [6, 6, 6]
    assert read_all_files(corridor_run.directory) == original_files


@pytest.mark.slow
def test_overlapped_training_is_deterministic(tmp_path):
    settings = {"epochs": 4, "overlap_training": True, "eval_batch_size": 0, "eval_world_model": False}
    runs = [worldmodel_rl.train(Corridor, tmp_path / name, "rlmb_tiny", **settings) for name in "ab"]
    first, second = (np.load(run.directory / "policy" / "epoch-0000004.npz") for run in runs)
    assert all(np.array_equal(first[name], second[name]) for name in first)


@pytest.fixture(scope="module")
def model_only_run(tmp_path_factory):
    """A run that trains a world model on random steps, and no policy."""
    settings = QUICK_SETTINGS | {"epochs": 1, "num_real_env_frames": 400, "ppo_epochs_num": 0}
    return worldmodel_rl.train(Corridor, tmp_path_factory.mktemp("model_only"), **settings)


@pytest.fixture
def copied_model_directory(model_only_run, tmp_path):
    shutil.copytree(model_only_run.directory / "world_model", tmp_path / "world_model")
    return tmp_path


@pytest.mark.slow
def test_run_without_policy_updates_takes_no_simulated_steps(model_only_run):
    assert model_only_run.results["simulated_steps"] == 0


@pytest.mark.slow
def test_copied_model_with_other_architecture_is_rejected(copied_model_directory):
    original_files = read_all_files(copied_model_directory)
    settings = FROZEN_MODEL_SETTINGS | {"model_hidden_size": 8}
    with pytest.raises(UserError, match="incompatible with the run: model_hidden_size was 32 and is now 8"):
        worldmodel_rl.train(Corridor, copied_model_directory, **settings)
    assert read_all_files(copied_model_directory) == original_files


@pytest.mark.slow
def test_policy_trains_in_frozen_copied_model(copied_model_directory):
    original_files = read_all_files(copied_model_directory)
    run = worldmodel_rl.train(Corridor, copied_model_directory, **FROZEN_MODEL_SETTINGS)
    assert run.results["eval_returns"] == [6] * 4
    assert read_all_files(copied_model_directory / "world_model") == original_files


def test_partially_written_model_is_not_treated_as_copied_model(tmp_path):
    directory = RunDirectory(tmp_path)
    with directory.acquire(make_default_run_spec()):
        (tmp_path / "world_model").mkdir()
        (tmp_path / "world_model" / "weights.npz.partial").touch()
    with directory.acquire(make_default_run_spec()):
        assert directory.find_model_weights(required=False) is None


@pytest.mark.parametrize(
    ("env", "hparams_set", "settings", "message"),
    [
        ("CartPol-v1", None, {}, "Did you mean 'CartPole-v1'"),
        ("no_such_module:Env-v0", None, {}, "No module named 'no_such_module'"),
        (Corridor, None, {"base_algo": "es", "aux_causality": 1}, "es does not work with aux_causality"),
        (Boiler, None, {"base_algo": "dqn"}, "fully discrete"),
        (Corridor, None, {"exploration": "gaussian"}, "requires continuous actions"),
        (Corridor, None, {"aux_pixel_control": 1}, "reads frames"),
        (Corridor, None, {"network": "no_such.Network"}, "Cannot import 'no_such.Network' for network"),
        (Corridor, None, {"writers": "no_such.Writer"}, "Cannot import 'no_such.Writer' for writers"),
        (None, None, {}, "No env is specified"),
        (7, None, {}, "function that returns"),
        (Corridor(), None, {"real_batch_size": 2}, "a function that creates envs"),
        (Corridor, None, {"model_train_steps": 0}, "requires a trained world_model/"),
        (Corridor, None, {"game": "pong"}, "specified twice"),
        (Corridor, "rlmb_pixels", {}, "requires image observations"),
        (Corridor, None, {"real_batch_size": 3}, "multiple of real_batch_size"),
        (Corridor, "rlmf_base", {"real_ppo_effective_num_agents": 7}, "equal segments"),
        (Corridor, None, {"model_ensemble_size": 1}, "at least 2"),
        (Catch, None, {"resize_width_factor": 8}, "at least 8"),
    ],
)
def test_invalid_request_is_rejected_before_writing_files(tmp_path, env, hparams_set, settings, message):
    with pytest.raises(UserError, match=message):
        worldmodel_rl.train(env, tmp_path / "run", hparams_set, **settings)
    assert not list(tmp_path.iterdir())


def test_train_rejects_locked_run(tmp_path):
    with (
        RunDirectory(tmp_path).acquire(make_default_run_spec()),
        pytest.raises(UserError, match="Another process"),
    ):
        worldmodel_rl.train(Corridor, tmp_path)


def test_train_rejects_nonempty_directory_that_is_not_a_run(tmp_path):
    (tmp_path / "other").mkdir()
    with pytest.raises(UserError, match="is not a run and contains 'other'"):
        worldmodel_rl.train(Corridor, tmp_path)
