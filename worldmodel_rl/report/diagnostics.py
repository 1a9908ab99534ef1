"""Diagnostics of a run's world model: its prediction error, and simulated versus real returns."""

import math
import statistics
from collections.abc import Sequence
from typing import Literal, NamedTuple

from worldmodel_rl.report.plots import format_number
from worldmodel_rl.report.stored_run import StoredRun

ERROR_METRIC_PREFIX = "model/error_"

_FINAL_EPOCH_FRACTION = 0.25
_RETURN_RELATIVE_TOLERANCE = 0.1
_ONE_SIDED_Z = 1.645  # For a confidence of 95%.


class Diagnostic(NamedTuple):
    """One conclusion about a run. `status` is also its CSS class."""

    status: Literal["good", "bad", "unknown"]
    headline: str
    detail: str = ""


def get_final_metric(run: StoredRun, key: str) -> float | None:
    """Returns the median of the metric `key` over its last quarter of epochs, or None if no epoch has it."""
    _, values = run.get_curve(key)
    return statistics.median(values[-math.ceil(_FINAL_EPOCH_FRACTION * len(values)) :]) if values else None


def get_metric_by_horizon(run: StoredRun, prefix: str) -> dict[int, float]:
    """Maps each horizon to the final value of the metric `{prefix}{horizon}`."""
    keys = {key for epoch in run.epochs for key in epoch if key.startswith(prefix)}
    horizons = sorted(int(key.removeprefix(prefix)) for key in keys)
    return {horizon: get_final_metric(run, f"{prefix}{horizon}") or 0.0 for horizon in horizons}


def compare_returns(run: StoredRun) -> Diagnostic | None:
    """Tests the simulated and the real mean return for equivalence. Returns None if either is missing.

    The tolerance depends on the real returns alone. Noise in the simulator widens the interval that must lie
    within the tolerance, and does not widen the one that must lie outside it for a mismatch.
    """
    simulated_returns = run.report_data.get("imagined_returns")
    real_returns = run.eval_returns
    if not (simulated_returns and real_returns):
        return None
    detail = (
        f"{_describe_simulated_returns(simulated_returns)}, and {_format_mean(real_returns)} in the real env."
    )
    undecided = Diagnostic(
        "unknown", "The episodes are too few or too variable to compare the returns.", detail
    )
    if len(real_returns) < 2:
        return undecided
    real_mean = statistics.fmean(real_returns)
    real_std = statistics.stdev(real_returns)
    tolerance = max(_RETURN_RELATIVE_TOLERANCE * abs(real_mean), real_std)
    difference = statistics.fmean(simulated_returns) - real_mean
    real_error = _compute_standard_error(real_returns)
    standard_error = math.hypot(real_error, _compute_standard_error(simulated_returns))
    if abs(difference) + _ONE_SIDED_Z * standard_error <= tolerance:
        return Diagnostic("good", "Simulated returns match real returns.", detail)
    if (
        abs(difference) - _ONE_SIDED_Z * math.hypot(real_error, real_std / math.sqrt(len(simulated_returns)))
        <= tolerance
    ):
        return undecided
    bias = "overestimates" if difference > 0 else "underestimates"
    return Diagnostic(
        "bad", f"Simulated returns do not match real returns: the simulator {bias} them.", detail
    )


def diagnose_returns(run: StoredRun) -> Diagnostic:
    """Compares the simulated and the real returns of `run`, or describes those that it has."""
    if run.is_model_only:
        reason = (
            "ppo_epochs_num is 0." if run.description.get("has_rewards", True) else "The data has no rewards."
        )
        return Diagnostic("unknown", "This run trains a simulator and no policy.", reason)
    if comparison := compare_returns(run):
        return comparison
    diagnostic = _describe_real_returns(run)
    if simulated_returns := run.report_data.get("imagined_returns"):
        detail = f"{_describe_simulated_returns(simulated_returns)}. It is not validated in the real env."
        return diagnostic._replace(detail=detail)
    return diagnostic


def _describe_simulated_returns(simulated_returns: Sequence[float]) -> str:
    return f"The last policy's mean return is {_format_mean(simulated_returns)} in the simulator"


def _describe_real_returns(run: StoredRun) -> Diagnostic:
    if not run.results:
        return Diagnostic("unknown", "The run is incomplete and has no final evaluation.")
    if not run.eval_returns:
        return Diagnostic("unknown", "No evaluation in the real env was run.")
    mean_return = _format_mean(run.eval_returns)
    return Diagnostic("unknown", f"The last policy's mean return is {mean_return} in the real env.")


def _compute_standard_error(values: Sequence[float]) -> float:
    return statistics.stdev(values) / math.sqrt(len(values)) if len(values) > 1 else 0.0


def _format_mean(returns: Sequence[float]) -> str:
    if len(returns) == 1:
        return f"{format_number(returns[0])} (one episode)"
    standard_error = format_number(float(f"{_compute_standard_error(returns):.2g}"))
    return f"{format_number(statistics.fmean(returns))} (± {standard_error} over {len(returns)} episodes)"
