"""Conversion between the values of a space and the flat tensors that networks consume and produce."""

import itertools
import math
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
from gymnasium import Space
from gymnasium.spaces import Box

from worldmodel_rl.core import random, spaces
from worldmodel_rl.core.nests import Nest

# An unbounded action is sinh(raw action), which this limit keeps below about 1.6 million.
_MAX_RAW_ACTION = 15.0


def make_space_spec(space: Space[Any]) -> Nest:
    """Returns the nest of `tf.TensorSpec` for one unbatched value of `space`."""
    return spaces.map_leaves(lambda leaf: tf.TensorSpec(leaf.shape, tf.as_dtype(leaf.dtype)), space)


def asinh(values: tf.Tensor) -> tf.Tensor:
    """Computes the inverse hyperbolic sine of `values` with ops that TFLite supports."""
    magnitude = tf.minimum(tf.abs(values), 1e18)
    return tf.sign(values) * tf.math.log(magnitude + tf.sqrt(magnitude * magnitude + 1))


class Flat(NamedTuple):
    """A batch of values of any space, split into continuous and discrete columns.

    Attributes:
        reals: The continuous columns, [batch, num_reals]. There may be none.
        choices: The discrete columns as zero-based int32 indices, [batch, num_choices]. There may be none.
    """

    reals: tf.Tensor
    choices: tf.Tensor


