"""Tests of the rules that turn stored measurements into a verdict."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from worldmodel_rl.report.diagnostics import compare_returns
from worldmodel_rl.report.stored_run import StoredRun
from worldmodel_rl.report.verdict import judge_model

GOOD_COLUMN = {
    "name": "level",
    "has_changed": True,
    "no_change_ratio": [0.3, 0.2, 0.4],
    "mean_ratio": [0.2, 0.1, 0.3],
    "linear_ratio": [1.0, 0.9, 1.1],
    "coverage": [0.9, 0.85, 0.95],
}
GOOD_ACTION = {
    "name": "pump",
    "range_fraction": 1.0,
    "unpredicted_fraction": 0.4,
    "effect": 1.0,
    "member_disagreement": 0.05,
    "linear_disagreement": 0.1,
}
MATCHING_RETURNS = {"simulated_returns": [10] * 8, "real_returns": [10] * 8}


def make_run(metrics=None, simulated_returns=(), real_returns=(), **report_data):
    epochs = [{"real_steps": 1} | metrics] if metrics else []
    report_data["imagined_returns"] = simulated_returns
    return StoredRun(
        "run", {"hparams": {"model_free": False}}, epochs, {"eval_returns": real_returns}, report_data
    )


def make_horizon(horizon=32, column=None, action=None):
    """Returns measurements of a good column and action, and of a second pair with the given overrides."""
    columns = [GOOD_COLUMN, GOOD_COLUMN | {"name": "flow"} | (column or {})]
    return {"horizon": horizon, "columns": columns, "actions": [GOOD_ACTION, GOOD_ACTION | (action or {})]}


def judge_horizons(*horizons, block_count=12, **options):
    validation = {"block_count": block_count, "required_horizon": 8, "horizons": horizons}
    return judge_model(make_run(validation=validation, **options))


@pytest.mark.parametrize(
    ("column", "expected"),
    [
        ({}, "reliable"),
        ({"no_change_ratio": [0.988, 0.97, 0.995]}, "unreliable"),
        ({"mean_ratio": [1.0, 0.9, 1.1]}, "unreliable"),
        ({"no_change_ratio": [0.6, 0.3, 0.9]}, "inconclusive"),
        ({"no_change_ratio": [1e3, 1e3, 1e3], "has_changed": False}, "inconclusive"),
        ({"linear_ratio": [2.4, 1.8, 3.0]}, "unreliable"),
        ({"linear_ratio": [1.4, 0.9, 2.0]}, "inconclusive"),
        ({"linear_ratio": [50, 40, 60], "no_change_ratio": [0.01] * 3, "mean_ratio": [0.01] * 3}, "reliable"),
        ({"coverage": [0.6, 0.5, 0.7]}, "unreliable"),
        ({"coverage": [0.75, 0.6, 0.9]}, "inconclusive"),
    ],
)
def test_worst_column_determines_verdict(column, expected):
    assert judge_horizons(make_horizon(column=column)).label == expected


def test_summary_names_only_failing_column():
    summary = judge_horizons(make_horizon(column={"coverage": [0.6, 0.5, 0.7]})).summary
    assert summary.detail == 'Its 90% intervals miss too many real values of column "flow".'


@pytest.mark.parametrize(
    "action",
    [
        {"effect": None, "range_fraction": 0.0},
        {"range_fraction": 0.2},
        {"unpredicted_fraction": 0.001},
        {"effect": 0.01},
        {"effect": 4.4},
        {"member_disagreement": 0.6},
        {"linear_disagreement": 0.6},
        {"member_disagreement": None, "linear_disagreement": None, "unpredicted_fraction": 0.1},
    ],
)
def test_unidentified_action_is_inconclusive(action):
    assert judge_horizons(make_horizon(action=action)).label == "inconclusive"


def test_inaccurate_linear_fits_cannot_dispute_step_response():
    horizon = make_horizon(column={"linear_ratio": [0.3, 0.2, 0.4]}, action={"linear_disagreement": 0.9})
    assert judge_horizons(horizon).label == "reliable"


def test_few_blocks_are_inconclusive():
    assert judge_horizons(make_horizon(), block_count=7).label == "inconclusive"


def test_short_blocks_are_inconclusive():
    assert judge_horizons(make_horizon(horizon=1)).label == "inconclusive"


def test_unstable_plant_is_reliable_up_to_predictable_horizon():
    horizons = (make_horizon(16), make_horizon(32, {"mean_ratio": [1.0, 0.9, 1.1]}))
    verdict = judge_horizons(*horizons, simulated_returns=[10] * 8, real_returns=[10] * 8)
    assert verdict.summary.headline == "The model is reliable for 16 steps."


def test_short_horizon_is_inconclusive_without_real_returns():
    verdict = judge_horizons(make_horizon(16), make_horizon(32, {"mean_ratio": [1.0, 0.9, 1.1]}))
    assert verdict.label == "inconclusive"


def test_short_horizon_does_not_excuse_loss_to_linear_baseline():
    diverged = {"mean_ratio": [1.0, 0.9, 1.1], "linear_ratio": [3, 2, 4]}
    assert judge_horizons(make_horizon(16), make_horizon(32, diverged)).label == "unreliable"


def test_mismatched_returns_are_unreliable():
    verdict = judge_horizons(make_horizon(), simulated_returns=[20] * 8, real_returns=[10] * 8)
    assert verdict.label == "unreliable"


@pytest.mark.parametrize(
    ("error", "action_effect", "options", "expected"),
    [
        (0.2, 0.5, MATCHING_RETURNS | {"has_only_images": True}, "reliable"),
        (0.2, 0.5, {"has_only_images": True}, "inconclusive"),
        (0.2, 0.0, MATCHING_RETURNS | {"has_only_images": True}, "inconclusive"),
        (0.988, 0.5, MATCHING_RETURNS | {"has_only_images": True}, "unreliable"),
        (0.2, 0.5, MATCHING_RETURNS, "inconclusive"),
    ],
)
def test_model_without_column_measurements_is_judged_by_epoch_metrics(
    error, action_effect, options, expected
):
    metrics = {"model/error_1": 0.1, "model/error_10": error, "model/action_effect": action_effect}
    assert judge_model(make_run(metrics, **options)).label == expected


def test_unevaluated_model_is_inconclusive():
    assert judge_model(make_run(**MATCHING_RETURNS, has_only_images=True)).label == "inconclusive"


@pytest.mark.parametrize(
    ("simulated_returns", "real_returns", "expected"),
    [
        ([109, 109], [100, 100], "Simulated returns match real returns."),
        ([120, 120], [100, 100], "overestimates"),
        ([-9, -11], [-1, 1], "underestimates"),
        ([0, 200], [100, 100], "too variable"),
        ([100, 100], [100], "too few"),
    ],
)
def test_returns_match_only_within_tolerance(simulated_returns, real_returns, expected):
    assert expected in compare_returns(make_run(None, simulated_returns, real_returns)).headline


@settings(max_examples=100, derandomize=True, deadline=None)
@given(st.floats(-30, 30), st.floats(0, 20), st.floats(0, 20), st.floats(1, 100))
def test_simulator_noise_never_improves_return_check(bias, real_std, simulated_std, added_std):
    signs = np.resize([-1, 1], 16)
    statuses = [
        compare_returns(make_run(None, [*(100 + bias + std * signs)], [*(100 + real_std * signs)])).status
        for std in (simulated_std, simulated_std + added_std)
    ]
    assert statuses[1] == statuses[0] or statuses == ["good", "unknown"]


@pytest.mark.parametrize(("count", "expected"), [(1, "reliable"), (200, "inconclusive")])
def test_verdict_mentions_suspect_steps(count, expected):
    run = make_run(validation={"block_count": 12, "required_horizon": 8, "horizons": [make_horizon()]})
    run.results["suspect_steps"] = {"count": count, "total": 1000, "columns": []}
    verdict = judge_model(run)
    assert verdict.label == expected
    assert f"suspect reading in {count} of 1,000 steps" in verdict.summary.detail
