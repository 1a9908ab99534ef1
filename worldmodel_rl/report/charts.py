"""The plots and the timing table of a single run."""

import collections
from collections.abc import Mapping, Sequence
from typing import Any

from worldmodel_rl.report.diagnostics import ERROR_METRIC_PREFIX, get_metric_by_horizon
from worldmodel_rl.report.plots import LineStyle, Plot, Series
from worldmodel_rl.report.stored_run import StoredRun

_MAX_EVENT_PLOTS = 24
_EVENT_PREFIX = "real/events/"
_HORIZON_LABEL = "horizon (steps)"
# Legend label -> metric key.
_RETURN_METRICS = {
    "training": "real/return",
    "logged": "logged/return",
    "test": "test/return",
    "evaluation": "eval/return",
}
_REWARD_METRICS = {
    "real": "real/reward_per_step",
    "logged": "logged/reward_per_step",
    "simulated": "imagined/reward_per_step",
}
_PHASE_METRICS = {
    "Real env steps": "seconds/real_env",
    "Encoder fitting": "seconds/encoder",
    "Encoding": "seconds/encoding",
    "Model evaluation": "seconds/model_check",
    "Model training": "seconds/model",
    "Policy training": "seconds/policy",
}


def get_step_axis_label(runs: Sequence[StoredRun]) -> str:
    """Returns the x axis label of the learning curves of `runs`."""
    return "logged and real steps" if any(run.description["logged_steps"] for run in runs) else "real steps"


def make_learning_plots(run: StoredRun) -> list[Plot]:
    """Plots returns, rewards, losses and events against the number of training steps."""

    def make_plot(title: str, metric_keys: Mapping[str, str], *extra_series: Series) -> Plot:
        series = [
            Series(label, *run.get_curve(key), color_index)
            for color_index, (label, key) in enumerate(metric_keys.items())
        ]
        return Plot(title, get_step_axis_label([run]), [*series, *extra_series])

    total_steps = run.results.get("real_steps", 0) + run.results.get("logged_steps", 0)
    final_return = Series("final evaluation", [total_steps], [run.mean_return], color_index=4, style="dots")
    learner_prefix = ("real_" if run.settings["model_free"] else "") + run.settings["base_algo"]
    event_keys = sorted({key for epoch in run.epochs for key in epoch if key.startswith(_EVENT_PREFIX)})
    return [
        make_plot("Return", _RETURN_METRICS, final_return),
        make_plot("Reward per step", _REWARD_METRICS),
        make_plot("Model loss", {"training": "model/loss", "held out": "model/held_out_loss"}),
        make_plot("Policy entropy", {"nats": f"{learner_prefix}/entropy"}),
        *(
            make_plot(key.removeprefix(_EVENT_PREFIX), {"training": key})
            for key in event_keys[:_MAX_EVENT_PLOTS]
        ),
    ]


def make_error_plot(errors: Sequence[Series]) -> Plot:
    """Plots the relative prediction `errors` by horizon, with the no-change baseline at 1."""
    horizons = sorted(horizon for series in errors for horizon in series.x)
    endpoints = horizons[:1] + horizons[-1:]
    baseline = Series("no-change baseline", endpoints, [1] * len(endpoints), color_index=7, style="dashed")
    title = "Error relative to the no-change baseline"
    return Plot(title, _HORIZON_LABEL, [*errors, baseline], include_zero=True)


def make_horizon_plots(run: StoredRun) -> list[Plot]:
    """Plots the model's held-out prediction error and reward accuracy by horizon."""

    def make_series(prefix: str) -> Series:
        values = get_metric_by_horizon(run, prefix)
        return Series("model", list(values), list(values.values()))

    reward_accuracy = make_series("model/reward_accuracy_")
    return [
        make_error_plot([make_series(ERROR_METRIC_PREFIX)]),
        Plot("Cumulative reward accuracy", _HORIZON_LABEL, [reward_accuracy], include_zero=True),
    ]


def make_rollout_plots(rollout: Mapping[str, Any]) -> list[Plot]:
    """Plots the real and simulated values of `rollout`, an entry of "forecasts" in `exhibits.json`."""
    return [
        Plot(
            name,
            _HORIZON_LABEL,
            [_make_time_series("real", real, 0), _make_time_series("simulated", simulated, 1, "dashed")],
        )
        for name, (real, simulated) in rollout["series"].items()
    ]


def make_episode_plots(run: StoredRun) -> list[Plot]:
    """Plots the policy's outputs and the rewards over the run's stored episode, if it has one."""
    if not (episode := run.report_data.get("episode")):
        return []

    def make_plot(title: str, curves: Mapping[str, Any], include_zero: bool = False) -> Plot:
        series = [_make_time_series(label, values, i) for i, (label, values) in enumerate(curves.items())]
        return Plot(title, "step", series, include_zero)

    return [
        make_plot("Action probabilities", episode["probabilities"], include_zero=True),
        make_plot("Most likely action", episode["actions"]),
        make_plot("Value", {"value": episode["values"]}),
        make_plot("Reward", {"reward": [None, *episode["rewards"][1:]]}),
    ]


def compute_phase_seconds(run: StoredRun) -> dict[str, float]:
    """Returns the total seconds of each phase of `run` that has a positive duration, by label."""
    totals: dict[str, float] = collections.defaultdict(float)
    for epoch in run.epochs:
        for label, key in _PHASE_METRICS.items():
            totals[label] += epoch.get(key, 0.0)
    if run.results:
        totals["Final evaluation"] = sum(evaluation["seconds"] for evaluation in run.results["evaluations"])
        totals["Startup, saving and other"] = run.results["wall_seconds"] - sum(totals.values())
    return {label: seconds for label, seconds in totals.items() if seconds > 0}


def _make_time_series(
    name: str, values: Sequence[float | None], color_index: int, style: LineStyle = "line"
) -> Series:
    return Series(name, range(len(values)), values, color_index, style)
