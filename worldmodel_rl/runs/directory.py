"""The run directory: its paths, its completion status and its write lock."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from worldmodel_rl.config.hparams import MODEL_ARCHITECTURE_SETTINGS
from worldmodel_rl.core.errors import MissingCheckpointError, UserError
from worldmodel_rl.core.files import (
    PathLike,
    check_directory_is_unused,
    lock_directory,
    read_json,
    write_json,
)
from worldmodel_rl.runs.bundles import ModelBundle
from worldmodel_rl.runs.differences import find_differences, format_differences
from worldmodel_rl.runs.migrations.settings import get_missing_settings
from worldmodel_rl.runs.run_spec import SPACE_FIELDS, RunSpec
from worldmodel_rl.stats import run_files
from worldmodel_rl.stats.event_log import EventLog

_MODEL_DIRECTORY_NAME = "world_model"


class RunDirectory:
    """The files of one run."""

    def __init__(self, path: PathLike) -> None:
        self.path = Path(path).expanduser().absolute()
        self.data_directory = self.path / "data"
        self.tensorboard_directory = self.path / "eval_metrics"
        self.events = EventLog(self.path / "events")
        self._run_spec_path = self.path / run_files.RUN_SPEC_FILENAME

    @property
    def has_run(self) -> bool:
        """Whether a run has been started in this directory."""
        return self._run_spec_path.exists()

    def load_run_spec(self) -> RunSpec:
        """Loads the spec of the stored run, and raises `UserError` if there is none."""
        return RunSpec.load(run_files.find_run_spec_file(self.path))

    def read_legacy_settings(self) -> dict[str, Any]:
        """Returns the value in effect of each setting that did not exist when this run was stored."""
        return get_missing_settings(read_json(self._run_spec_path)["hparams"]) if self.has_run else {}

    @contextlib.contextmanager
    def acquire(self, run_spec: RunSpec, *, further: bool = False) -> Iterator[None]:
        """Starts or resumes the run `run_spec`, and locks the directory against other processes.

        With `further`, `run_spec` comes from `resolve_continued_run`, and may have a larger budget.
        """
        if not self.has_run:
            check_directory_is_unused(self.path, "run", [_MODEL_DIRECTORY_NAME])
            self._validate_pretrained_model(run_spec)
        with lock_directory(self.path, "training"):
            if not self.has_run or (further and self._is_extended(run_spec)):
                run_spec.save(self._run_spec_path)
            elif not further:
                self._validate_matches_stored_run(run_spec)
            yield

    def find_model_weights(self, *, required: bool) -> Path | None:
        """Returns the weights file in `world_model/`, or None if it is absent and not `required`.

        Before a run's first epoch, that is a pretrained model that the user copied into the directory.
        """
        try:
            _, weights_path = ModelBundle.locate(self.path)
        except MissingCheckpointError:
            if required:
                raise
            return None
        return weights_path

    def read_results(self) -> dict[str, Any] | None:
        """Returns the content of `results.json`, or None if the run is not finished."""
        return run_files.read_results(self.path)

    def write_report_data(self, report_data: dict[str, Any]) -> None:
        """Stores the sample rollouts and policy outputs that the report shows."""
        write_json(self.path / run_files.REPORT_DATA_FILENAME, report_data)

    def write_results(self, results: dict[str, Any]) -> None:
        """Writes `results.json`, which marks the run as finished."""
        write_json(self.path / run_files.RESULTS_FILENAME, results)

    def _is_extended(self, run_spec: RunSpec) -> bool:
        return self._is_budget_changed(run_spec) or run_spec.added_logs != self.load_run_spec().added_logs

    def _is_budget_changed(self, run_spec: RunSpec) -> bool:
        return run_spec.hparams.num_real_env_frames != self.load_run_spec().hparams.num_real_env_frames

    def _validate_matches_stored_run(self, run_spec: RunSpec) -> None:
        if differences := find_differences(self.load_run_spec(), run_spec):
            message = (
                f"{self.path} contains a run with different settings: {format_differences(differences)}. "
                "Pass the original settings, or choose another output directory."
            )
            if self._is_budget_changed(run_spec):
                message += " To increase num_real_env_frames, add --further."
            raise UserError(message)

    def _validate_pretrained_model(self, run_spec: RunSpec) -> None:
        model_directory = self.path / _MODEL_DIRECTORY_NAME
        if model_directory.exists():
            model_spec, _ = ModelBundle.locate(self.path)
            conflicts = [
                difference
                for difference in find_differences(model_spec, run_spec)
                if difference.name in MODEL_ARCHITECTURE_SETTINGS or difference.name in SPACE_FIELDS
            ]
            if conflicts:
                raise UserError(
                    f"The model in {model_directory} is incompatible with the run: "
                    f"{format_differences(conflicts)}."
                )
        elif not (run_spec.hparams.model_free or run_spec.hparams.model.train_steps):
            raise UserError(
                f"model_train_steps=0 requires a trained {_MODEL_DIRECTORY_NAME}/ directory in {self.path}."
            )
