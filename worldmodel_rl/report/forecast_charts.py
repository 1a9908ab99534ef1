"""The plots of a model's held-out forecasts and step responses."""

from collections.abc import Mapping
from typing import Any

from worldmodel_rl.report.plots import Plot, Series, format_number
from worldmodel_rl.report.stored_run import StoredRun


def make_band_plots(run: StoredRun) -> list[list[Plot]]:
    """Plots each column's forecast and 90% interval with its real values, for each stored held-out block."""

    def make_plot(curves: Mapping[str, Any]) -> Plot:
        forecast, band = _make_band_series("forecast and 90% interval", curves)
        return Plot(
            f"Column {curves['name']}",
            "horizon (steps)",
            [band, forecast, Series("real", forecast.x, curves["real"])],
        )

    return [[*map(make_plot, block)] for block in _get_validation(run).get("bands", [])]


def make_step_response_plots(run: StoredRun) -> list[Plot]:
    """Plots the change of the most affected columns after a step in each action."""
    return [
        Plot(
            f"Column {curves['name']}, after action {response['action']} steps from "
            f"{format_number(response['low'])} to {format_number(response['high'])}",
            "horizon (steps)",
            _make_band_series("mean and range of the members", curves)[::-1],
            include_zero=True,
        )
        for response in _get_validation(run).get("step_responses", [])
        for curves in response["columns"]
    ]


def _get_validation(run: StoredRun) -> Mapping[str, Any]:
    return run.report_data.get("validation") or {}


def _make_band_series(name: str, curves: Mapping[str, Any]) -> tuple[Series, Series]:
    """Returns the line of the "mean" of `curves`, and the band from its "low" to its "high"."""
    steps = range(1, len(curves["mean"]) + 1)
    bounds = list(zip(curves["low"], curves["high"], strict=True))
    centers = [None if None in pair else sum(pair) / 2 for pair in bounds]
    margins = [0.0 if None in pair else (pair[1] - pair[0]) / 2 for pair in bounds]
    return Series(name, steps, curves["mean"], 1), Series("", steps, centers, 1, "band", margins)
