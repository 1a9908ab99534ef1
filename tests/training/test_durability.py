import json
import os
import shutil
import signal
import threading
import time

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete

import worldmodel_rl
from worldmodel_rl import UserError
from worldmodel_rl.cli import report
from worldmodel_rl.cli.main import main
from worldmodel_rl.datasets.recorder import Recorder
from worldmodel_rl.datasets.sources import load_dataset
from worldmodel_rl.replay.buffer import ReplayBuffer
from worldmodel_rl.training import launch
from worldmodel_rl.training.checkpoint_barrier import CheckpointBarrier

SETTINGS = {
    "num_real_env_frames": 60,
    "real_batch_size": 2,
    "rl_env_max_episode_steps": 7,
    "eval_batch_size": 0,
}


class Tank(gymnasium.Env):
    observation_space = Box(0, 1, (1,))
    action_space = Discrete(2)
    total_steps = 0
    log_directory = None
    stored_counts = []  # noqa: RUF012

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.float32([0]), {}

    def step(self, action):
        if Tank.log_directory:
            Tank.stored_counts.append(open_replay(Tank.log_directory).num_steps)
        Tank.total_steps += 1
        return np.float32([action]), float(action), False, False, {}


def open_replay(directory):
    return ReplayBuffer(directory / "data", Tank.observation_space, Tank.action_space, writable=False)


@pytest.fixture(scope="module")
def finished_directory(tmp_path_factory):
    """A run whose first process died just before finalization."""
    directory = tmp_path_factory.mktemp("run")

    def raise_interrupt(*_):
        raise KeyboardInterrupt

    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(launch, "finalize_run", raise_interrupt)
        monkeypatch.setattr(Tank, "log_directory", directory)
        with pytest.raises(KeyboardInterrupt):
            worldmodel_rl.train(
                Tank, directory, "rlmb_tiny", overlap_training=True, checkpoint_seconds=0, **SETTINGS
            )
    worldmodel_rl.open_run(directory, Tank).train()
    return directory


@pytest.fixture
def run(finished_directory, tmp_path):
    return worldmodel_rl.open_run(shutil.copytree(finished_directory, tmp_path / "run"), Tank)


@pytest.mark.usefixtures("finished_directory")
def test_each_step_is_on_disk_before_next_env_steps():
    assert Tank.stored_counts == list(range(60))


def test_batched_steps_store_time_limit(finished_directory):
    episodes = open_replay(finished_directory).episodes
    assert {(episode.length, episode.truncated) for episode in episodes} == {(7, True)}


def test_report_has_forecasts_after_crash_before_finalization(finished_directory):
    assert json.loads((finished_directory / "exhibits.json").read_text())["forecasts"]


def test_missing_report_is_written_on_resume(run):
    (run.directory / "report.html").unlink()
    run.train()
    assert (run.directory / "report.html").exists()


def test_shortened_log_does_not_increase_real_steps(run, caplog):
    log_path = run.directory / "data" / "steps.log"
    os.truncate(log_path, log_path.stat().st_size // 2)
    Tank.total_steps = 0
    assert run.train(10).results["real_steps"] == 70
    assert Tank.total_steps == 10
    assert "steps of completed epochs" in caplog.text


def test_missing_log_is_rejected_before_budget_changes(run):
    (run.directory / "data" / "steps.log").unlink()
    with pytest.raises(UserError, match=r"steps\.log is missing"):
        run.train(10)
    assert run.results["budget"] == 60


def test_missing_last_policy_is_rejected(run):
    max((run.directory / "policy").glob("epoch-*.npz")).unlink()
    with pytest.raises(UserError, match="last policy"):
        run.agent()


def test_other_env_class_is_rejected(run):
    class Pump(Tank):
        pass

    with pytest.raises(UserError, match="class Tank, not Pump"):
        run.train(10, env=Pump)


def test_dataset_rejects_other_env_class(tmp_path):
    class Pump(Tank):
        pass

    worldmodel_rl.collect(Tank, tmp_path, num_real_env_frames=2)
    with pytest.raises(UserError, match="class Tank, not Pump"):
        worldmodel_rl.collect(Pump, tmp_path, num_real_env_frames=4)


def test_interrupt_stores_steps_of_all_subprocesses(tmp_path):
    space = Tank.observation_space

    class InterruptingEnv(gymnasium.Env):
        observation_space = space
        action_space = Discrete(2)

        def reset(self, *, seed=None, options=None):
            return np.float32([0]), {}

        def step(self, action):
            try:
                (tmp_path / "interrupted").touch(exist_ok=False)
                os.kill(os.getppid(), signal.SIGINT)
            except FileExistsError:
                pass
            time.sleep(0.3)
            return np.float32([0]), 0.0, False, False, {}

    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            worldmodel_rl.train(
                InterruptingEnv, tmp_path / "run", "rlmb_tiny", real_env_processes=True, **SETTINGS
            )
    finally:
        signal.signal(signal.SIGINT, previous_handler)
    assert open_replay(tmp_path / "run").num_steps == 2


def test_corrupt_shard_is_recovered_and_kept(tmp_path):
    arguments = (Tank.observation_space, Tank.action_space, None, {})
    recorder = Recorder(tmp_path / "live", *arguments)
    recorder.record_reset([0], {})
    for _ in range(10):
        recorder.record_step(1, [1], 1.0, False, False, {})
    directory = shutil.copytree(tmp_path / "live", tmp_path / "crashed")
    recorder.close()
    log_path = directory / "part-000000" / "steps.log"
    content = bytearray(log_path.read_bytes())
    content[len(content) // 2] ^= 0xFF
    log_path.write_bytes(content)
    Recorder(directory, *arguments).close()
    assert load_dataset(directory).num_steps == 8
    assert (directory / "damaged-part-000000" / "steps.log").read_bytes() == content


def test_checkpoint_waits_for_update_on_other_thread():
    events = []
    barrier = CheckpointBarrier(2, lambda: "saved" not in events, lambda: events.append("saved"))
    thread = threading.Thread(target=barrier.save_if_due)
    thread.start()
    thread.join(0.1)
    events.append("updated")
    barrier.save_if_due()
    thread.join()
    assert events == ["updated", "saved"]


def test_no_checkpoint_follows_interrupted_update():
    events = []
    barrier = CheckpointBarrier(2, lambda: True, lambda: events.append("saved"))
    with pytest.raises(KeyboardInterrupt), barrier.enter_thread():
        raise KeyboardInterrupt
    barrier.save_if_due()
    assert events == []


def test_interrupted_report_command_does_not_mention_steps(monkeypatch, capsys):
    def raise_interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(report, "run_command", raise_interrupt)
    with pytest.raises(SystemExit, match="130"):
        main(["report"])
    assert capsys.readouterr().err == "worldmodel-rl: Interrupted.\n"
