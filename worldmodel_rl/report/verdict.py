"""Decides from a run's stored measurements whether its world model is reliable.

A failed check makes the model unreliable. A check without enough evidence makes the verdict inconclusive.
"""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

from worldmodel_rl.core.formatting import format_count
from worldmodel_rl.report import diagnostics
from worldmodel_rl.report.diagnostics import Diagnostic
from worldmodel_rl.report.env_diagnostics import diagnose_suspect_steps
from worldmodel_rl.report.stored_run import StoredRun

type Status = Literal["good", "bad", "unknown"]
type Record = Mapping[str, Any]

_LABELS: dict[Status, str] = {"good": "reliable", "bad": "unreliable", "unknown": "inconclusive"}
_MIN_BLOCK_COUNT = 8
_MAX_LISTED_NAMES = 5
# The error relative to the better of no change and the mean.
_MAX_PASSING_RATIO = 0.8
_MIN_FAILING_RATIO = 0.9
_LINEAR_CHECK_EXEMPT_RATIO = 0.1
_COVERAGE_CHECK_EXEMPT_RATIO = 0.02
# The error relative to the linear baseline.
_MAX_PASSING_LINEAR_RATIO = 1.25
_MIN_FAILING_LINEAR_RATIO = 1.1
_MIN_COMPARABLE_LINEAR_RATIO = 0.75
_MIN_COVERAGE = 0.8
_MIN_RANGE_FRACTION = 0.5
_MIN_UNPREDICTED_FRACTION = 0.05
_MIN_UNCONFIRMED_UNPREDICTED_FRACTION = 0.3  # Applies if no second model confirms the response.
_MIN_EFFECT = 0.05  # In standard deviations of the columns.
_MAX_COVERED_EFFECT = 3.0  # A larger response takes the columns outside the range of the data.
_MAX_MEMBER_DISAGREEMENT = 0.25
_MAX_LINEAR_DISAGREEMENT = 0.35
_MAX_ONLINE_HORIZON = 10
_MAX_PASSING_ONLINE_RATIO = 0.5
_MIN_ONLINE_ACTION_EFFECT = 0.05
_MAX_SUSPECT_FRACTION = 0.1

_ADVICE = {
    "evidence": "Collect more steps. By default, a verdict needs about 700 logged or 1,000 real ones.",
    "accuracy": "Record the inputs that drive these columns, and declare each column that actions do not "
    "affect as exogenous. If a column changes little in this many steps, sample it less often.",
    "linear": "Train longer with a larger model_train_steps, or set model_history_length. Until then, a "
    "linear model of the same data forecasts these columns better.",
    "coverage": "Do not rely on the quantiles. Look for outliers, or for periods in which the plant or a "
    "sensor behaved differently, and remove them from the data.",
    "actions": "Record steps in which these actions vary independently over their range, for example a step "
    "test or the controller with setpoint changes. If the plant has changed, use only recent data.",
    "returns": "Train with more real steps. To narrow the comparison, increase eval_batch_size.",
    "suspect": "Repair the sensor or the log that produces the suspect readings.",
    "online": "Train with more real steps, or with a larger model_train_steps.",
}


class Check(NamedTuple):
    """One condition of the verdict. `advice` applies unless `status` is "good"."""

    status: Status
    finding: str
    advice: str = ""


class ColumnRow(NamedTuple):
    """The measurements of one column, and the status of each of its checks."""

    record: Record
    accuracy: Status
    linear: Status
    coverage: Status


class ActionRow(NamedTuple):
    """The measurements of one action. `problem` is empty if the data identifies its effect."""

    record: Record
    problem: str


@dataclasses.dataclass(frozen=True)
class Verdict:
    """The checks of a world model, for forecasts of up to `horizon` steps."""

    checks: list[Check]
    horizon: int | None = None
    columns: Sequence[ColumnRow] = ()
    actions: Sequence[ActionRow] = ()

    @property
    def status(self) -> Status:
        """The worst status of any check."""
        return _find_worst(check.status for check in self.checks)

    @property
    def label(self) -> str:
        """The value of `model_verdict`: "reliable", "unreliable" or "inconclusive"."""
        return _LABELS[self.status]

    @property
    def summary(self) -> Diagnostic:
        """The verdict, with the findings that determine it."""
        headline = {
            "good": f"The model is reliable for {format_count(self.horizon or 0, 'step')}.",
            "bad": "The model is unreliable.",
            "unknown": "The evidence on the model is inconclusive.",
        }[self.status]
        findings = [check.finding for check in self.checks if check.status == self.status]
        return Diagnostic(self.status, headline, " ".join(findings))


