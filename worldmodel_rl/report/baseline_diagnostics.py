"""The diagnostic that compares a run's policy with its baseline."""

from collections.abc import Mapping
from typing import Any

from worldmodel_rl.core.formatting import format_count
from worldmodel_rl.report.diagnostics import Diagnostic
from worldmodel_rl.report.plots import format_number


def diagnose_comparison(results: Mapping[str, Any]) -> Diagnostic | None:
    """Describes `policy_comparison` in `results`, the content of `results.json`, if there is one."""
    comparison = results.get("policy_comparison")
    if not comparison:
        return None
    detail = (
        f"Over {format_count(comparison['horizon'], 'step')}, its estimated return is "
        f"{format_number(comparison['policy_return'])}, and the baseline's is "
        f"{format_number(comparison['baseline_return'])}. "
    )
    if interval := comparison["difference_interval"]:
        low, high = map(format_number, interval)
        detail += f"The 90% interval of the difference, with model error, is {low} to {high}."
    else:
        detail += "An interval requires an ensemble, and real steps for at least three such periods."
    if comparison["verdict"] == "better":
        return Diagnostic("good", "The learned policy is better than the baseline.", detail)
    if comparison["verdict"] == "worse":
        return Diagnostic("bad", "The learned policy is worse than the baseline. Keep the baseline.", detail)
    if results["model_verdict"] != "reliable":
        detail += " These estimates come from a model that was not shown to be reliable."
    return Diagnostic("unknown", "The learned policy was not shown to be better, and may be worse.", detail)
