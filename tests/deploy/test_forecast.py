"""Tests of `Run.forecast`, and of the model-only runs that it is made for."""

import json
import shutil

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete

import worldmodel_rl
from support import read_metrics
from worldmodel_rl import UserError
from worldmodel_rl.deploy.rollout_sampler import ScalarColumns
from worldmodel_rl.runs.spread_factors import load_spread_factors, save_spread_factors

SENSOR_STD = 0.05
HISTORY_LENGTH = 20
SETTINGS = {"model_xla": False, "model_train_steps": 25, "model_hidden_size": 16, "model_history_length": 8}


def simulate_heater(step_count, seed):
    """Returns observations (temperature, outdoor) and actions of a first-order plant with dead time."""
    rng = np.random.default_rng(seed)
    actions = np.repeat(rng.uniform(0, 1, step_count), 5)[:step_count]
    outdoor = np.repeat(rng.normal(0, 1, step_count), 20)[: step_count + 1]
    temperatures = [2.0]
    for step, power in enumerate(np.append([0.5, 0.5], actions)[:step_count]):
        temperatures.append(0.8 * temperatures[-1] + power + 0.2 * outdoor[step])
    measured = temperatures + rng.normal(0, SENSOR_STD, step_count + 1)
    return np.column_stack([measured, outdoor]), actions[:, None]


def make_request(horizon, seed=1):
    """Returns the arguments of a forecast of an unseen record, and its real observations."""
    observations, actions = simulate_heater(HISTORY_LENGTH + horizon, seed)
    future = observations[HISTORY_LENGTH + 1 :]
    history = {"observations": observations[: HISTORY_LENGTH + 1], "actions": actions[:HISTORY_LENGTH]}
    return {"history": history, "actions": actions[HISTORY_LENGTH:], "exogenous": future[:, 1:]}, future


@pytest.fixture(scope="module")
def heater_run(tmp_path_factory):
    observations, actions = simulate_heater(1000, seed=0)
    data = {"observation": observations, "action": actions, "reward": np.zeros(len(actions))}
    directory = tmp_path_factory.mktemp("heater")
    return worldmodel_rl.train(None, directory, data=data, exogenous=[1], ppo_epochs_num=0, **SETTINGS)


@pytest.fixture(scope="module")
def long_forecast(heater_run):
    request, real = make_request(400)
    return heater_run.forecast(**request), real


def test_model_only_run_has_one_epoch_and_no_simulated_steps(heater_run):
    assert len(read_metrics(heater_run.directory)) == 1
    assert heater_run.results["simulated_steps"] == 0


def test_accurate_model_of_step_test_is_reliable(heater_run):
    assert heater_run.results["model_verdict"] == "reliable"


def test_step_response_matches_plant(heater_run):
    report_data = json.loads((heater_run.directory / "exhibits.json").read_text())
    [response] = report_data["validation"]["step_responses"]
    expected = 5 * (response["high"] - response["low"]) * (1 - 0.8 ** np.maximum(np.arange(32) - 1, 0))
    np.testing.assert_allclose(response["columns"][0]["mean"], expected, atol=0.1)


def test_free_run_error_stays_near_sensor_noise(long_forecast):
    forecast, real = long_forecast
    assert np.sqrt(np.mean(np.square(forecast.mean[:, 0] - real[:, 0]))) < 2 * SENSOR_STD


def test_intervals_cover_unseen_record(long_forecast):
    forecast, real = long_forecast
    low, high = forecast.quantiles[..., 0]
    assert 0.8 <= np.mean((low <= real[:, 0]) & (real[:, 0] <= high)) <= 0.97


def test_supplied_exogenous_values_are_returned(long_forecast):
    forecast, real = long_forecast
    np.testing.assert_allclose(forecast.quantiles[..., 1], [real[:, 1]] * 2, atol=1e-6)


def test_short_forecast_is_prefix_of_long_one(heater_run, long_forecast):
    request, _ = make_request(400)
    short = heater_run.forecast(request["history"], request["actions"][:3], request["exogenous"][:3])
    np.testing.assert_array_equal(short.quantiles, long_forecast[0].quantiles[:, :3])