class Coding:
    """Flattens the values of a space in leaf order. Continuous columns are float64, in their original units.

    Args:
        space: A supported Gymnasium space, which may be nested.

    Attributes:
        low: The lower bound of each continuous column, [num_reals].
        high: The upper bound of each continuous column, [num_reals].
        is_integer: Whether each continuous column belongs to an integer Box, [num_reals].
        choice_sizes: The number of values of each discrete column.
        num_reals: The number of continuous columns.
        num_logits: The sum of `choice_sizes`.
        width: The size of a network input, `num_reals + num_logits`.
    """

    def __init__(self, space: Space[Any]) -> None:
        self.space = space
        self._leaves = list(spaces.get_leaves(space).values())
        boxes = [leaf for leaf in self._leaves if isinstance(leaf, Box)]
        self.low = np.concatenate([[], *(box.low.ravel() for box in boxes)])
        self.high = np.concatenate([[], *(box.high.ravel() for box in boxes)])
        dtype_ranges = np.array([spaces.get_dtype_range(box.dtype) for box in boxes], np.float64)
        self._dtype_range = np.repeat(dtype_ranges.reshape(-1, 2), [box.low.size for box in boxes], axis=0).T
        is_integer_box = [box.low.dtype.kind != "f" for box in boxes]
        self.is_integer = np.repeat(is_integer_box, [box.low.size for box in boxes]) == 1
        ranges = [spaces.get_discrete_ranges(leaf) for leaf in self._leaves]
        self._starts = np.concatenate([starts for starts, _ in ranges])
        self.choice_sizes: list[int] = np.concatenate([sizes for _, sizes in ranges]).tolist()
        self.num_reals = len(self.low)
        self.num_logits = sum(self.choice_sizes)
        self.width = self.num_reals + self.num_logits
        # Adjacent discrete columns of equal size are processed as one tensor: (column count, size).
        self._groups = [(len(list(columns)), size) for size, columns in itertools.groupby(self.choice_sizes)]

    def flatten(self, value: Nest) -> Flat:
        """Returns `value`, a batch of values of the space, as continuous and discrete columns."""
        leaf_values = spaces.flatten_value(self.space, value)
        batch_size = tf.shape(leaf_values[0])[0]
        continuous = [tf.zeros([batch_size, 0], tf.float64)]
        discrete = [tf.zeros([batch_size, 0], tf.int64)]
        for leaf, leaf_value in zip(self._leaves, leaf_values, strict=True):
            columns = continuous if isinstance(leaf, Box) else discrete
            shape = [batch_size, math.prod(leaf.shape or ())]
            columns.append(tf.reshape(tf.cast(leaf_value, columns[0].dtype), shape))
        return Flat(tf.concat(continuous, 1), tf.cast(tf.concat(discrete, 1) - self._starts, tf.int32))

    def unflatten(self, flat: Flat, *, clip_to_bounds: bool = True) -> Nest:
        """Returns `flat` as a batch of values of the space, rounded and clipped to its bounds.

        Without `clip_to_bounds`, values are clipped only to the range of their dtype.
        """
        low, high = (self.low, self.high) if clip_to_bounds else self._dtype_range
        remaining_columns = {
            "continuous": tf.maximum(tf.minimum(self.round_integer_columns(flat.reals), high), low),
            "discrete": tf.cast(flat.choices, tf.int64) + self._starts,
        }

        def pop_leaf_value(leaf: Space[Any]) -> tf.Tensor:
            column_type = "continuous" if isinstance(leaf, Box) else "discrete"
            spec = make_space_spec(leaf)
            column_count = spec.shape.num_elements()
            columns = remaining_columns[column_type][:, :column_count]
            remaining_columns[column_type] = remaining_columns[column_type][:, column_count:]
            return tf.reshape(tf.cast(columns, spec.dtype), [-1, *spec.shape])

        return spaces.map_leaves(pop_leaf_value, self.space)

    def round_integer_columns(self, reals: tf.Tensor) -> tf.Tensor:
        """Rounds the columns of `reals` [..., num_reals] that belong to an integer Box."""
        return tf.where(self.is_integer, tf.round(reals), reals) if self.is_integer.any() else reals

    def make_network_input(self, reals: tf.Tensor, choices: tf.Tensor) -> tf.Tensor:
        """Concatenates `reals`, already scaled, and the one-hot vectors of `choices` into [..., width]."""
        return tf.concat([reals, *map(_merge_last_axes, self._encode_one_hot(choices))], axis=-1)

    def get_leaf_columns(self, path: str) -> np.ndarray:
        """Returns the column indices of the leaf at `path` in the output of `make_network_input`."""
        leaves = spaces.get_leaves(self.space)
        continuous_counts = [leaf.low.size if isinstance(leaf, Box) else 0 for leaf in leaves.values()]
        column_counts = [*continuous_counts, *map(spaces.count_logits, leaves.values())]
        return np.flatnonzero(np.repeat([*leaves, *leaves], column_counts) == path)

    def split_logits(self, logits: tf.Tensor) -> list[tf.Tensor]:
        """Splits `logits` [..., num_logits] into one [..., columns, size] per group of equal-size columns."""
        tensors = tf.split(logits, [*map(math.prod, self._groups)], axis=-1) if self._groups else []
        return [
            tf.reshape(tensor, [*tensor.shape[:-1], *group])
            for tensor, group in zip(tensors, self._groups, strict=True)
        ]

    def compute_probabilities(self, logits: tf.Tensor) -> tf.Tensor:
        """Applies a softmax to `logits` [..., num_logits] separately for each discrete column."""
        probabilities = (_merge_last_axes(tf.nn.softmax(group)) for group in self.split_logits(logits))
        return tf.concat([logits[..., :0], *probabilities], axis=-1)

    def compute_log_prob(self, logits: tf.Tensor, choices: tf.Tensor) -> tf.Tensor:
        """Returns the joint log-probability [...] of `choices`, whose leading axes broadcast to `logits`."""
        log_prob = tf.zeros(tf.shape(logits)[:-1])
        for group, one_hot in zip(self.split_logits(logits), self._encode_one_hot(choices), strict=True):
            log_prob += tf.reduce_sum(tf.nn.log_softmax(group) * one_hot, [-2, -1])
        return log_prob

    def sample_choices(self, seed: random.Seed, logits: tf.Tensor) -> tf.Tensor:
        """Samples indices [..., num_choices] from `logits` [..., num_logits]."""
        groups = enumerate(self.split_logits(logits))
        samples = [random.categorical(random.fold_in(seed, index), group) for index, group in groups]
        return tf.concat([tf.zeros([*logits.shape[:-1], 0], tf.int32), *samples], axis=-1)

    def argmax_choices(self, logits: tf.Tensor) -> tf.Tensor:
        """Returns the most probable indices [..., num_choices] under `logits` [..., num_logits]."""
        modes = [tf.argmax(group, axis=-1, output_type=tf.int32) for group in self.split_logits(logits)]
        return tf.concat([tf.zeros([*logits.shape[:-1], 0], tf.int32), *modes], axis=-1)

    def get_logit_names(self) -> list[str]:
        """Returns a display name for each logit, such as "2" or "gear/1 = 0"."""
        names = []
        for path, leaf in spaces.get_leaves(self.space).items():
            starts, sizes = spaces.get_discrete_ranges(leaf)
            for index, (start, size) in enumerate(zip(starts, sizes, strict=True)):
                column_name = (f"{path}/{index}" if len(sizes) > 1 else path).removeprefix("/")
                prefix = f"{column_name} = " if column_name else ""
                names += [f"{prefix}{value}" for value in range(start, start + size)]
        return names

    def _encode_one_hot(self, choices: tf.Tensor) -> list[tf.Tensor]:
        tensors = tf.split(choices, [count for count, _ in self._groups], axis=-1) if self._groups else []
        return [tf.one_hot(tensor, size) for tensor, (_, size) in zip(tensors, self._groups, strict=True)]


