"""The files `policy/wrapper_state/epoch-*.npz`: the state of the env's wrappers after each epoch's steps."""

from pathlib import Path

import numpy as np

from worldmodel_rl.core.errors import UserError
from worldmodel_rl.core.files import CORRUPT_NPZ_ERRORS, atomic_write
from worldmodel_rl.envs.gym.wrapper_state import WrapperState

_DIRECTORY_NAME = "wrapper_state"


def save_wrapper_state(run_directory: Path, epoch: int, state: WrapperState) -> None:
    """Writes `state` for the policy of `epoch`, unless it is empty."""
    if state:
        with atomic_write(run_directory / "policy" / _DIRECTORY_NAME / f"epoch-{epoch:07}.npz") as file:
            np.savez(file, allow_pickle=False, **state)


def load_wrapper_state(policy_weights_path: Path) -> WrapperState:
    """Returns the state with which the policy in `policy_weights_path` was trained. It may be empty."""
    path = policy_weights_path.parent / _DIRECTORY_NAME / policy_weights_path.name
    return _read_state(path) if path.exists() else {}


def load_latest_wrapper_state(run_directory: Path) -> WrapperState:
    """Returns the most recent state of the run, which may be from an interrupted epoch, or an empty one."""
    paths = sorted((run_directory / "policy" / _DIRECTORY_NAME).glob("epoch-*.npz"))
    return _read_state(paths[-1]) if paths else {}


def _read_state(path: Path) -> WrapperState:
    try:
        with np.load(path, allow_pickle=False) as archive:
            return dict(archive)
    except CORRUPT_NPZ_ERRORS as error:
        raise UserError(f"{path} is corrupt: {error}") from None
