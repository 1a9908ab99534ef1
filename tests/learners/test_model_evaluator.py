import numpy as np
import pytest
from linear_model import LinearModel, make_experience

from worldmodel_rl.config.hparams import HParams
from worldmodel_rl.learners.model_evaluator import HORIZONS, ModelEvaluator


def evaluate_model(model, *episodes, start_index=0):
    evaluator = ModelEvaluator(model, HParams(wm_eval_batch_size=64, wm_eval_num_batches=2))
    metrics = evaluator.evaluate(make_experience(model, *episodes), start_index, np.random.default_rng(0))
    return evaluator, metrics


@pytest.fixture(scope="module")
def biased_evaluation():
    """Six real steps move by 2 with reward 1. The model predicts moves of 1.5 with reward 1.03."""
    return evaluate_model(LinearModel(gain=0.75, reward=1.03), [2] * 6)


def test_error_is_relative_to_predicting_no_change(biased_evaluation):
    # After h steps the model is off by 0.5 * h, and the first state is off by 2 * h.
    _, metrics = biased_evaluation
    assert [metrics[f"error_{horizon}"] for horizon in (1, 2, 3, 5)] == pytest.approx([0.25] * 4)


def test_metrics_are_nan_beyond_longest_episode(biased_evaluation):
    _, metrics = biased_evaluation
    assert np.isnan([metrics["error_10"], metrics["reward_accuracy_10"]]).all()


def test_reward_accuracy_compares_cumulative_rewards_within_tolerance(biased_evaluation):
    # The error 0.03 * h is within the tolerance 0.02 + 0.02 * h at h = 1, and outside it from h = 3.
    _, metrics = biased_evaluation
    assert [metrics[f"reward_accuracy_{horizon}"] for horizon in (1, 3, 5)] == [1, 0, 0]


def test_mean_rewards_and_uncertainty_are_reported(biased_evaluation):
    _, metrics = biased_evaluation
    assert metrics["replayed_reward_per_step"] == pytest.approx(1.03)
    assert metrics["actual_reward_per_step"] == 1
    assert metrics["uncertainty"] == 2


def test_sample_rollout_is_longest_open_loop_prediction(biased_evaluation):
    evaluator, _ = biased_evaluation
    rollout = evaluator.sample_rollouts[0]
    assert rollout.indices.tolist() == [0, 1, 2, 3, 4, 5, 6]
    assert rollout.states.reals[:, 0].tolist() == [0, 1.5, 3, 4.5, 6, 7.5, 9]
    assert rollout.rewards == pytest.approx([1.03] * 6)


def test_rows_before_start_index_are_not_evaluated():
    # The model always moves by 1, which is exact for the first episode and off by 3 in 4 for the second.
    _, metrics = evaluate_model(LinearModel(gain=0.0, drift=1.0), [1] * 5, [4] * 5, start_index=6)
    assert metrics["error_1"] == pytest.approx(0.75)


@pytest.mark.parametrize(("gain", "expected"), [(0.0, 0.0), (1.0, 1.0)])
def test_action_effect_measures_response_to_random_actions(gain, expected):
    # Real actions are +1. Half of the random ones are -1, so three of them move by 0 on average instead of 3.
    _, metrics = evaluate_model(LinearModel(gain=gain), [-1] * 50, [1] * 50, start_index=51)
    assert metrics["action_effect"] == pytest.approx(expected, rel=0.15)


def test_rollout_ratios_add_horizons():
    hparams = HParams(simulated_rollout_length=50, wm_eval_rollout_ratios=(0.0, 0.25, 1.0))
    assert ModelEvaluator(LinearModel(), hparams).horizons == sorted([*HORIZONS, 13, 50])
