"""Exogenous columns, such as weather or prices: the model reads them, and replays their real sequences."""

from collections.abc import Sequence

import numpy as np
import tensorflow as tf
from scipy import spatial

from worldmodel_rl.core import random
from worldmodel_rl.core.coding import Coding, Flat
from worldmodel_rl.replay.buffer import NO_INDEX

_CAPACITY = 65536
_MAX_CANDIDATES = 4096
_TIE_BREAKER = 1e-6  # In squared standard deviations.
_MIN_SPLICE_LENGTH = 8


class ExogenousColumns:
    """Reads and writes the exogenous columns of a `Flat`.

    Args:
        coding: The coding of the observations.
        flat_columns: The index of each exogenous column among the `reals` followed by the `choices`.

    Attributes:
        count: The number of exogenous columns.
        real_mask: [num_reals]: which continuous columns are exogenous.
        input_mask: [width]: which columns of a network input are exogenous.
    """

    def __init__(self, coding: Coding, flat_columns: Sequence[int]) -> None:
        self.count = len(flat_columns)
        self._columns = np.array(flat_columns, np.int64)
        self._real_count = coding.num_reals
        self._sources = np.full(coding.num_reals + len(coding.choice_sizes), -1)
        self._sources[self._columns] = np.arange(self.count)
        self.real_mask = self._sources[: coding.num_reals] >= 0
        self.input_mask = np.repeat(self._sources >= 0, [1] * coding.num_reals + coding.choice_sizes)

    def get_values(self, observation: Flat) -> tf.Tensor:
        """Returns [..., count] float64. A discrete value is its zero-based index."""
        if not self.count:
            return tf.convert_to_tensor(observation.reals[..., :0])
        return tf.gather(_concatenate_columns(observation), self._columns, axis=-1)

    def set_values(self, observation: Flat, values: tf.Tensor) -> Flat:
        """Returns `observation` with its exogenous columns replaced by `values` [..., count]."""
        if not self.count:
            return observation
        replacements = tf.gather(values, np.maximum(self._sources, 0), axis=-1)
        columns = tf.where(self._sources >= 0, replacements, _concatenate_columns(observation))
        choices = tf.cast(columns[..., self._real_count :], observation.choices.dtype)
        return Flat(columns[..., : self._real_count], choices)


class ExogenousSequences(tf.Module):
    """The exogenous values of the most recent real steps, each linked to the values that followed it.

    A simulated episode starts at the recorded values nearest to its own and follows the links. At the end of
    a real episode it continues after similar values of another one.
    """

    def __init__(self, column_count: int) -> None:
        capacity = _CAPACITY if column_count else 0
        self.values = tf.Variable(tf.zeros([capacity, column_count], tf.float64), trainable=False)
        self.successors = tf.Variable(tf.zeros([capacity], tf.int64), trainable=False)
        self.candidates = tf.Variable(tf.zeros([min(capacity, _MAX_CANDIDATES)], tf.int64), trainable=False)
        self.inverse_std = tf.Variable(tf.ones([column_count], tf.float64), trainable=False)

    def fit(self, values: np.ndarray, next_indices: np.ndarray) -> None:
        """Records `values` [rows, columns]. `next_indices` [rows] is each row's successor or `NO_INDEX`."""
        offset = max(0, len(values) - _CAPACITY)
        values = values[offset:]
        successors = np.where(next_indices[offset:] == NO_INDEX, NO_INDEX, next_indices[offset:] - offset)
        std = values.std(axis=0)
        inverse_std = np.divide(1, std, out=np.zeros_like(std), where=np.ptp(values, axis=0) > 0)
        rng = np.random.default_rng(0)
        candidates = rng.permutation(np.flatnonzero(successors != NO_INDEX))
        successors = _splice_episodes(values * inverse_std, successors, rng)
        padding = _CAPACITY - len(values)
        self.values.assign(np.pad(values, [(0, padding), (0, 0)]))
        self.successors.assign(np.pad(successors, (0, padding)))
        self.candidates.assign(np.resize(candidates, _MAX_CANDIDATES))
        self.inverse_std.assign(inverse_std)

    def find_rows(self, values: tf.Tensor, seed: random.Seed) -> tf.Tensor:
        """Returns the recorded row [...] nearest to `values` [..., columns]. Ties are broken at random."""
        differences = (values[..., None, :] - tf.gather(self.values, self.candidates)) * self.inverse_std
        distances = tf.reduce_sum(tf.square(tf.cast(differences, tf.float32)), axis=-1)
        offsets = random.uniform(seed, values.shape[:-1])[..., None]
        tie_breakers = tf.abs(np.linspace(0, 1, _MAX_CANDIDATES, dtype=np.float32) - offsets)
        return tf.gather(self.candidates, tf.argmin(distances + _TIE_BREAKER * tie_breakers, axis=-1))

    def get_next(self, rows: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns the rows [...] that follow `rows`, and their values [..., columns]."""
        next_rows = tf.gather(self.successors, rows)
        return next_rows, tf.gather(self.values, next_rows)


def _splice_episodes(values: np.ndarray, successors: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Gives each episode's last row the successor of the most similar row that is not near an episode's end.

    A row near the end would make the simulated episode loop over the same few steps.
    """
    remaining_lengths = np.zeros(len(values), np.int64)
    rows = successors
    for _ in range(_MIN_SPLICE_LENGTH):
        remaining_lengths += rows != NO_INDEX
        rows = np.where(rows == NO_INDEX, NO_INDEX, successors[rows])
    targets = rng.permutation(np.flatnonzero(remaining_lengths == remaining_lengths.max()))
    ends = np.flatnonzero(successors == NO_INDEX)
    _, nearest = spatial.KDTree(values[targets]).query(values[ends])
    spliced = successors.copy()
    spliced[ends] = np.maximum(successors[targets[nearest]], 0)
    return spliced


def _concatenate_columns(observation: Flat) -> tf.Tensor:
    return tf.concat([observation.reals, tf.cast(observation.choices, tf.float64)], axis=-1)
