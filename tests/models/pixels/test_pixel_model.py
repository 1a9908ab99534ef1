import numpy as np
import pytest

import worldmodel_rl
from support import read_metrics
from toy_envs import Catch, CoinPicture
from worldmodel_rl.runs.builders import make_encoder, make_model
from worldmodel_rl.runs.resolve import resolve_new_run

MODEL_ONLY_SETTINGS = {"epochs": 1, "ppo_epochs_num": 0, "eval_batch_size": 0, "model_sequence_length": 1}


@pytest.mark.slow
def test_stochastic_model_samples_exact_frames_at_their_true_frequencies(tmp_path, capsys):
    worldmodel_rl.train(
        CoinPicture,
        tmp_path,
        generative_model="next_frame_basic_stochastic_discrete",
        num_real_env_frames=1000,
        model_train_steps=250,
        **MODEL_ONLY_SETTINGS,
    )
    assert "At the measured speed, training will take about" in capsys.readouterr().out
    simulator = worldmodel_rl.SimulatedBatchGymEnv(tmp_path, 1000)
    simulator.reset(seed=0)
    frames, rewards, *_ = simulator.step(0)
    is_left = (frames[..., 0] == CoinPicture.render_frame(1)).all(axis=(1, 2))
    is_right = (frames[..., 0] == CoinPicture.render_frame(5)).all(axis=(1, 2))
    assert np.mean(is_left | is_right) > 0.97
    assert is_right.mean() == pytest.approx(0.3, abs=0.07)
    assert np.mean(rewards == is_right) > 0.95


@pytest.mark.slow
def test_deterministic_model_conditions_paddle_position_on_action(tmp_path):
    worldmodel_rl.train(
        Catch,
        tmp_path,
        generative_model="next_frame_basic_deterministic",
        num_real_env_frames=600,
        model_train_steps=100,
        model_pixel_loss="l2",
        resize_height_factor=2,
        resize_width_factor=2,
        **MODEL_ONLY_SETTINGS,
    )
    simulator = worldmodel_rl.SimulatedBatchGymEnv(tmp_path, 3)
    simulator.reset(seed=0)
    paddle_masks = simulator.step([0, 1, 2])[0][:, -1, :, 1] > 140
    assert [np.flatnonzero(mask).tolist() for mask in paddle_masks] == [[5, 6, 7], [6, 7, 8], [7, 8, 9]]


@pytest.fixture(scope="module")
def recurrent_run(tmp_path_factory):
    return worldmodel_rl.train(
        CoinPicture,
        tmp_path_factory.mktemp("recurrent"),
        "rlmb_tiny",
        generative_model="next_frame_basic_recurrent",
        num_real_env_frames=40,
        model_train_steps=2,
        eval_world_model=False,
        intrinsic_reward_scale=1e6,
    )


@pytest.mark.slow
def test_recurrent_model_trains_policy_with_tiny_set(recurrent_run):
    assert recurrent_run.results["simulated_steps"] == 2 * 2 * 16 * 8


@pytest.mark.slow
def test_intrinsic_reward_is_capped_at_one(recurrent_run):
    # An untrained model is uncertain about every frame, so each reward is the env's 0 or 1 plus the cap.
    assert 1 <= read_metrics(recurrent_run.directory)[-1]["imagined/reward_per_step"] <= 2


@pytest.mark.slow
def test_planner_runs_on_recurrent_model(recurrent_run):
    [evaluation] = worldmodel_rl.evaluate(
        recurrent_run.directory,
        CoinPicture,
        agent="planner",
        planner_num_rollouts=4,
        planner_planning_horizon=2,
    )
    assert evaluation.steps == 2


@pytest.mark.parametrize(
    ("hparams_set", "expected_millions"), [("rlmb_base", 11), ("rlmb_base_recurrent", 21)]
)
def test_tensor2tensor_sets_have_expected_parameter_counts(hparams_set, expected_millions):
    run_spec, _ = resolve_new_run(hparams_set, {}, None)
    model = make_model(run_spec, make_encoder(run_spec))
    parameter_count = sum(variable.shape.num_elements() for variable in model.trainable_variables)
    assert run_spec.preprocessor.space.shape == (105, 80, 3)
    assert round(parameter_count / 1e6) == expected_millions
