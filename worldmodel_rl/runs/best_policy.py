"""Selects the best epoch's policy by the returns measured during training, never by the final evaluation."""

from collections.abc import Sequence
from pathlib import Path

from worldmodel_rl.core.errors import MissingCheckpointError, make_unknown_name_error
from worldmodel_rl.core.files import read_json, write_json
from worldmodel_rl.stats.metrics import Metrics
from worldmodel_rl.stats.run_files import RESULTS_FILENAME

POLICY_SELECTIONS = ("last", "best")
_BEST_EPOCH_FILENAME = "best.json"


def find_best_epoch(epoch_metrics: Sequence[Metrics], *, model_free: bool) -> tuple[int, str | None]:
    """Returns the best epoch and the key of the metric that selected it.

    The most reliable available metric decides, and the later epoch wins a tie. Without any return metric,
    the result is the last epoch and None.
    """
    # A model-based epoch collects its real steps before it trains, so they measure the previous policy.
    collection_lag = 0 if model_free else 1
    for key, lag in (("eval/return", 0), ("test/return", collection_lag), ("real/return", collection_lag)):
        scores = [
            (metrics[key], int(metrics["epoch"]) - lag)
            for metrics in epoch_metrics
            if key in metrics and metrics["epoch"] > lag
        ]
        if scores:
            return max(scores)[1], key
    return int(epoch_metrics[-1]["epoch"]), None


def write_best_epoch(run_directory: Path, epoch_metrics: Sequence[Metrics], *, model_free: bool) -> None:
    """Writes the result of `find_best_epoch` to `policy/` in `run_directory`."""
    epoch, metric_key = find_best_epoch(epoch_metrics, model_free=model_free)
    content = {"epoch": epoch, "by": metric_key, "epochs": int(epoch_metrics[-1]["epoch"])}
    write_json(run_directory / "policy" / _BEST_EPOCH_FILENAME, content)


def select_policy_epoch(weights_paths: dict[int, Path], selection: str) -> int:
    """Returns the epoch in `weights_paths` that `selection`, "last" or "best", refers to."""
    if selection not in POLICY_SELECTIONS:
        raise make_unknown_name_error("policy", str(selection), POLICY_SELECTIONS)
    last_epoch = max(weights_paths)
    directory = weights_paths[last_epoch].parent
    if selection == "last":
        if (completed_epochs := _read_completed_epochs(directory)) > last_epoch:
            raise MissingCheckpointError(
                f"The last policy, of epoch {completed_epochs}, is missing from {directory}. Restore it, or "
                "select the policy 'best'."
            )
        return last_epoch
    best_epoch = int(read_json(directory / _BEST_EPOCH_FILENAME)["epoch"])
    if best_epoch not in weights_paths:
        raise MissingCheckpointError(f"The best policy, of epoch {best_epoch}, is missing from {directory}.")
    return best_epoch


def _read_completed_epochs(policy_directory: Path) -> int:
    """Returns the recorded epoch count, or 0. In format 1, only the run's `results.json` has it."""
    paths = [policy_directory / _BEST_EPOCH_FILENAME]
    if policy_directory.name == "policy":
        paths.append(policy_directory.parent / RESULTS_FILENAME)
    return max((int(read_json(path).get("epochs", 0)) for path in paths if path.exists()), default=0)
