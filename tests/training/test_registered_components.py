"""Each registered learner and model family completes a minimal training run."""

import math

import numpy as np
import pytest

import worldmodel_rl
from support import read_metrics
from toy_envs import Catch, CoinPicture, Corridor
from worldmodel_rl.learners.registry import LEARNERS
from worldmodel_rl.models.registry import MODEL_FAMILIES

# Only the settings of the selected learner are passed. A learner without an entry uses its defaults.
LEARNER_SETTINGS = {
    "ppo": {"real_ppo_epoch_length": 8},
    "a2c": {"a2c_epoch_length": 8, "a2c_critic_burn_in": 0},
    "dqn": {"dqn_epoch_length": 8, "dqn_warm_up": 16, "dqn_batch_size": 8},
    "es": {"es_epoch_length": 8, "es_num_pairs": 2},
}
COMMON_SETTINGS = {"num_real_env_frames": 128, "epochs": 2, "eval_batch_size": 0}
MODEL_BASED_SETTINGS = COMMON_SETTINGS | {"model_train_steps": 4, "eval_world_model": False}
FRAME_POLICY_SETTINGS = {"policy_conv_channels": [4], "policy_conv_sides": [4], "policy_conv_strides": [4]}


def assert_last_epoch_trains_policy(run, metric_prefix):
    metrics = read_metrics(run.directory)[-1]
    learner_metrics = [value for name, value in metrics.items() if name.startswith(f"{metric_prefix}/")]
    assert learner_metrics
    assert all(map(math.isfinite, learner_metrics))
    first, last = (np.load(path) for path in sorted((run.directory / "policy").glob("*.npz")))
    kernel_name = "policy/action_head/output/kernel"
    assert not np.array_equal(first[kernel_name], last[kernel_name])


@pytest.mark.parametrize("base_algo", LEARNERS)
def test_learner_trains_in_simulator(tmp_path, base_algo):
    settings = MODEL_BASED_SETTINGS | LEARNER_SETTINGS.get(base_algo, {})
    run = worldmodel_rl.train(Corridor, tmp_path, "rlmb_tiny", base_algo=base_algo, **settings)
    assert run.results["simulated_steps"] > 0
    assert_last_epoch_trains_policy(run, base_algo)


@pytest.mark.parametrize("base_algo", LEARNERS)
def test_learner_trains_in_real_env(tmp_path, base_algo):
    settings = COMMON_SETTINGS | LEARNER_SETTINGS.get(base_algo, {})
    run = worldmodel_rl.train(Corridor, tmp_path, "rlmf_tiny", base_algo=base_algo, **settings)
    assert run.results["simulated_steps"] == 0
    assert_last_epoch_trains_policy(run, f"real_{base_algo}")


@pytest.mark.parametrize("generative_model", MODEL_FAMILIES)
def test_model_family_trains_with_policy(tmp_path, generative_model):
    family = MODEL_FAMILIES[generative_model]
    settings = MODEL_BASED_SETTINGS | {"epochs": 1, "simulated_batch_size": 4, "ppo_epochs_num": 1}
    env_class = Catch if family.needs_images else Corridor
    if family.policy_reads_frames:
        env_class = CoinPicture
        settings |= FRAME_POLICY_SETTINGS
    run = worldmodel_rl.train(env_class, tmp_path, "rlmb_tiny", generative_model=generative_model, **settings)
    [metrics] = read_metrics(tmp_path)
    assert math.isfinite(metrics["model/loss"])
    assert math.isfinite(metrics["imagined/reward_per_step"])
    assert run.results["simulated_steps"] > 0
    assert (tmp_path / "world_model" / "weights.npz").is_file()
