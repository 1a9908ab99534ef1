"""Encoders map an episode's observations to a state, and a state to the policy's input features."""

import abc
import functools
from typing import Any

import numpy as np
import tensorflow as tf
from gymnasium import Space

from worldmodel_rl.core import nests
from worldmodel_rl.core.coding import ActionCoding, make_space_spec
from worldmodel_rl.core.nests import Nest
from worldmodel_rl.replay.buffer import ReplayBuffer


class Encoder(tf.Module, abc.ABC):
    """The state representation that the world model and the policy share.

    An encoder is fitted to data and has no trainable variables. It works in two stages.
    `encode_observation` processes each observation independently, so a sequence from the replay buffer is one
    batch. `update_state` is recurrent, and runs on small tensors under XLA.

    Attributes:
        actions: The coding of the action space.
        mask_columns: For each action logit, the index of the feature that is 1 where that action is allowed.
            It is empty if there is no action mask.
        use_xla: Whether a real step has enough ops to justify the overhead of a call into XLA.
        has_memory: Whether a state depends on more than the latest observation.
        supports_tflite: Whether its ops can be exported to TensorFlow Lite.
    """

    use_xla = False
    has_memory = True
    supports_tflite = False
    mask_columns = np.zeros(0, np.int64)

    def __init__(self, action_space: Space[Any]) -> None:
        self.actions = ActionCoding(action_space)
        update = self.update_or_reset_state
        self._compiled_update = nests.make_tf_function(update) if self.use_xla else update

    @property
    def train_step_multiplier(self) -> float:
        """The factor on the update counts. It exceeds 1 if states are smaller than the settings allow."""
        return 1.0

    @property
    def has_fit_independent_states(self) -> bool:
        """Whether an observation maps to the same state regardless of the data given to `fit`."""
        return False

    @functools.cached_property
    def feature_spec(self) -> tf.TensorSpec:
        """The spec of one batch element of `features`."""
        return nests.infer_output_spec(lambda: self.features(self.initial_state(1)))

    def fit(self, replay: ReplayBuffer) -> bool:
        """Fits the encoder to `replay`, and returns whether previously encoded states are now stale."""
        return False

    def calibrate(self, states: Nest) -> None:
        """Sets the feature scales from a sample of re-encoded `states`, after `fit` has returned True."""

    @abc.abstractmethod
    def initial_state(self, batch_size: int) -> Nest:
        """Returns the state before an episode's first observation."""

    def encode_observation(self, observation: Nest) -> Nest:
        """Returns the features of a batch of observations that do not depend on earlier steps."""
        return observation

    @abc.abstractmethod
    def update_state(self, state: Nest, action_features: tf.Tensor, observation_features: Nest) -> Nest:
        """Returns the state after an action and the resulting observation.

        `action_features` is zero for the first observation of an episode.
        """

    @abc.abstractmethod
    def features(self, state: Nest) -> tf.Tensor:
        """Returns the policy's input [batch, ...] for `state`."""

    def update_or_reset_state(
        self, state: Nest, action: Nest, observation_features: Nest, is_first: tf.Tensor
    ) -> Nest:
        """Calls `update_state`. Where `is_first` [batch] is true, `state` and `action` are reset first."""
        state = nests.where(is_first, self.initial_state(is_first.shape[0]), state)
        action_features = tf.where(is_first[:, None], 0.0, self.actions.to_features(action))
        return self.update_state(state, action_features, observation_features)

    def record_outcome(self, state: Nest, reward: tf.Tensor, life_lost: tf.Tensor) -> Nest:
        """Adds a step's `reward` and `life_lost` to its resulting `state`. Only the model reads them."""
        return state

    def get_action_feature_mask(self) -> np.ndarray:
        """Returns which of the `features` are past actions."""
        return np.zeros(self.feature_spec.shape, bool)

    def condition_on_exogenous(self, state: Nest, next_state: Nest) -> Nest:
        """Returns `state` such that a prediction from it uses the exogenous values of `next_state`."""
        return state

    def encode_initial_state(self, observation: Nest) -> Nest:
        """Returns the state at the first `observation` of an episode."""
        batch_size = tf.nest.flatten(observation)[0].shape[0]
        state = self.initial_state(batch_size)
        action = nests.zeros(make_space_spec(self.actions.space), batch_size)
        observation_features = self.encode_observation(observation)
        return self._compiled_update(state, action, observation_features, tf.fill([batch_size], True))

    def observe(self, state: Nest, action: Nest, observation: Nest) -> Nest:
        """Returns the state after a real step that took `action` and returned `observation`."""
        batch_size = tf.nest.flatten(observation)[0].shape[0]
        observation_features = self.encode_observation(observation)
        return self._compiled_update(state, action, observation_features, tf.fill([batch_size], False))


class FrameStack(Encoder):
    """Uses the last `stack_size` frames as state and features, oldest first along the channel axis."""

    def __init__(self, frame_shape: tuple[int, ...], action_space: Space[Any], stack_size: int) -> None:
        super().__init__(action_space)
        self.frame_shape = frame_shape
        self.stack_size = stack_size
        self._channel_count = frame_shape[-1]
        self._stack_shape = [*frame_shape[:-1], stack_size * self._channel_count]

    def initial_state(self, batch_size: int) -> tf.Tensor:
        return tf.zeros([batch_size, *self._stack_shape], tf.uint8)

    def update_state(
        self, state: tf.Tensor, action_features: tf.Tensor, observation_features: tf.Tensor
    ) -> tf.Tensor:
        return tf.concat([state[..., self._channel_count :], observation_features], axis=-1)

    def features(self, state: tf.Tensor) -> tf.Tensor:
        return state
