"""The JSON files of a run, which can be read without importing TensorFlow."""

from pathlib import Path
from typing import Any

from worldmodel_rl.core.errors import UserError
from worldmodel_rl.core.files import read_json

RUN_SPEC_FILENAME = "run.json"
RESULTS_FILENAME = "results.json"
REPORT_DATA_FILENAME = "exhibits.json"
SWEEP_FILENAME = "sweep.json"


def find_run_spec_file(directory: Path) -> Path:
    """Returns the path of `run.json` in `directory`, or raises `UserError` if there is none."""
    path = directory / RUN_SPEC_FILENAME
    if not path.is_file():
        reason = f"it has no {RUN_SPEC_FILENAME}" if directory.is_dir() else "there is no such directory"
        raise UserError(f"No run in {str(directory)!r}: {reason}.")
    return path


def read_results(directory: Path) -> dict[str, Any] | None:
    """Returns the results of the run in `directory`, or None if some of its budget or logs remain."""
    if not (directory / RESULTS_FILENAME).exists():
        return None
    results = read_json(directory / RESULTS_FILENAME)
    run_spec = read_json(find_run_spec_file(directory))
    has_pending_log = run_spec.get("added_logs") and results["logged_steps"] != run_spec["logged_steps"]
    has_pending_budget = results["budget"] != run_spec["hparams"]["num_real_env_frames"]
    return None if has_pending_log or has_pending_budget else results
