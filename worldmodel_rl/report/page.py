"""Writes `report.html`: a self-contained page without scripts, in which all inserted text is escaped.

The template contexts are computed here, where the type checker sees the calls. The templates only do layout.
"""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2

from worldmodel_rl.config.hparams import SETTINGS
from worldmodel_rl.core.errors import UserError
from worldmodel_rl.core.files import PathLike, atomic_write, translate_file_errors
from worldmodel_rl.report import charts, comparison, diagnostics, flowchart, forecast_charts
from worldmodel_rl.report.baseline_diagnostics import diagnose_comparison
from worldmodel_rl.report.env_diagnostics import diagnose_env
from worldmodel_rl.report.plots import format_number
from worldmodel_rl.report.stored_run import StoredRun, has_started, list_sweep_runs, read_runs
from worldmodel_rl.report.verdict import judge_model

_MODEL_FREE = diagnostics.Diagnostic(
    "unknown", "This run is model-free, so it has no world model to evaluate."
)
_REPORT_FILENAME = "report.html"
_GENERATOR_TAG = b'<meta name="generator" content="worldmodel_rl">'


def write_report(directories: PathLike | Sequence[PathLike], path: PathLike | None = None) -> Path:
    """Writes an HTML report on one run, or a comparison of several runs.

    Args:
        directories: A run or sweep directory, or a sequence of them.
        path: The output file, or an existing directory in which to write `report.html`. The default is
            `report.html` in the given directory, or in the working directory if several are given.

    Returns:
        The path of the written file.

    Raises:
        UserError: If a directory contains no run or sweep, a run's files are corrupt, or the output file
            exists and is not a report.
    """
    if isinstance(directories, str) or not isinstance(directories, Sequence):
        directories = [directories]
    input_paths = [Path(directory).expanduser().absolute() for directory in directories]
    runs = read_runs(input_paths)
    sweep_runs = [run_path for input_path in input_paths for run_path in list_sweep_runs(input_path) or ()]

    default_directory = input_paths[0] if len(input_paths) == 1 else Path()
    output_path = Path(path).expanduser() if path else default_directory / _REPORT_FILENAME
    if output_path.is_dir():
        output_path /= _REPORT_FILENAME
    with translate_file_errors(output_path, "read"):
        is_other_file = output_path.exists() and _GENERATOR_TAG not in output_path.read_bytes()[:1000]
    if is_other_file:
        raise UserError(f"{output_path} exists and is not a report. Choose another path.")

    groups = comparison.group_runs(runs)
    template = _make_template_environment().get_template("report.html")
    html = template.render(
        title=input_paths[0].name if len(input_paths) == 1 else f"{len(runs)} runs",
        runs=[_make_run_context(run) for run in runs],
        is_comparison=len(runs) > 1 or bool(sweep_runs),
        groups=groups,
        comparison_plots=comparison.make_comparison_plots(groups),
        unstarted_names=[run_path.name for run_path in sweep_runs if not has_started(run_path)],
    )
    with atomic_write(output_path) as file:
        file.write(html.encode(errors="backslashreplace"))
    return output_path


def _make_run_context(run: StoredRun) -> dict[str, Any]:
    nodes = flowchart.build_nodes(run)
    verdict = judge_model(run)
    was_model_evaluated = bool(diagnostics.get_metric_by_horizon(run, diagnostics.ERROR_METRIC_PREFIX))
    return {
        "name": run.name,
        "results": run.results,
        "data_notes": run.description.get("data_notes", []),
        "mean_return": run.mean_return,
        "diagnostics": [
            *filter(None, [diagnose_comparison(run.results)]),
            verdict.summary if verdict else _MODEL_FREE,
            diagnostics.diagnose_returns(run),
            *diagnose_env(run.results),
        ],
        "verdict": verdict,
        "band_plots": forecast_charts.make_band_plots(run),
        "step_response_plots": forecast_charts.make_step_response_plots(run),
        "learning_plots": charts.make_learning_plots(run),
        "horizon_plots": charts.make_horizon_plots(run) if was_model_evaluated else [],
        "rollouts": [
            {"frames": rollout["frames"], "plots": charts.make_rollout_plots(rollout)}
            for rollout in run.report_data.get("forecasts", [])
        ],
        "episode_plots": charts.make_episode_plots(run),
        "phase_seconds": charts.compute_phase_seconds(run),
        "has_concurrent_phases": run.settings["overlap_training"] and not run.settings["model_free"],
        "nodes": nodes,
        "mermaid_source": flowchart.format_mermaid(nodes),
        "setting_rows": [
            (name, _format_setting(value), SETTINGS[name].description if name in SETTINGS else "")
            for name, value in run.settings.items()
        ],
    }


def _make_template_environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("worldmodel_rl.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["format_number"] = lambda value: "-" if value is None else format_number(value)
    return environment


def _format_setting(value: Any) -> str:
    if value is None:
        return ""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
