"""Comparison of several runs. Runs that differ only in their seed form one group."""

import dataclasses
import json
import math
import statistics
from collections.abc import Sequence
from typing import Any

import numpy as np
import scipy.special

from worldmodel_rl.config.hparams import RESUME_MUTABLE_SETTINGS
from worldmodel_rl.report import charts
from worldmodel_rl.report.diagnostics import ERROR_METRIC_PREFIX, get_metric_by_horizon
from worldmodel_rl.report.plots import Plot, Series
from worldmodel_rl.report.stored_run import StoredRun

_CURVE_POINT_COUNT = 50
_MAX_LABEL_SETTINGS = 3


def compute_confidence_margin(values: Sequence[float]) -> float | None:
    """Returns the half-width of the 95% t-interval of the mean, or None for fewer than two `values`."""
    if len(values) < 2:
        return None
    critical_value = scipy.special.stdtrit(len(values) - 1, 0.975)
    return float(critical_value * statistics.stdev(values) / math.sqrt(len(values)))


@dataclasses.dataclass(frozen=True)
class RunGroup:
    """Runs with the same settings and different seeds."""

    name: str
    runs: list[StoredRun]

    @property
    def run_returns(self) -> list[float]:
        """The mean return of each run that has a final evaluation."""
        return [run.mean_return for run in self.runs if run.mean_return is not None]

    @property
    def mean_return(self) -> float | None:
        """The mean of `run_returns`, or None if no run was evaluated."""
        return statistics.fmean(self.run_returns) if self.run_returns else None

    @property
    def confidence_margin(self) -> float | None:
        """The half-width of the 95% confidence interval of `mean_return` over seeds."""
        return compute_confidence_margin(self.run_returns)

    def make_learning_curve(self, color_index: int) -> Series:
        """Returns the mean training return over the range of steps that all runs cover."""
        curves = [curve for run in self.runs if (curve := run.get_curve("real/return"))[0]]
        if not curves:
            return Series(self.name, [], [], color_index)
        first_step = max(steps[0] for steps, _ in curves)
        last_step = min(steps[-1] for steps, _ in curves)
        if len(curves) == 1 or first_step > last_step:
            return Series(self.name, *curves[0], color_index)
        grid = np.linspace(first_step, last_step, _CURVE_POINT_COUNT)
        returns = np.array([np.interp(grid, *curve) for curve in curves]).T  # [points, runs]
        margins = [compute_confidence_margin(row.tolist()) or 0.0 for row in returns]
        return Series(self.name, grid.tolist(), returns.mean(axis=1).tolist(), color_index, margins=margins)

    def make_error_curve(self, color_index: int) -> Series:
        """Returns the model's relative prediction error by horizon, averaged over the runs."""
        run_errors = [get_metric_by_horizon(run, ERROR_METRIC_PREFIX) for run in self.runs]
        horizons = sorted({horizon for errors in run_errors for horizon in errors})
        mean_errors = [
            statistics.fmean(errors[horizon] for errors in run_errors if horizon in errors)
            for horizon in horizons
        ]
        return Series(self.name, horizons, mean_errors, color_index)


def group_runs(runs: Sequence[StoredRun]) -> list[RunGroup]:
    """Groups `runs` by their configuration.

    A group is labeled with the settings that distinguish it. If those are too many or not unique, it takes
    the name of its first run.
    """
    if not runs:
        return []
    configs = [_get_comparable_config(run) for run in runs]
    varying_keys = [key for key, value in configs[0].items() if any(other[key] != value for other in configs)]
    groups: dict[str, list[StoredRun]] = {}
    for run, config in zip(runs, configs, strict=True):
        groups.setdefault(json.dumps([config[key] for key in varying_keys]), []).append(run)
    # Labels omit keys that are not settings, and `epochs`, which is usually derived from the step budget.
    label_keys = [
        key for key in varying_keys if key in runs[0].settings and (key != "epochs" or len(varying_keys) == 1)
    ]
    labels = [", ".join(f"{key}={group[0].settings[key]}" for key in label_keys) for group in groups.values()]
    if len(label_keys) > _MAX_LABEL_SETTINGS or len(set(labels)) < len(labels):
        labels = [group[0].name for group in groups.values()]
    return [
        RunGroup(label or "all seeds", group) for label, group in zip(labels, groups.values(), strict=True)
    ]


def make_comparison_plots(groups: Sequence[RunGroup]) -> list[Plot]:
    """Plots the training return and the prediction error of `groups`, with one color per group."""
    x_label = charts.get_step_axis_label([run for group in groups for run in group.runs])
    return [
        Plot("Training return", x_label, [group.make_learning_curve(i) for i, group in enumerate(groups)]),
        charts.make_error_plot([group.make_error_curve(i) for i, group in enumerate(groups)]),
    ]


def _get_comparable_config(run: StoredRun) -> dict[str, Any]:
    ignored_names = {"seed", *RESUME_MUTABLE_SETTINGS}
    # Runs that differ only in a redacted value belong to different groups.
    stored_settings = run.settings | run.description["hparams"]
    settings = {name: value for name, value in stored_settings.items() if name not in ignored_names}
    return settings | {
        key: run.description[key] for key in ("observation_space", "action_space", "logged_digest")
    }
