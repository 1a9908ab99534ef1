"""Every stored run must load with the same outputs, and train further, in every later release.

The archives in `formats/` were written by the release of their format version and are never regenerated.
`1.zip` has two runs and a dataset. Each `1-<name>.zip` has one run of `stored_runs.STORED_RUNS`.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from stored_runs import EXPECTED_FILENAME, STORED_RUNS, compute_outputs, open_stored_run

import toy_envs
import worldmodel_rl
from support import read_all_files
from worldmodel_rl import UserError
from worldmodel_rl.cli.main import main
from worldmodel_rl.config.hparams import SETTINGS
from worldmodel_rl.core.files import FORMAT_VERSION
from worldmodel_rl.datasets.sources import load_dataset
from worldmodel_rl.runs.migrations.settings import LEGACY_SETTING_VALUES, fill_missing_settings
from worldmodel_rl.runs.run_spec import RunSpec

ARCHIVE_DIRECTORY = Path(__file__).parent / "formats"
FAST_TRAINING_RUNS = ("vector_memory_a2c", "model_free_keras_dqn")


@pytest.fixture
def combined_archive(tmp_path):
    shutil.unpack_archive(ARCHIVE_DIRECTORY / "1.zip", tmp_path)
    return tmp_path


def unpack_run(name, directory):
    if name == "multi_agent":
        pytest.importorskip("pettingzoo")
    shutil.unpack_archive(ARCHIVE_DIRECTORY / f"1-{name}.zip", directory)
    return directory / "run"


def read_weights_version(path):
    with np.load(path) as archive:
        return int(archive.get("format_version", 1))


def remove_stored_setting(run_directory, name):
    path = run_directory / "run.json"
    content = json.loads(path.read_text())
    del content["hparams"][name]
    path.write_text(json.dumps(content))


@pytest.mark.parametrize("name", STORED_RUNS)
def test_stored_run_gives_released_outputs_and_is_not_rewritten(tmp_path, name):
    directory = unpack_run(name, tmp_path)
    files = read_all_files(directory)
    expected = json.loads((tmp_path / EXPECTED_FILENAME).read_text())
    outputs = compute_outputs(name, directory)
    assert outputs == {key: pytest.approx(values, rel=1e-4, abs=1e-4) for key, values in expected.items()}
    assert read_all_files(directory) == files


@pytest.mark.parametrize(
    "name",
    [
        name if name in FAST_TRAINING_RUNS else pytest.param(name, marks=pytest.mark.slow)
        for name in STORED_RUNS
    ],
)
def test_stored_run_trains_further_and_keeps_its_old_policies(tmp_path, name):
    directory = unpack_run(name, tmp_path)
    run = open_stored_run(name, directory)
    expected_steps = run.results["real_steps"] + 16
    assert run.train(16).results["real_steps"] == expected_steps
    policies = sorted(directory.glob("policy/*.npz"))
    assert [read_weights_version(path) for path in (policies[0], policies[-1])] == [1, FORMAT_VERSION]
    (directory / "policy" / "best.json").write_text(json.dumps({"format_version": 1, "epoch": 1}))
    for policy in ("best", "last"):
        run.agent(policy)


@pytest.mark.parametrize(
    ("name", "env_class"), [("vectors", toy_envs.Corridor), ("pictures", toy_envs.Catch)]
)
def test_combined_archive_gives_released_outputs(combined_archive, name, env_class):
    expected = json.loads((combined_archive / "expected.json").read_text())[name]
    run = worldmodel_rl.open_run(combined_archive / name)
    agent = run.agent()
    agent.act(env_class().reset(seed=0)[0])
    simulator = run.simulator()
    simulator.reset(seed=0)
    observation, reward, *_ = simulator.step(1)
    assert [probability for _, probability in agent.candidates()] == pytest.approx(
        expected["chances"], abs=1e-3
    )
    assert [np.mean(observation), reward] == pytest.approx(expected["imagined"], abs=1e-3)
    assert [load_dataset(run.directory).num_steps, run.results["real_steps"]] == expected["steps"]


@pytest.mark.slow
def test_run_without_muon_state_trains_further(combined_archive):
    run = worldmodel_rl.open_run(combined_archive / "vectors", toy_envs.Corridor).train(20)
    assert run.results["real_steps"] == load_dataset(run.directory).num_steps == 120


def test_stored_dataset_includes_its_unsealed_shard(combined_archive):
    """The dataset has 7 steps of episodes with rewards 1, 2 and 3. Its last shard was never closed."""
    shards = list(load_dataset(combined_archive / "dataset").read_shards())
    assert np.concatenate([shard["reward"] for shard in shards]).tolist() == [0, 1, 2, 3, 0, 1, 2, 3, 0, 1]


@pytest.mark.parametrize(
    "open_directory",
    [
        worldmodel_rl.open_run,
        load_dataset,
        lambda directory: worldmodel_rl.train(toy_envs.Corridor, directory),
    ],
    ids=["open_run", "load_dataset", "train"],
)
def test_newer_format_is_rejected_without_changing_files(combined_archive, open_directory):
    path = combined_archive / "vectors" / "run.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format_version": FORMAT_VERSION + 1}))
    files = read_all_files(combined_archive)
    with pytest.raises(UserError, match=f"run.json has format version {FORMAT_VERSION + 1}"):
        open_directory(path.parent)
    assert read_all_files(combined_archive) == files


def test_each_setting_added_after_format_1_has_a_legacy_value(tmp_path):
    stored = json.loads((unpack_run("vector_ppo", tmp_path) / "run.json").read_text())["hparams"]
    assert SETTINGS.keys() - stored.keys() == LEGACY_SETTING_VALUES.keys()


def test_stored_setting_overrides_legacy_value(monkeypatch):
    monkeypatch.setitem(LEGACY_SETTING_VALUES, "patience", 7)
    assert fill_missing_settings({"patience": 3})["patience"] == 3


def test_missing_setting_takes_legacy_value_instead_of_default(tmp_path, monkeypatch):
    monkeypatch.setitem(LEGACY_SETTING_VALUES, "patience", 7)
    directory = unpack_run("vector_ppo", tmp_path)
    remove_stored_setting(directory, "patience")
    assert RunSpec.load(directory / "run.json").hparams.patience == 7


def test_report_compares_run_that_lacks_a_setting(tmp_path, monkeypatch):
    monkeypatch.setitem(LEGACY_SETTING_VALUES, "patience", 7)
    directories = [unpack_run("vector_ppo", tmp_path / name) for name in ("complete", "incomplete")]
    remove_stored_setting(directories[1], "patience")
    main(["report", *map(str, directories), f"--report_path={tmp_path / 'report.html'}"])
    assert "patience=7" in (tmp_path / "report.html").read_text()
