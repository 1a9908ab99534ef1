"""Encoders for continuous, discrete and nested observations."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
from gymnasium import Space
from gymnasium.spaces import Box, MultiBinary, Tuple

from worldmodel_rl.core import columns, spaces
from worldmodel_rl.core.coding import Coding, Flat
from worldmodel_rl.core.errors import UserError
from worldmodel_rl.core.nests import Nest
from worldmodel_rl.models.arx import TimeSeries
from worldmodel_rl.models.encoder import Encoder
from worldmodel_rl.nets.normalizer import Normalizer
from worldmodel_rl.nets.pca import PCA
from worldmodel_rl.replay.buffer import ReplayBuffer

_MAX_FEATURE_MAGNITUDE = 10.0
_PCA_SAMPLE_SIZE = 1024
_REFIT_GROWTH_FACTOR = 1.5
_ACTION_MASK_PATH = f"/{spaces.ACTION_MASK}"


class VectorEncoder(Encoder):
    """Uses the latest observation as the state, and its standardized values as the features.

    A state is a `Flat`, whose `reals` are in the observation's original units.

    Args:
        observation_space: The space of the preprocessed observations.
        action_space: The env's action space.
        component_count: The number of principal components that represent each image.
        has_action_mask: Whether the observation has an entry `action_mask` that restricts the actions.
        image_paths: The paths of the leaves that are images. By default, those of a nest that are 8-bit.

    Attributes:
        coding: Converts between the observation's leaves and a `Flat`.

    Raises:
        UserError: If `has_action_mask` is set and the mask does not have one flag for each action logit.
    """

    has_memory = False
    supports_tflite = True

    def __init__(
        self,
        observation_space: Space[Any],
        action_space: Space[Any],
        component_count: int = 32,
        has_action_mask: bool = False,
        image_paths: Sequence[str] | None = None,
    ) -> None:
        super().__init__(action_space)
        self._space = observation_space
        self._leaves = spaces.get_leaves(observation_space)
        if image_paths is None:
            image_paths = [path for path, leaf in self._leaves.items() if path and spaces.is_image(leaf)]
        self.image_pcas = {
            path: PCA(leaf.shape or (), component_count)
            for path, leaf in self._leaves.items()
            if path in image_paths and math.prod(leaf.shape or ()) > 2 * component_count
        }
        encoded_leaves = dict(self._leaves)
        encoded_leaves |= dict.fromkeys(self.image_pcas, Box(-np.inf, np.inf, (component_count,)))
        if has_action_mask:
            encoded_leaves[_ACTION_MASK_PATH] = self._make_mask_space()
        self._encoded_leaves = encoded_leaves
        self.coding = Coding(Tuple(encoded_leaves.values()))
        if has_action_mask:
            mask_leaf_index = list(encoded_leaves).index(_ACTION_MASK_PATH)
            self.mask_columns = self.coding.get_leaf_columns(f"/{mask_leaf_index}")[1::2]
        self.normalizer = Normalizer(self.coding.num_reals)
        self._fitted_row_count = 0

    @property
    def has_fit_independent_states(self) -> bool:
        return not self.image_pcas

    @property
    def exogenous_input_mask(self) -> np.ndarray:
        """[coding.width]: which columns of `get_normalized_observation` are exogenous."""
        return np.zeros(self.coding.width, bool)

    def fit(self, replay: ReplayBuffer) -> bool:
        if not self.image_pcas:
            self.normalizer.fit(self.encode_replay(replay).reals)
            return False
        if not self._start_refit_if_due(replay):
            return False
        indices = np.unique(np.linspace(0, len(replay) - 1, _PCA_SAMPLE_SIZE).astype(int))
        observations = replay.get_observations(indices)
        for path, values in zip(self._leaves, spaces.flatten_value(self._space, observations), strict=True):
            if path in self.image_pcas:
                self.image_pcas[path].fit(values)
        self.normalizer.fit(self.encode_observation(observations).reals.numpy())
        return True

    def initial_state(self, batch_size: int) -> Nest:
        continuous = tf.zeros([batch_size, self.coding.num_reals], tf.float64)
        return Flat(continuous, tf.zeros([batch_size, len(self.coding.choice_sizes)], tf.int32))

    def encode_observation(self, observation: Nest) -> Flat:
        leaves = zip(self._leaves, spaces.flatten_value(self._space, observation), strict=True)
        return self.coding.flatten(
            [self.image_pcas[path].encode(leaf) if path in self.image_pcas else leaf for path, leaf in leaves]
        )

    def encode_replay(self, replay: ReplayBuffer) -> Flat:
        """Returns the result of `encode_observation` for every row of `replay`, as arrays."""
        chunk_size = _PCA_SAMPLE_SIZE if self.image_pcas else len(replay)
        chunks = np.split(np.arange(len(replay)), range(chunk_size, len(replay), chunk_size))
        encoded = [self.encode_observation(replay.get_observations(indices)) for indices in chunks]
        return Flat(*map(np.concatenate, zip(*encoded, strict=True)))

    def make_time_series(self, replay: ReplayBuffer, observations: Flat) -> TimeSeries:
        """Returns `replay` as linear models read it. `observations` are its encoded rows."""
        actions = self.actions.to_features(replay.get_actions(np.arange(len(replay)))).numpy()
        is_step = ~replay["first"]
        actions = (actions - actions[is_step].mean(axis=0, dtype=np.float64)) * is_step[:, None]
        normalized = self._normalize(observations).numpy().astype(np.float64)
        return TimeSeries(replay, normalized, actions, self.exogenous_input_mask)

    def find_flat_columns(self, column_indices: Sequence[int]) -> list[int]:
        """Converts indices of the observation's columns to indices into the `reals` and then the `choices`.

        Raises:
            UserError: If a column is a pixel of an image that is encoded by its principal components.
        """
        flat_columns = np.argsort(np.argsort(~columns.get_continuous_mask(self.coding.space), kind="stable"))
        sizes = [math.prod(leaf.shape or ()) for leaf in self._encoded_leaves.values()]
        by_column = [
            np.full(math.prod(leaf.shape or ()), -1) if path in self.image_pcas else leaf_columns
            for (path, leaf), leaf_columns in zip(
                self._leaves.items(), np.split(flat_columns, np.cumsum(sizes)[:-1]), strict=True
            )
        ]
        found: list[int] = np.concatenate(by_column)[list(column_indices)].tolist()
        if -1 in found:
            raise UserError(f"Observation column {column_indices[found.index(-1)]} is a pixel of an image.")
        return found

    def update_state(self, state: Nest, action_features: tf.Tensor, observation_features: Flat) -> Nest:
        return observation_features

    def get_latest_observation(self, state: Nest) -> Flat:
        """Extracts the latest observation in its original units.

        Args:
            state: States of this encoder, [..., n].

        Returns:
            The observation as `encode_observation` returned it.
        """
        return state

    def get_normalized_observation(self, state: Nest) -> tf.Tensor:
        """Extracts the latest observation as a network input.

        Args:
            state: States of this encoder, [..., n].

        Returns:
            [..., coding.width] float32: standardized continuous values, then one-hot discrete values.
        """
        return self._normalize(self.get_latest_observation(state))

    def features(self, state: Nest) -> tf.Tensor:
        return self.get_normalized_observation(state)

    def decode(self, state: Nest) -> Nest:
        """Converts states to observations.

        Args:
            state: States of this encoder, [batch, n].

        Returns:
            The latest observation of each state, in the dtypes of its space. Like the real env's, it can
            exceed the declared bounds.
        """
        leaves = self.coding.unflatten(self.get_latest_observation(state), clip_to_bounds=False)
        values = dict(zip(self._leaves, leaves, strict=True))
        for path, leaf_space in self._leaves.items():
            if path in self.image_pcas:
                coding = Coding(leaf_space)
                pixels = tf.reshape(self.image_pcas[path].decode(values[path]), [-1, coding.num_reals])
                values[path] = coding.unflatten(
                    Flat(tf.cast(pixels, tf.float64), tf.cast(pixels[:, :0], tf.int32))
                )
            values[path] = tf.cast(values[path], leaf_space.dtype)
        return spaces.unflatten_value(self._space, values.values())

    def _normalize(self, observation: Flat) -> tf.Tensor:
        continuous = clip_features(self.normalizer.normalize(observation.reals))
        return self.coding.make_network_input(continuous, observation.choices)

    def _start_refit_if_due(self, replay: ReplayBuffer) -> bool:
        """Returns whether `replay` has grown enough since the last refit, and if so records its size."""
        is_due = len(replay) >= _REFIT_GROWTH_FACTOR * self._fitted_row_count
        if is_due:
            self._fitted_row_count = len(replay)
        return is_due

    def _make_mask_space(self) -> MultiBinary:
        shape = self._leaves[_ACTION_MASK_PATH].shape if _ACTION_MASK_PATH in self._leaves else None
        if not shape or math.prod(shape) != self.actions.num_logits:
            raise UserError(
                f"The observation's action_mask must be one array of {self.actions.num_logits} flags, "
                "one for each value of each discrete action. If it is not a mask, set action_masks=false."
            )
        return MultiBinary(shape)


class MovingAverageState(NamedTuple):
    """The latest observation, and exponential moving averages of the episode before it."""

    latest: Flat
    traces: tf.Tensor  # [..., rates, n] float64: moving averages of earlier observations and of actions
    age: tf.Tensor  # [...]: the number of observations in the episode so far


class MovingAverageEncoder(VectorEncoder):
    """Summarizes an episode by moving averages, with rates from 1 (the previous step) to 0 (the first step).

    This memory needs no training, so a model can use it after the first hundred steps, and a simulated
    episode can start at any real step with its full history.
    """

    has_memory = True
    _DECAY_RATES = np.array([1, 1 / 2, 1 / 4, 1 / 16, 1 / 64, 1 / 256, 0])[:, None]

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._trace_size = self.coding.width + self.actions.width
        self.trace_normalizer = Normalizer(len(self._DECAY_RATES) * self._trace_size + 2)

    def fit(self, replay: ReplayBuffer) -> bool:
        return super().fit(replay) or self._start_refit_if_due(replay)

    def calibrate(self, states: Nest) -> None:
        self.trace_normalizer.fit(self._compute_history_features(states).numpy())

    def initial_state(self, batch_size: int) -> MovingAverageState:
        traces = tf.zeros([batch_size, len(self._DECAY_RATES), self._trace_size], tf.float64)
        return MovingAverageState(
            super().initial_state(batch_size), traces, tf.zeros([batch_size], tf.float64)
        )

    def update_state(
        self, state: MovingAverageState, action_features: tf.Tensor, observation_features: Flat
    ) -> MovingAverageState:
        trace_input = self._make_trace_input(state.latest, action_features)
        updated_traces = state.traces + self._DECAY_RATES * (trace_input - state.traces)
        has_history = state.age[..., None, None] > 0
        initial_traces = self._make_trace_input(observation_features, action_features)
        traces = tf.where(has_history, updated_traces, initial_traces)
        return MovingAverageState(observation_features, traces, state.age + 1)

    def get_latest_observation(self, state: MovingAverageState) -> Flat:
        return state.latest

    def features(self, state: MovingAverageState) -> tf.Tensor:
        observation = self.get_normalized_observation(state)
        history = self.trace_normalizer.normalize(self._compute_history_features(state))
        return tf.concat([observation, clip_features(history)], axis=-1)

    def _make_trace_input(self, observation: Flat, action_features: tf.Tensor) -> tf.Tensor:
        """Returns [..., 1, trace_size]: the continuous values, the one-hot discrete ones, and the action."""
        one_hot = self.coding.make_network_input(action_features[..., :0], observation.choices)
        one_hot_and_action = tf.cast(tf.concat([one_hot, action_features], -1), tf.float64)
        return tf.concat([observation.reals, one_hot_and_action], axis=-1)[..., None, :]

    def _compute_history_features(self, state: MovingAverageState) -> tf.Tensor:
        """Returns each trace's difference from the next faster one, the first step, and the episode's age.

        For the fastest trace, the difference is a velocity.
        """
        traces = tf.convert_to_tensor(state.traces)
        age = tf.convert_to_tensor(state.age)[..., None]
        current = self._make_trace_input(state.latest, tf.zeros([*age.shape[:-1], self.actions.width]))
        differences = tf.concat([current, traces[..., :-2, :]], axis=-2) - traces[..., :-1, :]
        history = tf.reshape(tf.concat([differences, traces[..., -1:, :]], axis=-2), [*age.shape[:-1], -1])
        return tf.concat([history, age, tf.math.log1p(age)], axis=-1)


def clip_features(features: tf.Tensor) -> tf.Tensor:
    """Limits standardized `features` to the range that networks are given."""
    return tf.clip_by_value(features, -_MAX_FEATURE_MAGNITUDE, _MAX_FEATURE_MAGNITUDE)
