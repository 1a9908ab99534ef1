"""`world_model/calibration.json`: the factors on the spread of a model's forecasts."""

import hashlib
from pathlib import Path

import numpy as np

from worldmodel_rl.core.files import read_json, write_json

_FILENAME = "calibration.json"


def save_spread_factors(weights_path: Path, factors: np.ndarray) -> None:
    """Stores `factors` [horizon, columns] beside `weights_path`, the model that they were fitted to."""
    content = {"weights_digest": _compute_digest(weights_path), "spread_factors": factors.tolist()}
    write_json(weights_path.with_name(_FILENAME), content)


def load_spread_factors(weights_path: Path) -> np.ndarray | None:
    """Returns the stored factors, or None if there are none or the weights have changed since."""
    path = weights_path.with_name(_FILENAME)
    content = read_json(path) if path.exists() else {}
    if content.get("weights_digest") != _compute_digest(weights_path):
        return None
    return np.array(content["spread_factors"])


def _compute_digest(weights_path: Path) -> str:
    return hashlib.sha256(weights_path.read_bytes()).hexdigest()
