"""Env failures, divergence, a full disk and resource limits."""

import errno
import os
import signal
import time

import numpy as np
import pytest
from gymnasium.spaces import Box

import worldmodel_rl
from support import read_all_files, read_metrics
from toy_envs import Corridor, Counter
from worldmodel_rl import UserError
from worldmodel_rl.cli.main import main
from worldmodel_rl.config.hparams import HParams
from worldmodel_rl.core.errors import DivergedError
from worldmodel_rl.datasets.sources import load_dataset
from worldmodel_rl.learners.model_trainer import ModelTrainer
from worldmodel_rl.learners.policy_gradients import PPO
from worldmodel_rl.replay.step_log import StepLog
from worldmodel_rl.runs import memory_check
from worldmodel_rl.runs.env_factory import make_env

ROW_DTYPE = np.dtype([("x", np.int32)])


class FaultInjectionEnv(Counter):
    """Passes a step's result through `faults[total_steps]`, once. All instances share the step count."""

    observation_space = Box(0, 3, (1,))
    total_steps = 0
    faults = {}  # noqa: RUF012

    def step(self, action):
        fault = FaultInjectionEnv.faults.pop(FaultInjectionEnv.total_steps, lambda *result: result)
        result = fault(*super().step(action))
        FaultInjectionEnv.total_steps += 1
        return result


def inject_faults(faults):
    FaultInjectionEnv.total_steps = 0
    FaultInjectionEnv.faults = faults


def test_run_resumes_after_each_env_fault_without_losing_steps(tmp_path, capsys):
    def raise_connection_error(*_):
        raise ConnectionError("The robot is disconnected.")

    def send_sigterm(*_):
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(9)

    inject_faults(
        {
            3: raise_connection_error,
            8: lambda observation, _, *rest: (observation, np.nan, *rest),
            41: lambda _, *rest: ([3.5], *rest),
            50: send_sigterm,
        }
    )
    command = [
        *("train-model-free", f"--output_dir={tmp_path}", "--hparams_set=rlmf_tiny"),
        f"--hparams=rl_env_name={__name__}:FaultInjectionEnv,real_batch_size=2,num_real_env_frames=64",
        "--hparams=check_bounds=true",
        "--hparams=eval_batch_size=0,real_ppo_epoch_length=32,real_ppo_effective_num_agents=0",
    ]
    with pytest.raises(ConnectionError, match="disconnected"):
        main(command)
    assert load_dataset(tmp_path).num_steps == 3
    for exit_status, step_count, message in (
        (2, 8, "reward nan"),
        (2, 41, "is 3.5, and its bounds"),
        (143, 50, "SIGTERM"),
    ):
        with pytest.raises(SystemExit, match=str(exit_status)):
            main(command)
        [error_line] = capsys.readouterr().err.splitlines()
        assert message in error_line
        assert load_dataset(tmp_path).num_steps == step_count
        FaultInjectionEnv.total_steps = step_count
    main([*command, "--hparams=env_timeout=5"])
    assert load_dataset(tmp_path).num_steps == FaultInjectionEnv.total_steps == 64


def test_bounds_check_tolerates_rounding_error():
    inject_faults({0: lambda _, *rest: (np.float32([3.0001]), *rest)})
    with make_env(HParams(check_bounds=True), FaultInjectionEnv) as env:
        env.reset()
        assert env.step(0)[0] > 3


def test_env_timeout_interrupts_blocked_step():
    inject_faults({1: lambda *_: time.sleep(60)})
    with make_env(HParams(env_timeout=0.2), FaultInjectionEnv) as env:
        env.reset()
        env.step(0)
        with pytest.raises(UserError, match=r"did not respond within env_timeout=0\.2"):
            env.step(0)


@pytest.mark.slow
def test_diverged_epoch_is_not_saved_and_resumes_from_mid_epoch_checkpoint(tmp_path, monkeypatch):
    settings = {"checkpoint_seconds": 0, "ppo_epochs_num": 3, "eval_batch_size": 0, "eval_world_model": False}
    original_update = PPO.update
    original_train = ModelTrainer.train
    calls = []

    def diverge_on_fifth_update(self, rng, progress):
        calls.append("policy")
        if calls.count("policy") == 5:
            self._policy.value_head.output.bias.assign([[np.inf]])
        return original_update(self, rng, progress)

    def record_completed_updates(self, experience, num_updates, rng, completed_updates, callback):
        calls.append(completed_updates)
        return original_train(self, experience, num_updates, rng, completed_updates, callback)

    monkeypatch.setattr(PPO, "update", diverge_on_fifth_update)
    monkeypatch.setattr(ModelTrainer, "train", record_completed_updates)
    with pytest.raises(DivergedError, match="is not finite"):
        worldmodel_rl.train(Corridor, tmp_path, "rlmb_tiny", **settings)
    assert [path.name for path in (tmp_path / "policy").glob("*.npz")] == ["epoch-0000001.npz"]

    call_count = len(calls)
    worldmodel_rl.train(Corridor, tmp_path, "rlmb_tiny", **settings)
    assert calls[call_count:] == [25, "policy", "policy"]
    assert [epoch["real_steps"] for epoch in read_metrics(tmp_path)] == [200, 400]


def read_step_log_values(directory):
    return [row["x"].item() for _, row in StepLog(directory, ROW_DTYPE).iterate_rows()]


def test_step_log_stores_pending_row_when_disk_is_full(tmp_path, monkeypatch):
    log = StepLog(tmp_path, ROW_DTYPE)
    original_write = StepLog._write_bytes

    def fail_until_reserve_is_released(self, content):
        if (tmp_path / "reserve").exists():
            original_write(self, content[:5])
            raise OSError(errno.ENOSPC, "No space left on device")
        original_write(self, content)

    log.append(np.array([(1,)], ROW_DTYPE))
    monkeypatch.setattr(StepLog, "_write_bytes", fail_until_reserve_is_released)
    with pytest.raises(OSError, match="No space"):
        log.append(np.array([(2,)], ROW_DTYPE))
    log.close()
    assert read_step_log_values(tmp_path) == [1, 2]


def test_step_log_ignores_trailing_zero_bytes(tmp_path):
    log = StepLog(tmp_path, ROW_DTYPE)
    log.append(np.array([(1,), (2,)], ROW_DTYPE))
    log.close()
    with (tmp_path / "steps.log").open("ab") as file:
        file.write(bytes(100))
    assert read_step_log_values(tmp_path) == [1, 2]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"num_real_env_frames": "1e12"}, "num_real_env_frames must be an integer from 0 to 100,000,000"),
        ({"num_real_env_frames": 0}, "must be at least 1"),
        ({"num_real_env_frames": 1e8}, r"num_real_env_frames=100000000 requires at least 6\.4 GB"),
        (
            {"simulated_batch_size": 65536, "ppo_epoch_length": 1e5},
            "simulated_batch_size=65536 with ppo_epoch",
        ),
        ({"model_hidden_size": 4096, "model_ensemble_size": 32}, "model_hidden_size=4096 with"),
    ],
)
def test_setting_beyond_limit_is_rejected_before_writing_files(tmp_path, monkeypatch, settings, message):
    (tmp_path / "memory.max").write_text("4000000000\n")
    monkeypatch.setattr(memory_check, "_CGROUP_LIMIT_PATHS", [tmp_path / "memory.max"])
    original_files = read_all_files(tmp_path)
    with pytest.raises(UserError, match=message):
        worldmodel_rl.train(Corridor, tmp_path / "run", **settings)
    assert read_all_files(tmp_path) == original_files
