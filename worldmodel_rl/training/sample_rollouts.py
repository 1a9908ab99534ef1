"""Stores the report's open-loop rollouts, which a resumed run cannot repeat once it has trained on them."""

import contextlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import tensorflow as tf

from worldmodel_rl.core.files import CORRUPT_NPZ_ERRORS, atomic_write
from worldmodel_rl.learners.model_evaluator import OpenLoopRollout
from worldmodel_rl.models.encoder import Encoder

SAMPLE_ROLLOUTS_FILENAME = "checkpoint.rollouts.npz"


def save_sample_rollouts(directory: Path, rollouts: Sequence[OpenLoopRollout], row_count: int) -> None:
    """Writes `rollouts`, whose indices refer to a replay buffer of `row_count` rows, to `directory`."""
    with atomic_write(directory / SAMPLE_ROLLOUTS_FILENAME) as file:
        np.savez_compressed(file, row_count, *tf.nest.flatten(list(rollouts)), allow_pickle=False)


def load_sample_rollouts(directory: Path, encoder: Encoder, row_count: int) -> list[OpenLoopRollout]:
    """Returns the stored rollouts, or none if they are unreadable or need more than `row_count` rows."""
    structure = OpenLoopRollout(np.empty(0), encoder.initial_state(1), np.empty(0))
    leaf_count = len(tf.nest.flatten(structure))
    with (
        contextlib.suppress(FileNotFoundError, *CORRUPT_NPZ_ERRORS),
        np.load(directory / SAMPLE_ROLLOUTS_FILENAME, allow_pickle=False) as file,
    ):
        stored_row_count, *leaves = (file[f"arr_{index}"] for index in range(len(file)))
        if stored_row_count <= row_count:
            return list(tf.nest.pack_sequence_as([structure] * (len(leaves) // leaf_count), leaves))
    return []
