"""Samples open-loop rollouts of a world model, of any length, with one compiled loop."""

import math
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
from gymnasium import Space
from gymnasium.spaces import Box

from worldmodel_rl.core import nests, random, spaces
from worldmodel_rl.core.nests import Nest
from worldmodel_rl.models.ensemble import Ensemble
from worldmodel_rl.models.history.encoder import HistoryEncoder
from worldmodel_rl.models.world_model import WorldModel
from worldmodel_rl.runs.run_spec import RunSpec

CHUNK_LENGTH = 32
GROUP_SIZE = 32  # Each member's part of the batch is a multiple of this.
_MIN_BATCH_SIZE = 256


class ScalarColumns:
    """The columns of a space that do not belong to an image.

    Args:
        space: The space.
        all_names: The name of each column of `space`, including those of images.
        image_paths: The paths of the leaves that are images.

    Attributes:
        indices: The index of each column among all columns of `space`.
        names: The name of each column.
        low: The lowest value of each column.
        high: The highest value of each column.
        is_discrete: Whether each column is categorical, that is, not part of a `Box`.
        is_integer: Whether each column takes only integer values.
    """

    def __init__(self, space: Space[Any], all_names: list[str], image_paths: Collection[str] = ()) -> None:
        self._space = space
        leaves = list(spaces.get_leaves(space).values())
        self._is_scalar_leaf = [path not in image_paths for path in spaces.get_leaves(space)]
        sizes = [math.prod(leaf.shape or ()) for leaf in leaves]
        self.indices = np.flatnonzero(np.repeat(self._is_scalar_leaf, sizes))
        self.names = [all_names[index] for index in self.indices]
        self.low, self.high = np.concatenate([_get_bounds(leaf) for leaf in leaves], axis=1)[:, self.indices]
        self.is_discrete = np.repeat([not isinstance(leaf, Box) for leaf in leaves], sizes)[self.indices]
        self.is_integer = np.repeat([np.dtype(leaf.dtype).kind != "f" for leaf in leaves], sizes)[
            self.indices
        ]

    def flatten(self, values: Nest) -> tf.Tensor:
        """Converts a batch of `values` of the space to float64 [batch, columns]."""
        leaves = spaces.flatten_value(self._space, values)
        batch_size = leaves[0].shape[0]
        scalar_leaves = [
            tf.reshape(tf.cast(leaf, tf.float64), [batch_size, math.prod(leaf.shape[1:])])
            for leaf, is_scalar in zip(leaves, self._is_scalar_leaf, strict=True)
            if is_scalar
        ]
        return tf.concat([tf.zeros([batch_size, 0], tf.float64), *scalar_leaves], axis=1)


class RolloutSamples(NamedTuple):
    """Consecutive steps of a batch of rollouts. A rollout continues after it has terminated."""

    columns: np.ndarray  # [time, batch, columns]
    rewards: np.ndarray  # [time, batch]
    terminated: np.ndarray  # [time, batch]


