"""Tests of the `forecast` command, on a run from a CSV log that has no rewards."""

import csv
import datetime

import numpy as np
import pytest

import worldmodel_rl
from worldmodel_rl import UserError
from worldmodel_rl.cli.main import main
from worldmodel_rl.datasets.tables.plans import PlanLayout, read_plan

HEADER = ["timestamp", "=level", "rain", "pump"]
LAYOUT = PlanLayout(HEADER[1:3], HEADER[3:], [1], {"columns": {}, "categories": {}, "period_seconds": 60.0})
HISTORY_ROW_COUNT = 10


def simulate_rows(row_count, seed):
    """Returns the rows of a noise-free tank, one a minute."""
    rows = []
    level = 1.0
    for minute, (rain, pump) in enumerate(np.random.default_rng(seed).uniform(size=[row_count, 2]).tolist()):
        rows.append(
            [str(datetime.datetime(2026, 1, 1) + datetime.timedelta(minutes=minute)), level, rain, pump]
        )
        level = 0.7 * level + rain - 0.5 * pump
    return rows


def write_rows(path, rows):
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([HEADER, *rows])
    return path


@pytest.fixture
def plan_rows():
    rows = simulate_rows(HISTORY_ROW_COUNT + 4, seed=1)
    for row in rows[HISTORY_ROW_COUNT:]:
        row[1] = ""
    rows[-1][3] = ""
    return rows


@pytest.fixture(scope="module")
def tank_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("tank")
    return worldmodel_rl.train(
        None,
        directory / "run",
        data=write_rows(directory / "log.csv", simulate_rows(200, seed=0)),
        columns={"time": "timestamp", "observation": "=level", "exogenous": "rain", "action": "pump"},
        model_xla=False,
        model_train_steps=1,
        model_hidden_size=8,
        eval_world_model=False,
    )


def test_command_writes_forecast_under_column_names(tank_run, plan_rows, tmp_path):
    plan_path = write_rows(tmp_path / "plan.csv", plan_rows)
    output_path = tmp_path / "forecast.csv"
    main(
        [
            "forecast",
            f"--output_dir={tank_run.directory}",
            f"--data={plan_path}",
            f"--forecast_path={output_path}",
        ]
    )
    header, *rows = csv.reader(output_path.read_text().splitlines())
    expected = simulate_rows(len(plan_rows), seed=1)[HISTORY_ROW_COUNT:]
    assert header == ["step", "timestamp", "'=level_mean", "'=level_q0.05", "'=level_q0.95"]
    assert [row[1] for row in rows] == [row[0] for row in expected]
    assert [float(row[2]) for row in rows] == pytest.approx([row[1] for row in expected], abs=0.05)


def test_command_does_not_overwrite_other_file(plan_rows, tmp_path, capsys):
    plan_path = write_rows(tmp_path / "plan.csv", plan_rows)
    with pytest.raises(SystemExit):
        main(["forecast", f"--output_dir={tmp_path}", f"--data={plan_path}", f"--forecast_path={plan_path}"])
    assert "is not a forecast" in capsys.readouterr().err


@pytest.mark.parametrize(
    "use_policy",
    [lambda run: run.agent(), lambda run: run.evaluate(), lambda run: run.export(run.directory / "export")],
)
def test_run_without_rewards_has_no_policy(tank_run, use_policy):
    with pytest.raises(UserError, match="no rewards"):
        use_policy(tank_run)


def test_report_says_that_run_has_no_policy(tank_run):
    assert "trains a simulator and no policy" in (tank_run.directory / "report.html").read_text()


def test_history_starts_after_last_gap(plan_rows, tmp_path):
    plan = read_plan(write_rows(tmp_path / "plan.csv", plan_rows[:3] + plan_rows[5:]), {}, LAYOUT)
    assert plan.past_observations.tolist() == [row[1:3] for row in plan_rows[5:HISTORY_ROW_COUNT]]


@pytest.mark.parametrize(
    ("row_index", "column_index", "value", "message"),
    [
        (11, 3, "", "row 13, column 'pump' of plan.csv is empty"),
        (12, 2, "", "row 14, column 'rain' of plan.csv is empty"),
        (13, 1, 0.5, "a row for each step to predict"),
        (13, 0, "2026-01-01 01:00:00", "is not one sampling period"),
    ],
)
def test_invalid_plan_is_rejected(plan_rows, tmp_path, row_index, column_index, value, message):
    plan_rows[row_index][column_index] = value
    with pytest.raises(UserError, match=message):
        read_plan(write_rows(tmp_path / "plan.csv", plan_rows), {}, LAYOUT)
