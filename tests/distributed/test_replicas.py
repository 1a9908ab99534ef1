import json
import signal
import socket

import numpy as np
import pytest
import tensorflow as tf

from support import read_metrics, start_python, wait_for_process
from toy_envs import Corridor
from worldmodel_rl import UserError
from worldmodel_rl.config.hparams import HParams
from worldmodel_rl.datasets.sources import load_dataset
from worldmodel_rl.distributed.cluster import Cluster
from worldmodel_rl.replay.buffer import ReplayBuffer
from worldmodel_rl.runs.builders import make_encoder, make_policy
from worldmodel_rl.runs.bundles import PolicyBundle
from worldmodel_rl.runs.resolve import resolve_new_run
from worldmodel_rl.training.dataset_loader import DatasetLoader
from worldmodel_rl.training.model_based_phase import EpochContext, ModelBasedPhase


def compute_weight_update(run_spec, replay, device_count):
    """Returns the change in all model and policy weights over one epoch."""
    replicas = Cluster(HParams(num_devices=device_count)).replicas
    assert replicas.count == device_count
    encoder = make_encoder(run_spec)
    policy_bundle = PolicyBundle(run_spec, encoder, make_policy(run_spec, encoder))
    phase = ModelBasedPhase(policy_bundle, replay, replicas)
    variables = [*phase.model.trainable_variables, *policy_bundle.policy.trainable_variables]
    initial_weights = np.concatenate([np.ravel(variable) for variable in variables])
    phase.train_epoch(EpochContext(0, False, 0.0), np.random.default_rng(0), lambda: None)
    return np.concatenate([np.ravel(variable) for variable in variables]) - initial_weights


def test_two_device_update_matches_single_device(corridor_run):
    # Odd batch sizes do not split evenly, and the entropy floor is not linear in the batch.
    overrides = {
        "model_batch_size": 7,
        "simulated_batch_size": 15,
        "ppo_entropy_floor": 1,
        "ppo_epochs_num": 1,
    }
    run_spec, _ = resolve_new_run("rlmb_tiny", overrides, Corridor)
    replay = ReplayBuffer(None, run_spec.observation_space, run_spec.action_space)
    DatasetLoader(load_dataset(corridor_run.directory), run_spec, replay).load_steps(100)
    expected_update = compute_weight_update(run_spec, replay, 1)
    assert np.abs(expected_update).max() > 0.01
    assert compute_weight_update(run_spec, replay, 2) == pytest.approx(expected_update, abs=1e-4)


def test_cluster_rejects_learner_without_replica_support():
    with pytest.raises(UserError, match="does not support base_algo=dqn"):
        Cluster(HParams(num_devices=2, base_algo="dqn"))


def test_cluster_rejects_more_devices_than_available():
    device_count = len(tf.config.list_logical_devices())
    with pytest.raises(UserError, match=f"num_devices=9, but TensorFlow has {device_count}"):
        Cluster(HParams(num_devices=9))


def test_cluster_rejects_malformed_tf_config(monkeypatch):
    monkeypatch.setenv("TF_CONFIG", "{cluster")
    with pytest.raises(UserError, match="TF_CONFIG must be JSON"):
        Cluster(HParams())


@pytest.mark.slow
def test_two_workers_resume_after_one_is_killed(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as first, socket.create_server(("127.0.0.1", 0)) as second:
        cluster = {"worker": [f"127.0.0.1:{server.getsockname()[1]}" for server in (first, second)]}
    command = [
        *("-m", "worldmodel_rl", "train", f"--output_dir={tmp_path}", "--loop_hparams_set=rlmb_tiny"),
        "--loop_hparams=rl_env_name=toy_envs:Corridor-v0,epochs=3,eval_world_model=false,eval_batch_size=0",
    ]

    def start_workers():
        configs = ({"cluster": cluster, "task": {"type": "worker", "index": index}} for index in range(2))
        return [start_python(*command, TF_CONFIG=json.dumps(config)) for config in configs]

    chief, worker = start_workers()
    next(line for line in chief.stdout if "epoch 1/3" in line)
    worker.kill()
    assert wait_for_process(worker).returncode == -signal.SIGKILL
    chief_result = wait_for_process(chief)
    assert chief_result.returncode == 2
    assert "Another worker has stopped" in chief_result.stderr
    assert [wait_for_process(process).returncode for process in start_workers()] == [0, 0]
    step_counts = [(metrics["real_steps"], metrics["imagined/steps"]) for metrics in read_metrics(tmp_path)]
    assert step_counts == [(133, 256), (266, 256), (400, 256)]
