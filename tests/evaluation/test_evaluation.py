import json
import shutil

import av
import numpy as np
import pytest
import tensorflow as tf
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import worldmodel_rl
from toy_envs import Corridor
from worldmodel_rl import UserError
from worldmodel_rl.cli.main import main
from worldmodel_rl.learners.planner import compute_candidate_logits
from worldmodel_rl.runs.builders import make_encoder, make_policy
from worldmodel_rl.runs.bundles import PolicyBundle

CORRIDOR_ENV_FLAG = "--loop_hparams=rl_env_name=toy_envs:Corridor-v0"


def read_video_frames(path):
    with av.open(str(path)) as video:
        return [frame.to_ndarray(format="rgb24") for frame in video.decode(video=0)]


@pytest.fixture(scope="module")
def metrics_directory(corridor_run, tmp_path_factory):
    """The output of `evaluate --all_epochs` at the temperatures 0 and 100."""
    directory = tmp_path_factory.mktemp("metrics")
    flags = ["--all_epochs", f"--eval_metrics_dir={directory}", "--loop_hparams=eval_sampling_temps=[0, 100]"]
    main(["evaluate", f"--output_dir={corridor_run.directory}", CORRIDOR_ENV_FLAG, *flags])
    return directory


def test_all_epochs_writes_json_for_each_epoch_and_temperature(metrics_directory):
    evaluations = json.loads((metrics_directory / "agent_real-policy.json").read_text())["evaluations"]
    expected = [(epoch, temperature) for epoch in (1, 2, 3) for temperature in (0, 100)]
    assert [(evaluation["epoch"], evaluation["temperature"]) for evaluation in evaluations] == expected
    assert evaluations[-2]["returns"] == [6] * 4
    assert np.mean(evaluations[-1]["returns"]) < 0


def test_all_epochs_writes_tensorboard_scalar_for_each_epoch(metrics_directory):
    accumulator = EventAccumulator(str(metrics_directory)).Reload()
    events = accumulator.Scalars("agent_real-policy/temperature_0/mean_return")
    assert [event.step for event in events] == [1, 2, 3]


def test_random_agent_does_not_require_run(capsys):
    main(["evaluate", "--agent=random", CORRIDOR_ENV_FLAG, "--eval_batch_size=5", "--eval_step_limit=3"])
    assert "mean return -3 (from -3 to -3) over 5 episodes and 15 real steps" in capsys.readouterr().out


@pytest.fixture(scope="module")
def simulated_evaluation(corridor_run, tmp_path_factory):
    """An evaluation in the simulator, and its video directory."""
    directory = tmp_path_factory.mktemp("videos")
    options = {"mode": "agent_simulated", "debug_video_path": directory, "num_debug_videos": 2}
    [evaluation] = worldmodel_rl.evaluate(corridor_run.directory, **options)
    return evaluation, directory


def test_simulated_mode_does_not_require_env(simulated_evaluation):
    evaluation, _ = simulated_evaluation
    assert evaluation.simulated
    assert evaluation.returns == [6] * 4


def test_simulated_mode_writes_requested_videos(simulated_evaluation):
    _, video_directory = simulated_evaluation
    assert [len(read_video_frames(path)) for path in video_directory.iterdir()] == [6, 6]


@pytest.fixture(scope="module")
def model_evaluation(corridor_run, tmp_path_factory):
    """An evaluation of the world model on random episodes, and its video directory."""
    directory = tmp_path_factory.mktemp("videos")
    options = {"mode": "model", "agent": "random", "debug_video_path": directory}
    [evaluation] = worldmodel_rl.evaluate(corridor_run.directory, Corridor, **options)
    return evaluation, directory


def test_model_mode_reports_reward_accuracy(model_evaluation):
    evaluation, _ = model_evaluation
    accuracies = [evaluation.model[f"reward_accuracy_{horizon}"] for horizon in (1, 3)]
    assert accuracies == pytest.approx([1, 1], abs=0.03)
    assert "Horizon 10: reward accuracy" in str(evaluation)


def test_model_mode_video_of_exact_model_shows_no_difference(model_evaluation):
    _, video_directory = model_evaluation
    first_frame = read_video_frames(next(video_directory.iterdir()))[0]
    real, simulated, difference = np.array_split(first_frame, 3, axis=1)
    assert min(real.mean(), simulated.mean()) > 100
    assert difference.mean() < 5


def test_planner_solves_corridor_with_untrained_policy(corridor_run, tmp_path):
    run_spec, _ = PolicyBundle.locate(corridor_run.directory)
    encoder = make_encoder(run_spec)
    PolicyBundle(run_spec, encoder, make_policy(run_spec, encoder)).save(tmp_path, 1)
    shutil.copytree(corridor_run.directory / "world_model", tmp_path / "world_model")
    [without_planner] = worldmodel_rl.evaluate(tmp_path, Corridor, eval_sampling_temps=1)
    [with_planner] = worldmodel_rl.evaluate(tmp_path, Corridor, agent="planner", planner_num_rollouts=3000)
    assert np.mean(without_planner.returns) < 0
    assert np.mean(with_planner.returns) >= 5


def test_planner_prior_dominates_only_when_returns_are_noisy():
    returns = tf.constant([[[0.0, 2.0], [1.0, 3.0]], [[1.0, 1.0], [2.0, 2.0]]])
    logits = compute_candidate_logits(returns, tf.constant([[0.0, -3.0]] * 2), 1.0).numpy()
    assert logits[0] == pytest.approx([-1, -3], abs=1e-3)
    assert logits[1].argmax() == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"agent": "planer"}, "Did you mean 'planner'"),
        ({"agent": "planner", "planner_num_rollouts": 2}, "less than the 3 candidate actions"),
        ({"planner_uct_const": 3}, "planner_uct_const is not supported"),
        ({"policy_hidden_size": 3}, "trained with policy_hidden_size=64"),
        ({"debug_video_path": __file__}, "must be a directory"),
    ],
)
def test_evaluate_rejects_invalid_option(corridor_run, options, message):
    with pytest.raises(UserError, match=message):
        worldmodel_rl.evaluate(corridor_run.directory, Corridor, **options)
