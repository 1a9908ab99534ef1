import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from history_support import make_series, simulate_tank
from worldmodel_rl.models import arx


def test_ridge_penalty_of_one_halves_a_single_slope():
    inputs = np.array([[0.0], [1.0], [2.0]])
    [fit] = arx.fit_ridge(inputs, 4 * inputs + 1, (1.0,))
    assert (fit.weights.item(), fit.bias.item()) == pytest.approx((2, 3))


@settings(max_examples=20, derandomize=True, deadline=None)
@given(st.integers(0, 1000), st.floats(1e-4, 1e4))
def test_ridge_predictions_do_not_depend_on_input_units(seed, unit):
    inputs, targets = np.random.default_rng(seed).normal(size=[2, 20, 3])
    [first] = arx.fit_ridge(inputs, targets, (0.1,))
    [second] = arx.fit_ridge(inputs * [unit, 1, 1], targets, (0.1,))
    predictions = inputs * [unit, 1, 1] @ second.weights + second.bias
    assert predictions == pytest.approx(inputs @ first.weights + first.bias)


def test_arx_forecasts_a_noise_free_plant_with_dead_time():
    series = make_series(*simulate_tank(300, 0, dead_time=3))
    [model] = arx.fit_arx(series, np.arange(10, 200), 4, (1e-9,))
    rows = np.arange(220, 280)[:, None]
    assert model.forecast(series, rows) == pytest.approx(series.observations[rows[1:]], abs=1e-3)


def test_cross_validated_error_is_the_process_noise_after_one_step():
    observations, actions = simulate_tank(2000, 0, process_std=0.1)
    validation = arx.cross_validate_arx(make_series(observations, actions), np.arange(1, 2000), 0, 8)
    assert validation.errors[0, 0] * observations.std() == pytest.approx(0.1, rel=0.15)


def test_steps_with_padded_history_are_not_fitted():
    series = make_series(*simulate_tank(20, 0))
    assert series.select_fit_steps(np.arange(1, 20), 4).tolist() == list(range(5, 20))