def _merge_last_axes(group: tf.Tensor) -> tf.Tensor:
    return tf.reshape(group, tf.concat([tf.shape(group)[:-2], [math.prod(group.shape[-2:])]], 0))


class ActionCoding(Coding):
    """Maps float32 raw actions, which have a common scale, to the actions of a space.

    A bounded range corresponds to raw actions from -1 to 1. An unbounded range grows exponentially with the
    raw action, so that a policy initialized near zero can reach an action of any magnitude. The finite bound
    of a half-bounded range is at a raw action of magnitude about 1.

    Attributes:
        is_unbounded: Whether each continuous column lacks a bound, [num_reals].
        exploration_bound: The largest magnitude of a random raw action in each column, [num_reals].
    """

    def __init__(self, space: Space[Any]) -> None:
        super().__init__(space)
        has_low = self.low > -spaces.MAX_FINITE_BOUND
        has_high = self.high < spaces.MAX_FINITE_BOUND
        low = np.where(has_low, self.low, 0.0)
        high = np.where(has_high, self.high, 0.0)
        self.is_unbounded = ~(has_low & has_high)
        unbounded_center = low + high + 1.0 * has_low - 1.0 * has_high
        self._center = np.where(self.is_unbounded, unbounded_center, (low + high) / 2)
        self._scale = np.where(self.is_unbounded | (low == high), 1.0, (high - low) / 2)
        self.exploration_bound = np.where(self.is_unbounded, 3.0, 1.2).astype(np.float32)

    def to_action(self, raw_action: Flat) -> Nest:
        """Converts a batch `raw_action` of any magnitude to actions inside the space."""
        reals = tf.cast(tf.clip_by_value(raw_action.reals, -_MAX_RAW_ACTION, _MAX_RAW_ACTION), tf.float64)
        if self.is_unbounded.any():
            reals = tf.where(self.is_unbounded, (tf.exp(reals) - tf.exp(-reals)) / 2, reals)
        return self.unflatten(Flat(self._center + self._scale * reals, raw_action.choices))

    def to_features(self, action: Nest) -> tf.Tensor:
        """Converts a batch `action` to a float32 network input [batch, width]."""
        reals, choices = self.flatten(action)
        reals = (reals - self._center) / self._scale
        if self.is_unbounded.any():
            reals = tf.where(self.is_unbounded, asinh(reals), reals)
        return self.make_network_input(tf.cast(reals, tf.float32), choices)