def judge_model(run: StoredRun) -> Verdict | None:
    """Returns the verdict on the world model of `run`, or None if the run is model-free."""
    if run.settings["model_free"]:
        return None
    if not run.results:
        return Verdict([Check("unknown", "The run is incomplete.")])
    validation = run.report_data.get("validation")
    returns = diagnostics.compare_returns(run)
    verdict = _judge_held_out_blocks(validation, bool(returns)) if validation else _judge_epoch_metrics(run)
    if returns:
        verdict.checks.append(Check(returns.status, returns.headline, _ADVICE["returns"]))
    elif not validation:
        verdict.checks.append(Check("unknown", "Simulated returns were not compared with real ones."))
    if suspects := diagnose_suspect_steps(run.results):
        summary = run.results["suspect_steps"]
        status: Status = "unknown" if summary["count"] > _MAX_SUSPECT_FRACTION * summary["total"] else "good"
        finding = f"{suspects.headline} The checks exclude those steps."
        verdict.checks.append(Check(status, finding, _ADVICE["suspect"]))
    return verdict


def _judge_held_out_blocks(validation: Record, has_return_check: bool) -> Verdict:
    """Judges the longest horizon at which all columns are predictable, or else the longest tested one.

    An unstable plant is unpredictable after some time, which a shorter horizon allows for. That does not
    excuse a model that loses to the linear baseline at the longest horizon.
    """
    candidates = [(entry, [*map(_judge_column, entry["columns"])]) for entry in validation["horizons"]]
    entry, columns = candidates[-1]
    if all(row.linear != "bad" for row in columns):
        accurate = [pair for pair in candidates if all(row.accuracy == "good" for row in pair[1])]
        entry, columns = (accurate or candidates)[-1]
    linear_ratios = [row.record["linear_ratio"][0] for row in columns if row.record["linear_ratio"]]
    is_linear_comparable = min(linear_ratios, default=0) >= _MIN_COMPARABLE_LINEAR_RATIO
    actions = [
        ActionRow(record, _find_action_problem(record, is_linear_comparable, has_return_check))
        for record in entry["actions"]
    ]
    if problem := _find_evidence_problem(validation):
        # Too few blocks can neither pass nor fail a column.
        columns = [ColumnRow(row.record, "unknown", "unknown", "unknown") for row in columns]
        return Verdict([Check("unknown", problem, _ADVICE["evidence"])], entry["horizon"], columns, actions)
    checks = [
        _check_columns(
            columns,
            "accuracy",
            good="Every column beats predicting no change and predicting the mean.",
            bad="It is little or no better than predicting no change or the mean for {}.",
            unknown="It is not clearly better than predicting no change or the mean for {}.",
        ),
        _check_columns(
            columns,
            "coverage",
            good="Its 90% intervals cover the real values.",
            bad="Its 90% intervals miss too many real values of {}.",
            unknown="Its 90% intervals may miss too many real values of {}.",
        ),
    ]
    longest_horizon = candidates[-1][0]["horizon"]
    if entry["horizon"] < longest_horizon and not has_return_check:
        # An unrecorded disturbance looks the same as instability, and only real returns tell them apart.
        finding = f"It is accurate for {entry['horizon']} steps, but not for {longest_horizon}."
        checks.append(Check("unknown", finding, _ADVICE["accuracy"]))
    if linear_ratios:
        linear_check = _check_columns(
            columns,
            "linear",
            good="The linear baseline has no material advantage.",
            bad="The linear baseline is more accurate for {}.",
            unknown="The linear baseline may be more accurate for {}.",
        )
        checks.insert(1, linear_check)
    if names := [row.record["name"] for row in actions if row.problem]:
        finding = f"The data does not identify the effect of {_format_names('action', names)}."
        checks.append(Check("unknown", finding, _ADVICE["actions"]))
    else:
        checks.append(Check("good", "The data identifies the effect of every action."))
    return Verdict(checks, entry["horizon"], columns, actions)


def _find_evidence_problem(validation: Record) -> str:
    longest = validation["horizons"][-1]
    if longest["horizon"] < validation["required_horizon"]:
        return (
            f"The held-out blocks test only {format_count(longest['horizon'], 'step')} of an episode, and a "
            f"verdict requires {validation['required_horizon']}. Their length is model_holdout_block_length."
        )
    if validation["block_count"] < _MIN_BLOCK_COUNT:
        blocks = format_count(validation["block_count"], "held-out block")
        return f"The data has only {blocks}, and a verdict requires {_MIN_BLOCK_COUNT}."
    return "" if longest["columns"] else "No column that the model predicts varies in the data."


