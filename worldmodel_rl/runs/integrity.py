"""Checks that a run or a dataset continues with all of its steps, and in the env that produced them."""

import logging
from pathlib import Path

from worldmodel_rl.core.errors import FileAccessError, UserError
from worldmodel_rl.core.files import read_json, write_json
from worldmodel_rl.replay.buffer import ReplayBuffer
from worldmodel_rl.replay.step_log import LOG_FILENAME
from worldmodel_rl.stats.metrics_file import read_epochs

_ENV_FILENAME = "env.json"
_LOST_STEPS_FILENAME = "lost_steps.json"

_logger = logging.getLogger(__name__)


def check_env_identity(data_directory: Path, identity: dict[str, str | None]) -> None:
    """Raises `UserError` if the steps in `data_directory` come from an env other than `identity`."""
    path = data_directory / _ENV_FILENAME
    step_paths = [*data_directory.glob(LOG_FILENAME), *data_directory.glob("part-*")]
    if not (path.exists() and any(step_path.stat().st_size for step_path in step_paths)):
        return
    for key, stored_value in read_json(path).items():
        if stored_value and identity.get(key) not in (None, stored_value):
            raise UserError(
                f"The stored steps come from an env with the {key} {stored_value}, not {identity[key]}. Pass "
                f"the original env or choose another output directory. To mix steps of both, delete {path}."
            )


def save_env_identity(data_directory: Path, identity: dict[str, str | None]) -> None:
    """Stores the `identity` that `check_env_identity` expects."""
    write_json(data_directory / _ENV_FILENAME, identity)


def check_step_log_exists(data_directory: Path) -> None:
    """Raises `FileAccessError` if the run has completed an epoch and its step log is missing."""
    log_path = data_directory / LOG_FILENAME
    if not log_path.exists() and read_epochs(data_directory.parent):
        raise FileAccessError(
            f"{log_path} is missing. Restore it, or create an empty file to continue without its steps."
        )


def account_for_lost_steps(replay: ReplayBuffer, data_directory: Path, committed_step_count: int) -> None:
    """Adds the steps that `replay` lacks to its `num_steps`, so that the budget does not pay for them twice.

    `committed_step_count` is the number of steps at the end of the last completed epoch.
    """
    path = data_directory / _LOST_STEPS_FILENAME
    stored_count = replay.num_steps
    known_count = read_json(path)["lost_steps"] if path.exists() else 0
    lost_count = max(known_count, committed_step_count - stored_count)
    if lost_count > known_count:
        write_json(path, {"lost_steps": lost_count})
    if lost_count:
        _logger.warning(
            "%s lacks %d steps of completed epochs. They count toward the budget, and training continues "
            "with the %d stored steps. If you restore the log, delete %s.",
            data_directory / LOG_FILENAME,
            lost_count,
            stored_count,
            path,
        )
    replay.num_steps += lost_count
