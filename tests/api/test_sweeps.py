import shutil
import signal
import time

import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import distributed
import worldmodel_rl
from support import load_example_main, read_all_files, start_python, wait_for_process
from worldmodel_rl import UserError
from worldmodel_rl.cli.main import main
from worldmodel_rl.config.overrides import format_override, parse_overrides

FINISHED_RUN_NAME = "real_ppo_learning_rate_constant=0.01,seed=1"


@pytest.fixture(scope="module")
def example_sweep(tmp_path_factory):
    directory = tmp_path_factory.mktemp("sweep")
    load_example_main("compare_runs")(directory, seeds=[1])
    return directory


@pytest.fixture
def sweep_directory(example_sweep, tmp_path):
    return shutil.copytree(example_sweep, tmp_path / "sweep")


def run_sweep_command(directory, *flags):
    main(
        [
            "sweep",
            f"--output_dir={directory}",
            "--loop_hparams_set=rlmf_tiny",
            "--loop_hparams=rl_env_name=CartPole-v1",
            "--grid=real_ppo_learning_rate_constant=[1e-2]",
            *flags,
        ]
    )


def test_sweep_trains_runs_and_writes_report(example_sweep):
    assert "<td>real_ppo_learning_rate_constant=0.01</td>" in (example_sweep / "report.html").read_text()
    assert len(read_all_files(example_sweep / FINISHED_RUN_NAME)) > 5


def test_repeated_sweep_skips_finished_runs(sweep_directory, capsys):
    run_sweep_command(sweep_directory, "--grid=seed=[1]")
    assert "0 runs of 1 pending" in capsys.readouterr().out


def test_failed_job_is_reported_and_leaves_other_runs_unchanged(sweep_directory, capsys):
    finished_files = read_all_files(sweep_directory / FINISHED_RUN_NAME)
    cluster = distributed.LocalCluster(
        n_workers=1,
        processes=False,
        protocol="tcp://",
        host="127.0.0.1",
        dashboard_address=None,
        scheduler_kwargs={"dashboard_address": "127.0.0.1:0", "dashboard": False},
    )
    with cluster, pytest.raises(SystemExit, match="2"):
        run_sweep_command(
            sweep_directory, "--grid=wrappers=[NoSuch],seed=1", f"--scheduler={cluster.scheduler_address}"
        )
    output = capsys.readouterr()
    assert "failed: worldmodel-rl: Cannot import 'NoSuch'" in output.out
    assert "1 of 1 runs failed" in output.err
    assert "Not started." in (sweep_directory / "report.html").read_text()
    assert read_all_files(sweep_directory / FINISHED_RUN_NAME) == finished_files


def test_local_sweep_exposes_no_socket_or_keyword_value(tmp_path):
    flags = ["--loop_hparams=rl_env_name=CartPole-v1,reset_options={key: SECRET}", "--grid=seed=[1]"]
    process = start_python("-m", "worldmodel_rl", "sweep", f"--output_dir={tmp_path}", *flags)
    parent = psutil.Process(process.pid)
    while not (children := parent.children()) or "-c" not in children[0].cmdline():
        assert process.poll() is None
        time.sleep(0.1)
    connections = parent.net_connections() + children[0].net_connections()
    command_line = " ".join(children[0].cmdline())
    process.terminate()
    wait_for_process(process)
    assert not connections
    assert "SECRET" not in command_line + (tmp_path / "sweep.json").read_text()


def test_sweep_rejects_changed_shared_settings(sweep_directory):
    with pytest.raises(UserError, match="contains a sweep with rl_env_name=CartPole-v1"):
        worldmodel_rl.sweep(sweep_directory, {"seed": [1]}, "rlmf_tiny", rl_env_name="Acrobot-v1")


def test_sigterm_stops_running_job_and_starts_no_other(tmp_path):
    flags = ["--loop_hparams=rl_env_name=CartPole-v1", "--grid=seed=[1,2]"]
    process = start_python("-m", "worldmodel_rl", "sweep", f"--output_dir={tmp_path}", *flags)
    while not (children := psutil.Process(process.pid).children()) or not list(tmp_path.glob("*.log")):
        assert process.poll() is None
        time.sleep(0.1)
    process.terminate()
    assert wait_for_process(process).returncode == 128 + signal.SIGTERM
    assert not any(child.is_running() for child in children)
    assert len(list(tmp_path.glob("*.log"))) == 1
    assert not list(tmp_path.glob("*/results.json"))


@pytest.mark.parametrize(
    ("grid", "message"),
    [
        ({"sed": [1]}, "Did you mean 'seed'"),
        ({"seed": [1, -1]}, "seed must be an integer"),
        ({"seed": []}, "at least one value"),
        ({"seed": range(200), "epochs": range(1, 200)}, "39,800 combinations"),
        ({"network": [print]}, "cannot be passed to"),
        ({"base_algo": ["ppo", "sac"]}, "Unknown base_algo 'sac'"),
    ],
)
def test_invalid_grid_is_rejected_before_any_job_starts(tmp_path, grid, message):
    with pytest.raises(UserError, match=message):
        worldmodel_rl.sweep(tmp_path / "sweep", grid, game="pong")
    assert not list(tmp_path.iterdir())


@settings(max_examples=200, derandomize=True, deadline=None)
@given(st.text("ab ,='\"[]$"))
def test_job_override_round_trips_or_is_rejected(text):
    try:
        formatted = format_override("name", text)
    except UserError:
        assert {"'", '"'} <= set(text)
    else:
        assert parse_overrides([formatted]) == {"name": text}