def _judge_column(record: Record) -> ColumnRow:
    ratio, _, upper_ratio = map(max, record["no_change_ratio"] or [0] * 3, record["mean_ratio"], strict=True)
    accuracy = _select_status(
        upper_ratio <= _MAX_PASSING_RATIO, ratio >= _MIN_FAILING_RATIO and record["has_changed"]
    )
    linear: Status = "good"
    if record["linear_ratio"] and record["has_changed"] and ratio > _LINEAR_CHECK_EXEMPT_RATIO:
        estimate, lower, _ = record["linear_ratio"]
        linear = _select_status(estimate <= _MAX_PASSING_LINEAR_RATIO, lower > _MIN_FAILING_LINEAR_RATIO)
    coverage: Status = "good"
    if record["coverage"] and ratio > _COVERAGE_CHECK_EXEMPT_RATIO:
        estimate, _, upper = record["coverage"]
        coverage = _select_status(estimate >= _MIN_COVERAGE, upper < _MIN_COVERAGE)
    return ColumnRow(record, accuracy, linear, coverage)


def _find_action_problem(record: Record, is_linear_comparable: bool, has_return_check: bool) -> str:
    """Returns why the data does not identify the action's effect, or an empty string if it does.

    Linear fits that forecast about as well as the model are equally supported by the data, so their step
    responses must agree with the model's. A response that leaves the range of the data is an extrapolation,
    which only the comparison with real returns can test.
    """
    unpredicted_fraction = record["unpredicted_fraction"]
    member_disagreement = record["member_disagreement"]
    linear_disagreement = record["linear_disagreement"] if is_linear_comparable else None
    if record["effect"] is None:
        return "not tested" if record["range_fraction"] and unpredicted_fraction != 0 else "never varied"
    if record["range_fraction"] <= _MIN_RANGE_FRACTION:
        return "covers too little of its range"
    if unpredicted_fraction is not None and unpredicted_fraction < _MIN_UNPREDICTED_FRACTION:
        return "determined by the history or by other actions"
    if record["effect"] < _MIN_EFFECT:
        return "no detectable effect"
    if record["effect"] > _MAX_COVERED_EFFECT and not has_return_check:
        return "its step response leaves the range of the data"
    if (member_disagreement or 0) > _MAX_MEMBER_DISAGREEMENT:
        return "the members disagree"
    if (linear_disagreement or 0) > _MAX_LINEAR_DISAGREEMENT:
        return "linear fits of the two halves of the data disagree with the model"
    is_confirmed = member_disagreement is not None or linear_disagreement is not None
    if not is_confirmed and (unpredicted_fraction or 0) < _MIN_UNCONFIRMED_UNPREDICTED_FRACTION:
        return "mostly determined by the history"
    return ""


def _check_columns(columns: Sequence[ColumnRow], check_name: str, **findings: str) -> Check:
    """Combines the field `check_name` of `columns`. `findings` holds a template for each status."""
    status = _find_worst(getattr(row, check_name) for row in columns)
    names = [row.record["name"] for row in columns if getattr(row, check_name) == status]
    return Check(status, findings[status].format(_format_names("column", names)), _ADVICE[check_name])


def _judge_epoch_metrics(run: StoredRun) -> Verdict:
    """Judges a model that has no column measurements by its errors on each epoch's new steps."""
    errors = diagnostics.get_metric_by_horizon(run, diagnostics.ERROR_METRIC_PREFIX)
    errors = {horizon: error for horizon, error in errors.items() if horizon <= _MAX_ONLINE_HORIZON}
    if not errors:
        advice = "Evaluation requires eval_world_model=true, and held-out blocks or at least two epochs."
        return Verdict([Check("unknown", "The model was not evaluated on held-out steps.", advice)])
    horizon = max(errors, key=errors.__getitem__)
    finding = (
        f"On each epoch's new steps, its error after {format_count(horizon, 'step')} is "
        f"{errors[horizon]:.1%} of that of predicting no change."
    )
    status = _select_status(
        errors[horizon] <= _MAX_PASSING_ONLINE_RATIO, errors[horizon] >= _MIN_FAILING_RATIO
    )
    checks = [Check(status, finding, _ADVICE["online"])]
    if (diagnostics.get_final_metric(run, "model/action_effect") or 0) < _MIN_ONLINE_ACTION_EFFECT:
        checks.append(Check("unknown", "Actions barely change its predictions.", _ADVICE["online"]))
    if not run.report_data.get("has_only_images"):
        finding = "Its columns were not tested on held-out blocks."
        checks.append(Check("unknown", finding, _ADVICE["evidence"]))
    return Verdict(checks, max(errors))


def _select_status(has_passed: bool, has_failed: bool) -> Status:
    if has_passed:
        return "good"
    return "bad" if has_failed else "unknown"


def _find_worst(statuses: Iterable[Status]) -> Status:
    return max(statuses, key=("good", "unknown", "bad").index)


def _format_names(noun: str, names: Sequence[str]) -> str:
    listed = ", ".join(f'"{name}"' for name in names[:_MAX_LISTED_NAMES])
    remainder = f" and {len(names) - _MAX_LISTED_NAMES} more" if len(names) > _MAX_LISTED_NAMES else ""
    return f"{noun}{'s' if len(names) > 1 else ''} {listed}{remainder}"