def test_unknown_exogenous_values_widen_intervals(heater_run, long_forecast):
    request, _ = make_request(400)
    unknown = heater_run.forecast(request["history"], request["actions"][:100])
    known_width = np.ptp(long_forecast[0].quantiles[:, 99, 0])
    assert np.ptp(unknown.quantiles[:, 99, 0]) > 3 * known_width


def test_all_forecasts_share_one_graph(heater_run, long_forecast):
    heater_run.forecast({"observations": [[2.0, 0.0]]}, [0.5] * 7, quantiles=[0.5])
    [forecaster] = heater_run._forecasters.values()
    assert forecaster._sampler._compiled_chunk.experimental_get_tracing_count() == 1


def test_last_spread_factor_applies_beyond_tested_horizon(heater_run, long_forecast, tmp_path):
    directory = shutil.copytree(heater_run.directory, tmp_path / "run")
    weights_path = directory / "world_model" / "weights.npz"
    last_factors = load_spread_factors(weights_path)[-1]
    save_spread_factors(weights_path, np.array([[1, 1], 4 * last_factors]))
    forecast = worldmodel_rl.open_run(directory).forecast(**make_request(400)[0])
    widths = [np.ptp(each.quantiles[:, 40:, 0], axis=0).mean() for each in (forecast, long_forecast[0])]
    assert widths[0] / widths[1] == pytest.approx(4, rel=0.15)


def test_spread_factors_of_other_weights_are_ignored(tmp_path):
    weights_path = tmp_path / "weights.npz"
    weights_path.write_bytes(b"epoch 1")
    save_spread_factors(weights_path, np.full([2, 1], 3.0))
    weights_path.write_bytes(b"epoch 2")
    assert load_spread_factors(weights_path) is None


def test_action_outside_logged_range_extrapolates_with_warning(heater_run, caplog):
    history = {"observations": [[2.0, 0.0]]}
    inside, outside = (heater_run.forecast(history, [power] * 6, [0] * 6).mean[-1, 0] for power in (1, 1.3))
    assert outside > inside + 0.5
    assert "the forecast extrapolates" in caplog.text


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"history": [[2.0, 0.0]]}, "history must be a dict"),
        ({"history": {"observations": [[2.0, 0.0]], "action": []}}, "Did you mean 'actions'"),
        ({"history": {"observations": [[2.0, 0.0]], "actions": [1]}}, "got 1 observations and 1 actions"),
        ({"history": {"observations": [[2.0]]}}, r"history observations\[0\] has shape \(1,\)"),
        ({"actions": []}, "at least one planned action"),
        ({"actions": 0.5}, "actions must be a sequence"),
        ({"actions": [0.5, np.nan]}, r"actions\[1\] contains a value that is not finite"),
        ({"exogenous": [0.0]}, "one row for each of the 2 actions, got 1"),
        ({"quantiles": (5, 95)}, "between 0 and 1"),
        ({"seed": -1}, "seed must be"),
    ],
)
def test_invalid_argument_is_named(heater_run, overrides, message):
    with pytest.raises(UserError, match=message):
        heater_run.forecast(**make_request(2)[0] | overrides)


def test_forecast_reports_termination_and_stops_rewards(corridor_run):
    trajectory = corridor_run.rollout()
    step_count = len(trajectory.actions)
    forecast = corridor_run.forecast({"observations": trajectory.observations[:1]}, [*trajectory.actions] * 2)
    assert forecast.termination_probability[step_count - 2] < 0.1
    assert forecast.termination_probability[step_count - 1] > 0.9
    assert forecast.rewards.sum() == pytest.approx(trajectory.rewards.sum(), abs=0.1)


def test_scalar_columns_omit_images():
    space = Dict(camera=Box(0, 255, (8, 8), np.uint8), gear=Discrete(3, start=-1), speed=Box(0, 9, (2,)))
    columns = ScalarColumns(space, [*map(str, range(67))], ["/camera"])
    values = {"camera": np.zeros([1, 8, 8]), "gear": np.array([-1]), "speed": np.array([[3.0, 4.0]])}
    assert columns.names == ["64", "65", "66"]
    assert columns.flatten(values).numpy().tolist() == [[-1, 3, 4]]
