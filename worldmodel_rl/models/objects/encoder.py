"""Encodes frames as object states."""

from typing import Any

import numpy as np
import tensorflow as tf
from gymnasium import Space

from worldmodel_rl.core import nests
from worldmodel_rl.models.encoder import Encoder
from worldmodel_rl.models.objects.features import ObjectFeatureExtractor, transpose_state
from worldmodel_rl.models.objects.perception.object_perception import ObjectPerception
from worldmodel_rl.models.objects.perception.scene import Detections
from worldmodel_rl.models.objects.state import ObjectState
from worldmodel_rl.replay.buffer import NO_INDEX, ReplayBuffer

_REFIT_GROWTH_FACTOR = 2.5
_INITIAL_SLOT_COUNT = 4  # Simulation time grows with the slot count, so slots are added only when required.
_STD_EPSILON = 0.2  # Bounds the scale of a feature that is almost always zero.
_NUM_CLIPS = 62
_CLIP_LENGTH = 64


class ObjectEncoder(Encoder):
    """Detects and tracks the objects in frames, and is refitted as the replay buffer grows.

    Args:
        frame_shape: The height, width and channels of a frame.
        action_space: The env's action space.
        max_slots: The upper bound on the slot count of larger encoders.
        num_slots: The slot count of this encoder, or None for the initial count.
    """

    use_xla = True

    def __init__(
        self,
        frame_shape: tuple[int, ...],
        action_space: Space[Any],
        max_slots: int,
        num_slots: int | None = None,
    ) -> None:
        super().__init__(action_space)
        self._max_slots = max_slots
        height, width, channels = frame_shape
        num_slots = num_slots or min(_INITIAL_SLOT_COUNT, max_slots)
        self.perception = ObjectPerception((height, width, channels), num_slots)
        self.feature_extractor = ObjectFeatureExtractor(self.perception)
        self.fitted_row_count = tf.Variable(0, dtype=tf.int64, trainable=False)
        self._compiled_raw_features = nests.make_tf_function(self._compute_raw_features, xla=False)
        shape = nests.infer_output_spec(lambda: self._compute_raw_features(self.initial_state(1))).shape
        self.feature_mean = nests.make_variables(tf.zeros(shape))
        self.feature_scale = nests.make_variables(tf.ones(shape))

    def fit(self, replay: ReplayBuffer) -> bool:
        if len(replay) < _REFIT_GROWTH_FACTOR * int(self.fitted_row_count):
            return False
        clips = _select_clip_indices(replay)
        actions = [self.actions.to_features(replay.get_actions(indices[1:])).numpy() for indices in clips]
        self.perception.fit([replay.get_observations(indices) for indices in clips], actions)
        self.fitted_row_count.assign(len(replay))
        return True

    @property
    def train_step_multiplier(self) -> float:
        return (self._max_slots + 2) / (self.perception.num_slots + 2)

    def make_larger_encoder(self) -> ObjectEncoder | None:
        """Returns a new encoder with more slots if the last `fit` needed them, or else None."""
        perception = self.perception
        if min(perception.required_slot_count, self._max_slots) <= perception.num_slots:
            return None
        # Adds spare slots, since a better policy encounters more objects.
        num_slots = min(perception.required_slot_count * 3 // 2 + 1, self._max_slots)
        return ObjectEncoder(perception.frame_shape, self.actions.space, self._max_slots, num_slots)

    def calibrate(self, states: ObjectState) -> None:
        features = self._compiled_raw_features(states).numpy()
        self.feature_mean.assign(features.mean(axis=0))
        self.feature_scale.assign(1 / (features.std(axis=0) + _STD_EPSILON))

    def initial_state(self, batch_size: int) -> ObjectState:
        scene = self.perception.make_empty_scene(batch_size)
        return ObjectState.from_scene(scene, tf.zeros([batch_size, self.actions.width]))

    def encode_observation(self, observation: tf.Tensor) -> Detections:
        return self.perception.detect_objects(observation)

    def update_state(
        self, state: ObjectState, action_features: tf.Tensor, observation_features: Detections
    ) -> ObjectState:
        scene = self.perception.track_objects(state.scene, observation_features)
        return state.make_next_state(scene, action_features)

    def record_outcome(self, state: ObjectState, reward: tf.Tensor, life_lost: tf.Tensor) -> ObjectState:
        has_event = tf.stack([reward != 0, life_lost], axis=-1)
        return state._replace(steps_since_event=tf.where(has_event, 0.0, state.steps_since_event))

    def features(self, state: ObjectState) -> tf.Tensor:
        return (self._compute_raw_features(state) - self.feature_mean) * self.feature_scale

    def _compute_raw_features(self, state: ObjectState) -> tf.Tensor:
        return self.feature_extractor.compute_state_features(transpose_state(state))


def _select_clip_indices(replay: ReplayBuffer) -> list[np.ndarray]:
    """Returns the replay indices of disjoint, evenly spaced clips, each within one episode."""
    clips = []
    start_indices = np.flatnonzero(replay["first"])
    while len(start_indices := start_indices[start_indices != NO_INDEX]):
        sequences = replay.get_sequence_indices(start_indices, _CLIP_LENGTH + 1)
        clips += [indices[indices != NO_INDEX] for indices in sequences[:-1].T if indices[1] != NO_INDEX]
        start_indices = sequences[-1]
    clips.sort(key=lambda indices: indices[0])
    fraction = _NUM_CLIPS * _CLIP_LENGTH / sum(map(len, clips))
    selected = np.unique(np.linspace(0, len(clips) - 1, 1 + int(fraction * len(clips))).astype(int))
    return [clips[index] for index in selected]
