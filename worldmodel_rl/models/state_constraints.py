"""Evaluates `Constraints` on the states of a vector encoder, in the graph."""

import numpy as np
import tensorflow as tf

from worldmodel_rl.core.constraints import Constraints
from worldmodel_rl.core.errors import UserError
from worldmodel_rl.core.nests import Nest
from worldmodel_rl.models.encoder import Encoder
from worldmodel_rl.models.vector_encoder import VectorEncoder

_MARGIN_STDS = 0.25
_MAX_MARGIN_FRACTION = 0.1  # Of the distance between two limits.
_MIN_RELATIVE_SCALE = 1e-4  # Of the limit's magnitude, for a column that has been constant.
_PENALTY_AT_LIMIT = 4.0
_MAX_PENALTY = 64.0


class StateConstraints:
    """Measures how far the constrained columns are from their limits. Values are float64, in the env's units.

    Attributes:
        encoder: The encoder whose states are read.
        columns: The index of each constrained column among the `reals` of an encoded observation.
        low: [columns]: the lower limits.
        high: [columns]: the upper limits.

    Raises:
        UserError: If `encoder` does not keep the constrained columns.
    """

    def __init__(self, constraints: Constraints, encoder: Encoder) -> None:
        if not isinstance(encoder, VectorEncoder):
            raise UserError(f"constraints requires a VectorEncoder, got {type(encoder).__name__}.")
        self.encoder = encoder
        self.columns = encoder.find_flat_columns(constraints.columns)
        self.low = constraints.low
        self.high = constraints.high
        magnitudes = np.abs(np.where(np.isfinite(self.low), self.low, self.high))
        self._min_scale = _MIN_RELATIVE_SCALE * np.where(magnitudes > 0, magnitudes, _MIN_RELATIVE_SCALE)

    def get_values(self, state: Nest) -> tf.Tensor:
        """Returns the constrained columns [..., columns] of the latest observation in `state`."""
        return self.select_columns(self.encoder.get_latest_observation(state).reals)

    def select_columns(self, reals: tf.Tensor) -> tf.Tensor:
        """Returns the constrained columns [..., columns] of `reals` [..., num_reals]."""
        return tf.gather(reals, self.columns, axis=-1)

    def compute_headroom(self, values: tf.Tensor) -> tf.Tensor:
        """Returns the distance [..., columns] from `values` to the nearer limit, negative beyond it."""
        return tf.minimum(values - self.low, self.high - values)

    def compute_margins(self) -> tf.Tensor:
        """Returns the width [columns] of the penalized zone inside each limit."""
        std = tf.maximum(tf.gather(self.encoder.normalizer.std, self.columns), self._min_scale)
        return tf.minimum(_MARGIN_STDS * std, _MAX_MARGIN_FRACTION * (self.high - self.low))

    def compute_penalty(self, values: tf.Tensor) -> tf.Tensor:
        """Returns the float32 penalty [...] of `values` [..., columns], in reward standard deviations.

        It is 0 up to the margin, and grows linearly from there.
        """
        depth = tf.nn.relu(1 - self.compute_headroom(values) / self.compute_margins())
        return tf.cast(tf.reduce_sum(tf.minimum(_PENALTY_AT_LIMIT * depth, _MAX_PENALTY), -1), tf.float32)
