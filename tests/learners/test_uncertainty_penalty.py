import numpy as np
import pytest
import tensorflow as tf
from linear_model import LinearModel, make_experience

from worldmodel_rl.learners.uncertainty_penalty import UncertaintyPenalty


def make_calibrated_penalty(real_uncertainties, rewards, coefficient=1.0):
    model = LinearModel()
    penalty = UncertaintyPenalty(model, coefficient)
    penalty.calibrate(
        make_experience(model, real_uncertainties), np.float64(rewards), np.random.default_rng(0)
    )
    return penalty


def compute_penalties(penalty, uncertainties):
    return penalty.compute_penalty((), tf.constant(uncertainties, tf.float32)[:, None]).numpy()


@pytest.fixture(scope="module")
def penalty():
    """The threshold is 2, and the scale is the coefficient 0.5 times the rewards' standard deviation 3."""
    return make_calibrated_penalty([2] * 4, rewards=[-1, 5], coefficient=0.5)


def test_penalty_is_zero_up_to_threshold(penalty):
    assert compute_penalties(penalty, [0, 1, 2]).tolist() == [0, 0, 0]


def test_penalty_grows_linearly_above_threshold(penalty):
    assert compute_penalties(penalty, [3, 4, 10]) == pytest.approx([0.5 * 1.5, 1 * 1.5, 4 * 1.5])


def test_penalty_is_capped_at_ten_times_scale(penalty):
    assert compute_penalties(penalty, [22, 1000]) == pytest.approx([15, 15])


def test_penalty_is_zero_before_calibration():
    assert compute_penalties(UncertaintyPenalty(LinearModel(), 1.0), [50]).tolist() == [0]


def test_threshold_is_98th_percentile_of_real_uncertainty():
    # 90% of the steps have uncertainty 1, 9.5% have 2, and 0.5% have 50, so the threshold is 2.
    penalty = make_calibrated_penalty([1] * 180 + [2] * 19 + [50], rewards=[-1, 1])
    assert compute_penalties(penalty, [2, 4]) == pytest.approx([0, 1])


def test_constant_rewards_scale_penalty_by_their_magnitude():
    assert compute_penalties(make_calibrated_penalty([2], rewards=[-4, -4]), [4]) == pytest.approx([4])


def test_penalty_is_finite_when_real_uncertainty_is_zero():
    assert compute_penalties(make_calibrated_penalty([0], rewards=[-1, 1]), [0, 1]).tolist() == [0, 10]


def test_negligible_uncertainty_raises_the_threshold(monkeypatch):
    monkeypatch.setattr(LinearModel, "get_negligible_uncertainty", lambda self: 4.0)
    penalty = make_calibrated_penalty([2] * 4, rewards=[-1, 1])
    assert compute_penalties(penalty, [4, 6]).tolist() == [0, 0.5]
