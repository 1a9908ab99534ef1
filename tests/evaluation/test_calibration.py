"""Tests of the spread factors, and of the held-out sequences that they are fitted to."""

import numpy as np
import pytest
from gymnasium.spaces import Box

from worldmodel_rl.config.hparams import HParams
from worldmodel_rl.evaluation.validation import calibration
from worldmodel_rl.evaluation.validation.held_out import select_sequences
from worldmodel_rl.models.holdout import HoldoutSplit
from worldmodel_rl.replay.buffer import ReplayBuffer


def make_evidence(block_count, length, compute_true_factor):
    """Returns the scores, horizons and blocks of intervals that are too narrow by the given factor."""
    blocks, steps = np.divmod(np.arange(block_count * length), length)
    errors = np.abs(np.random.default_rng(0).normal(size=len(steps))) * compute_true_factor(steps + 1)
    return errors[:, None] / 1.645, steps + 1, blocks


def test_score_uses_half_width_on_side_of_real_value():
    scores = calibration.compute_scores(np.array([4.0, -0.5]), np.zeros(2), np.full(2, -1.0), np.full(2, 2.0))
    assert scores.tolist() == [2.0, 0.5]


def test_factors_follow_error_that_grows_with_horizon():
    factors = calibration.fit_spread_factors(*make_evidence(300, 32, lambda horizon: horizon**0.3), 32)
    np.testing.assert_allclose(factors[:, 0], np.arange(1, 33) ** 0.3, rtol=0.15)


def test_factors_are_constant_beyond_tested_horizon():
    factors = calibration.fit_spread_factors(*make_evidence(50, 5, np.sqrt), 32)
    assert factors[0, 0] < factors[4, 0] == factors[-1, 0]


def test_single_block_moves_factor_halfway_in_log_scale():
    factors = calibration.fit_spread_factors(np.full([4, 1], 9.0), np.arange(1, 5), np.zeros(4), 4)
    assert factors == pytest.approx(3)


def test_cross_fitted_factor_ignores_own_block():
    scores, horizons, blocks = make_evidence(10, 8, np.ones_like)
    inflated = np.where(blocks[:, None] == 3, 100 * scores, scores)
    factors = [calibration.cross_fit_spread_factors(each, horizons, blocks) for each in (scores, inflated)]
    np.testing.assert_array_equal(factors[0][blocks == 3], factors[1][blocks == 3])


@pytest.mark.parametrize("row_count", [20, 70, 1500])
def test_sequences_are_contiguous_and_never_trained_on(row_count):
    replay = ReplayBuffer(None, Box(0, 1, (1,)), Box(0, 1, (1,)))
    replay.append(replay.make_rows(row_count, {"env": -1, "first": np.arange(row_count) % 50 == 0}))
    sequences = select_sequences(replay, HoldoutSplit(HParams().model, 4), 4)
    assert (len(sequences.members) > 0) == (row_count > 32)
    assert (replay["previous"][sequences.rows[1:]] == sequences.rows[:-1])[sequences.is_valid].all()
    for member, training_steps in enumerate(sequences.training_steps):
        assert not np.isin(sequences.rows[1:, sequences.members == member], training_steps).any()
