import threading

import numpy as np
import pytest
import tensorflow as tf

import worldmodel_rl
from support import read_metrics
from toy_envs import Cue
from worldmodel_rl import UserError
from worldmodel_rl.replay.buffer import ReplayBuffer
from worldmodel_rl.training.actor_pool import sync_weights


def test_sync_weights_reports_shape_mismatch_and_assigns_nothing():
    module = tf.Module()
    module.a = tf.Variable([1.0])
    module.b = tf.Variable([1.0])
    with pytest.raises(UserError, match=r"'b': learner has \(2,\), actor has \(1,\)"):
        sync_weights(module, {"a": np.zeros(1), "b": np.zeros(2)})
    assert module.a[0] == 1


@pytest.mark.slow
def test_actor_error_stops_all_threads_and_recurrent_a2c_run_resumes(tmp_path):
    actor_threads = set()
    is_connected = False

    class FailingEnv(Cue):
        total_steps = 0

        def step(self, action):
            actor_threads.add(threading.current_thread())
            self.total_steps += 1
            if self.total_steps == 50 and not is_connected:
                raise ConnectionError("Disconnected.")
            return super().step(action)

    settings = {
        "base_algo": "a2c",
        "num_actors": 2,
        "real_batch_size": 8,
        "policy_memory_size": 8,
        "a2c_epoch_length": 8,
        "num_real_env_frames": 10_000,
        "epochs": 10,
        "a2c_learning_rate_constant": 0.01,
    }
    with pytest.raises(ConnectionError, match="Disconnected"):
        worldmodel_rl.train(lambda: FailingEnv(2), tmp_path, "rlmf_base", **settings)
    assert len(actor_threads) == 2
    assert not any(thread.is_alive() for thread in actor_threads)
    assert ReplayBuffer(tmp_path / "data", Cue.observation_space, Cue.action_space).num_steps >= 2 * 49

    is_connected = True
    worldmodel_rl.train(lambda: FailingEnv(2), tmp_path, "rlmf_base", **settings)
    assert max(epoch["real/return"] for epoch in read_metrics(tmp_path)) > 0.8
