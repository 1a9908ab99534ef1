"""Diagnostics of a run's env: suspect readings, observations out of bounds, and cut episodes."""

from collections.abc import Mapping
from typing import Any

from worldmodel_rl.core.formatting import format_count
from worldmodel_rl.report.diagnostics import Diagnostic

_MAX_LISTED_READINGS = 5


def diagnose_env(results: Mapping[str, Any]) -> list[Diagnostic]:
    """Returns a diagnostic for each finding in `results`, the content of `results.json`."""
    findings = (
        diagnose_constraints(results),
        diagnose_suspect_steps(results),
        diagnose_bounds(results),
        _diagnose_cut_episodes(results),
    )
    return [finding for finding in findings if finding]


def diagnose_suspect_steps(results: Mapping[str, Any]) -> Diagnostic | None:
    """Names the steps with a suspect reading in `results`, if there are any."""
    summary = results.get("suspect_steps")
    if not (summary and summary["count"]):
        return None
    details = []
    for column in summary["columns"]:
        label = "The reward" if column["name"] is None else f"Column {column['name']!r}"
        pairs = list(zip(column["values"], column["steps"], strict=True))[:_MAX_LISTED_READINGS]
        readings = [f"{value:g} at step {step}" for value, step in pairs]
        if omitted_count := column["count"] - len(readings):
            readings.append(f"and {omitted_count:,} more")
        details.append(f"{label}: {', '.join(readings)}.")
    details.append(
        "Training ignores these values, and the stored steps keep them. "
        "If they are valid, set screen_readings=false."
    )
    headline = f"Found a suspect reading in {summary['count']:,} of {summary['total']:,} steps."
    return Diagnostic("unknown", headline, " ".join(details))


def diagnose_constraints(results: Mapping[str, Any]) -> Diagnostic | None:
    """Describes the violations and interventions in `results`, if the run has constraints."""
    summary = results.get("constraints")
    if not summary:
        return None
    limits = ", ".join(f"{name!r} {_format_limits(*pair)}" for name, pair in summary["limits"].items())
    details = [f"Limits: {limits}."]
    for phase, label in (("logged", "Log"), ("training", "Training"), ("evaluation", "Evaluation")):
        counts = summary[phase]
        if counts["steps"]:
            findings = [format_count(counts["violations"], "violation")]
            if "interventions" in counts:
                findings.append(format_count(counts["interventions"], "intervention"))
            details.append(f"{label}: {' and '.join(findings)} in {format_count(counts['steps'], 'step')}.")
    detail = " ".join(details)
    violation_count = summary["training"]["violations"] + summary["evaluation"]["violations"]
    if violation_count:
        return Diagnostic(
            "bad", f"{format_count(violation_count, 'real step')} violated the constraints.", detail
        )
    if summary["training"]["steps"] or summary["evaluation"]["steps"]:
        return Diagnostic("good", "No real step violated the constraints.", detail)
    return Diagnostic("unknown", "The constraints were not tested in the real env.", detail)


def diagnose_bounds(results: Mapping[str, Any]) -> Diagnostic | None:
    """Describes the observations outside their declared bounds in `results`, if there are any."""
    summary = results.get("out_of_bounds")
    if not (summary and summary["count"]):
        return None
    details = ["The run learned from them unchanged."]
    for name, column in summary["columns"].items():
        minimum, maximum = column["range"]
        low, high = ("none" if bound is None else f"{bound:g}" for bound in column["bounds"])
        details.append(
            f"Column {name!r} ranges from {minimum:g} to {maximum:g}, with bounds {low} and {high}."
        )
    headline = f"{summary['count']:,} of {summary['total']:,} observations are outside their declared bounds."
    return Diagnostic("unknown", headline, " ".join(details))


def _format_limits(low: float | None, high: float | None) -> str:
    if low is None:
        return f"at most {high:g}"
    return f"at least {low:g}" if high is None else f"from {low:g} to {high:g}"


def _diagnose_cut_episodes(results: Mapping[str, Any]) -> Diagnostic | None:
    evaluation: Mapping[str, Any] = next(iter(results.get("evaluations", ())), {})
    if not evaluation.get("cut_episodes"):
        return None
    episodes = format_count(len(evaluation["returns"]), "episode")
    return Diagnostic(
        "unknown",
        f"The evaluation cut {evaluation['cut_episodes']:,} of {episodes} "
        f"at {evaluation['step_limit']:,} steps.",
        "The env had not ended them, so their returns are partial. "
        "The setting eval_rl_env_max_episode_steps changes the limit.",
    )