class RolloutSampler:
    """Runs a fixed-size batch of rollouts in chunks of `CHUNK_LENGTH` steps, all with the same graph.

    Attributes:
        columns: The observation columns that are sampled.
        exogenous_indices: The index in `columns` of each exogenous column, in the order of the setting.
        member_count: The batch consists of this many equal, contiguous parts, one for each ensemble member.
        batch_size: The number of rollouts.
    """

    def __init__(self, run_spec: RunSpec, model: WorldModel) -> None:
        self._model = model
        self.columns = ScalarColumns(
            run_spec.observation_space, run_spec.observation_column_names, _get_image_paths(run_spec)
        )
        self.exogenous_indices = np.searchsorted(self.columns.indices, run_spec.exogenous_columns)
        self.member_count = model.members if isinstance(model, Ensemble) else 1
        multiple = self.member_count * GROUP_SIZE
        self.batch_size = multiple * math.ceil(_MIN_BATCH_SIZE / multiple)
        # A custom model's `decode` need not support XLA.
        use_xla = model.use_xla and run_spec.hparams.world_model is None
        self._compiled_chunk = nests.make_tf_function(self._sample_chunk, xla=use_xla)

    def iterate_chunks(
        self, states: Nest, actions: Nest, exogenous: np.ndarray | None, seed: random.Seed
    ) -> Iterator[RolloutSamples]:
        """Yields the rollouts, at most `CHUNK_LENGTH` steps at a time.

        Args:
            states: The encoder states [batch_size, ...] to start from.
            actions: Values of the action space, [time, batch_size, ...].
            exogenous: [time, batch_size, exogenous columns]: the values that follow each action. If it is
                None, the model replays recorded sequences.
            seed: The same seed gives the same noise, whatever the actions and the number of steps.
        """
        length = len(tf.nest.flatten(actions)[0])
        has_exogenous = np.full(self.batch_size, exogenous is not None)
        if exogenous is None:
            exogenous = np.broadcast_to(0.0, [length, self.batch_size, len(self.exogenous_indices)])
        # The encoder holds a discrete value as its zero-based index.
        offsets = np.where(self.columns.is_discrete, self.columns.low, 0)[self.exogenous_indices]
        for start in range(0, length, CHUNK_LENGTH):
            steps = np.minimum(np.arange(start, start + CHUNK_LENGTH), length - 1)
            inputs = (
                nests.index(actions, steps),
                exogenous[steps] - offsets,
                start + np.arange(CHUNK_LENGTH),
            )
            arguments = tf.nest.map_structure(tf.convert_to_tensor, (states, inputs, has_exogenous, seed))
            states, samples = self._compiled_chunk(*arguments)
            yield nests.index(nests.to_numpy(samples), slice(length - start))

    def _sample_chunk(
        self, states: Nest, inputs: Nest, has_exogenous: tf.Tensor, seed: random.Seed
    ) -> tuple[Nest, RolloutSamples]:
        model = self._model

        def sample_step(t: tf.Tensor, states: Nest, outputs: list[tf.TensorArray]) -> Nest:
            action, exogenous, step_index = nests.gather(inputs, t)
            if isinstance(model.encoder, HistoryEncoder) and len(self.exogenous_indices):
                states = nests.where(
                    has_exogenous, model.encoder.set_next_exogenous(states, exogenous), states
                )
            prediction = model.predict(states, action, random.fold_in(seed, step_index))
            values = (self.columns.flatten(model.decode(prediction.state)), *prediction[1:3])
            outputs = [output.write(t, value) for output, value in zip(outputs, values, strict=True)]
            return t + 1, prediction.state, outputs

        outputs = [tf.TensorArray(dtype, CHUNK_LENGTH) for dtype in (tf.float64, tf.float32, tf.bool)]
        _, states, outputs = tf.while_loop(
            lambda t, *_: t < CHUNK_LENGTH, sample_step, (0, states, outputs), maximum_iterations=CHUNK_LENGTH
        )
        return states, RolloutSamples(*(output.stack() for output in outputs))


def has_scalar_columns(run_spec: RunSpec) -> bool:
    """Returns whether the run's observations contain anything other than images."""
    return bool(spaces.get_leaves(run_spec.observation_space).keys() - _get_image_paths(run_spec))


def _get_image_paths(run_spec: RunSpec) -> set[str]:
    return {""} if spaces.is_image(run_spec.observation_space) else set(run_spec.image_encodings or ())


def _get_bounds(leaf: Space[Any]) -> np.ndarray:
    """Returns the lowest and the highest value [2, columns] of each column of `leaf`."""
    if isinstance(leaf, Box):
        return np.array([leaf.low.ravel(), leaf.high.ravel()], np.float64)
    starts, sizes = spaces.get_discrete_ranges(leaf)
    return np.array([starts, starts + sizes - 1], np.float64)
