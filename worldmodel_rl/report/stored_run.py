"""Reads the JSON files of runs and sweeps, in any format version."""

import dataclasses
import functools
import os
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from worldmodel_rl.config.confidential import redact_settings
from worldmodel_rl.config.specs import to_json
from worldmodel_rl.config.stored_settings import decode_settings
from worldmodel_rl.core.errors import UserError
from worldmodel_rl.core.files import PathLike, read_json
from worldmodel_rl.runs.migrations.settings import fill_missing_settings
from worldmodel_rl.stats import run_files
from worldmodel_rl.stats.metrics import Metrics
from worldmodel_rl.stats.metrics_file import read_epochs


@dataclasses.dataclass(frozen=True)
class StoredRun:
    """The contents of a run's JSON files.

    Attributes:
        name: The run's label in the report.
        description: The contents of `run.json`.
        epochs: The metrics of each epoch.
        results: The contents of `results.json`. Empty for an incomplete run.
        report_data: The contents of `exhibits.json`. Empty for an incomplete run.
    """

    name: str
    description: dict[str, Any]
    epochs: list[Metrics]
    results: dict[str, Any]
    report_data: dict[str, Any]

    @functools.cached_property
    def settings(self) -> dict[str, Any]:
        """The settings by flat name, including later additions, without the values of users' keywords."""
        settings = decode_settings(fill_missing_settings(self.description["hparams"]))
        return {name: to_json(value) for name, value in redact_settings(settings).items()}

    @property
    def is_model_only(self) -> bool:
        """Whether the run only fits a model to a log. See `RunSpec.is_model_only`."""
        trains_in_simulator = self.description.get("has_rewards", True) and self.settings["ppo_epochs_num"]
        return not (self.settings["num_real_env_frames"] or trains_in_simulator)

    @property
    def eval_returns(self) -> list[float]:
        """The episode returns of the final evaluation."""
        return list(self.results.get("eval_returns", []))

    @property
    def mean_return(self) -> float | None:
        """The mean of `eval_returns`, or None if the run was not evaluated."""
        return statistics.fmean(self.eval_returns) if self.eval_returns else None

    def get_curve(self, metric_key: str) -> tuple[list[float], list[float]]:
        """Returns the step counts (real plus logged) and the values of the epochs that have `metric_key`."""
        epochs = [epoch for epoch in self.epochs if metric_key in epoch]
        steps = [epoch["real_steps"] + epoch.get("logged_steps", 0) for epoch in epochs]
        return steps, [epoch[metric_key] for epoch in epochs]


def list_sweep_runs(directory: Path) -> list[Path] | None:
    """Returns the run directories of a sweep, started or not, or None if `directory` is not a sweep."""
    sweep_path = directory / run_files.SWEEP_FILENAME
    if not sweep_path.is_file():
        return None
    run_names = read_json(sweep_path)["cells"]
    for name in run_names:
        if name == ".." or Path(name).name != name:
            raise UserError(f"{sweep_path} lists the run {name!r}, which is not a directory of the sweep.")
    return [directory / name for name in run_names]


def has_started(run_directory: Path) -> bool:
    """Returns whether `run_directory` contains a `run.json`."""
    return (run_directory / run_files.RUN_SPEC_FILENAME).exists()


def read_runs(directories: Sequence[PathLike]) -> list[StoredRun]:
    """Reads the runs in `directories`, expanding each sweep into its started runs.

    Each run is named by its path relative to the common parent directory.
    """
    paths: list[Path] = []
    for directory in directories:
        path = Path(directory).expanduser().resolve()
        sweep_runs = list_sweep_runs(path)
        paths += [path] if sweep_runs is None else filter(has_started, sweep_runs)
    common_parent = os.path.commonpath([path.parent for path in paths]) if paths else ""
    return [_read_run(path, str(path.relative_to(common_parent))) for path in dict.fromkeys(paths)]


def _read_run(directory: Path, name: str) -> StoredRun:
    description = read_json(run_files.find_run_spec_file(directory))
    results = run_files.read_results(directory)
    report_data = read_json(directory / run_files.REPORT_DATA_FILENAME) if results else {}
    return StoredRun(name, description, read_epochs(directory), results or {}, report_data)
