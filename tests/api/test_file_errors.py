"""Missing run files and unwritable directories, at each entry point."""

import errno
import os
import shutil

import numpy as np
import pytest

import worldmodel_rl
from toy_envs import Corridor
from worldmodel_rl import UserError
from worldmodel_rl.cli.main import main

WRITERS = {
    "train": lambda run, path: worldmodel_rl.train(Corridor, path),
    "collect": lambda run, path: worldmodel_rl.collect(Corridor, path),
    "sweep": lambda run, path: worldmodel_rl.sweep(path, {"seed": [1]}, rl_env_name="CartPole-v1"),
    "export": lambda run, path: run.export(path),
    "metrics": lambda run, path: run.evaluate(eval_metrics_dir=path),
    "video": lambda run, path: run.evaluate(debug_video_path=path),
    "record": lambda run, path: run.agent(record=path),
    "report": lambda run, path: worldmodel_rl.write_report(run.directory, path / "report.html"),
}


@pytest.fixture
def read_only_directory(tmp_path, monkeypatch):
    """A directory in which nothing can be created. File modes would not restrict a privileged user."""

    def restrict(function):
        def call_unless_read_only(path, *args, **kwargs):
            if str(path).startswith(str(tmp_path)):
                raise OSError(errno.EROFS, os.strerror(errno.EROFS), str(path))
            return function(path, *args, **kwargs)

        return call_unless_read_only

    monkeypatch.setattr(os, "mkdir", restrict(os.mkdir))
    monkeypatch.setattr(os, "open", restrict(os.open))
    return tmp_path


@pytest.fixture
def run_copy(corridor_run, tmp_path):
    return worldmodel_rl.open_run(shutil.copytree(corridor_run.directory, tmp_path / "run"), Corridor)


@pytest.mark.parametrize("name", WRITERS)
def test_read_only_output_directory_raises(corridor_run, read_only_directory, name):
    with pytest.raises(UserError, match=r"Cannot write .*output.*Read-only file system"):
        WRITERS[name](corridor_run, read_only_directory / "output")


def test_command_reports_existing_read_only_directory_in_one_line(read_only_directory, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["train", f"--output_dir={read_only_directory}", "--loop_hparams=rl_env_name=CartPole-v1"])
    [line] = capsys.readouterr().err.splitlines()
    assert f"Cannot write {read_only_directory}" in line


@pytest.mark.parametrize(
    ("filename", "use_run"),
    [
        ("run.json", lambda run: run.results),
        ("run.json", lambda run: run.train(100)),
        ("exhibits.json", lambda run: worldmodel_rl.write_report(run.directory)),
        ("policy/best.json", lambda run: run.agent("best")),
        ("policy/policy.json", lambda run: run.evaluate()),
        ("world_model/world_model.json", lambda run: run.simulator()),
        ("world_model/weights.npz", lambda run: run.evaluate(agent="planner")),
    ],
)
def test_missing_file_raises(run_copy, filename, use_run):
    (run_copy.directory / filename).unlink()
    with pytest.raises(UserError, match=filename.partition("/")[0]):
        use_run(run_copy)


def test_missing_best_policy_raises(run_copy):
    (run_copy.directory / "policy/best.json").write_text('{"format_version": 2, "epoch": 1}')
    (run_copy.directory / "policy/epoch-0000001.npz").unlink()
    with pytest.raises(UserError, match="best policy, of epoch 1, is missing"):
        run_copy.agent("best")


def test_export_accepts_numpy_batch_size_and_names_missing_model(run_copy, tmp_path):
    shutil.rmtree(run_copy.directory / "world_model")
    with pytest.raises(UserError, match="No trained world model"):
        run_copy.export(tmp_path / "export", batch_size=np.int64(2))


def test_invalid_autoreset_mode_raises(corridor_run):
    with pytest.raises(UserError, match="Did you mean 'SameStep'"):
        corridor_run.simulator(2, autoreset_mode="same_step")
