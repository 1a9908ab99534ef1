"""The replay buffer as encoded states. Each observation is encoded once, and its state is cached."""

from typing import NamedTuple

import numpy as np
import tensorflow as tf

from worldmodel_rl.core import nests
from worldmodel_rl.core.nests import Nest
from worldmodel_rl.models.encoder import Encoder, FrameStack
from worldmodel_rl.replay.buffer import NO_INDEX, ReplayBuffer

_CHUNK_SIZE = 128
_CALIBRATION_SAMPLE_SIZE = 4096


class Transition(NamedTuple):
    """A batch of real steps between encoded states. All fields have the same leading axes.

    Attributes:
        state: The encoder state before the step.
        action: The action, as a value of the action space.
        next_state: The encoder state after the step.
        reward: The unclipped float32 reward.
        terminated: Whether the step terminated the episode.
        life_lost: Whether the step lost a life.
    """

    state: Nest
    action: Nest
    next_state: Nest
    reward: tf.Tensor
    terminated: tf.Tensor
    life_lost: tf.Tensor


class Experience:
    """The encoder state at each index of a replay buffer.

    Args:
        replay: The real steps. It is available as the attribute `replay`.
        encoder: Computes the states.
    """

    def __init__(self, replay: ReplayBuffer, encoder: Encoder) -> None:
        self.replay = replay
        self._encoder = encoder
        self._states = nests.to_numpy(encoder.initial_state(1))
        self._encoded_count = 0
        self._revision_count = 0
        self._compiled_encode_chunk = nests.make_tf_function(self._encode_chunk, xla=False)
        self._compiled_scan_chunk = nests.make_tf_function(self._scan_chunk)

    def refresh(self, *, from_scratch: bool = False) -> None:
        """Encodes the rows that were appended or repaired since the last call.

        Args:
            from_scratch: Whether to re-encode all rows and recalibrate the encoder, after it has changed.
        """
        replay = self.replay
        if len(replay) > len(tf.nest.flatten(self._states)[0]):
            capacity = len(replay) * 3 // 2
            self._states = tf.nest.map_structure(
                lambda column: np.resize(column, [capacity, *column.shape[1:]]), self._states
            )
        start_index = min([self._encoded_count, *replay.revised_rows[self._revision_count :]])
        self._revision_count = len(replay.revised_rows)
        new_indices = np.arange(0 if from_scratch else start_index, len(replay))
        for env_index in np.unique(replay["env"][new_indices]):
            indices = new_indices[replay["env"][new_indices] == env_index]
            for offset in range(0, len(indices), _CHUNK_SIZE):
                self._store_states(indices[offset : offset + _CHUNK_SIZE])
        self._encoded_count = len(replay)
        if from_scratch:
            sample_indices = np.linspace(0, len(replay) - 1, _CALIBRATION_SAMPLE_SIZE).astype(int)
            self._encoder.calibrate(self.get_states(sample_indices))

    def get_states(self, indices: np.ndarray) -> Nest:
        """Looks up encoded states.

        Args:
            indices: Replay indices, of any shape.

        Returns:
            A nest of arrays whose leading axes are those of `indices`.
        """
        return tf.nest.map_structure(lambda column: column.take(indices, axis=0), self._states)

    def get_all_states(self) -> Nest:
        """Returns a view of the states at all encoded indices."""
        return nests.index(self._states, slice(self._encoded_count))

    def get_transitions(self, indices: np.ndarray) -> Transition:
        """Looks up steps with their states.

        Args:
            indices: The replay indices at which the steps end, as from `replay.get_step_indices()`.

        Returns:
            A `Transition` of arrays whose leading axes are those of `indices`.
        """
        return Transition(
            self.get_states(self.replay["previous"][indices]),
            self.replay.get_actions(indices),
            self.get_states(indices),
            *self.get_outcomes(indices),
        )

    def get_outcomes(self, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Looks up the targets of the reward and termination predictions.

        Args:
            indices: The replay indices at which the steps end.

        Returns:
            The arrays `reward`, `terminated` and `life_lost`, each of the shape of `indices`.
        """
        replay = self.replay
        return replay["reward"][indices], replay["terminated"][indices], replay["life_lost"][indices]

    def _store_states(self, indices: np.ndarray) -> None:
        """Encodes consecutive `indices` of one env. Short chunks are padded, so one graph is traced."""
        replay = self.replay
        padded_indices = np.resize(indices, _CHUNK_SIZE)
        previous_index = replay["previous"][indices[:1]]
        start_state = self.get_states(np.where(previous_index == NO_INDEX, 0, previous_index))
        columns = {name: replay[name][padded_indices] for name in ("first", "reward", "life_lost")}
        columns["action"] = replay.get_actions(padded_indices)
        states = self._compiled_encode_chunk(start_state, replay.get_observations(padded_indices), columns)
        for column, values in zip(tf.nest.flatten(self._states), tf.nest.flatten(states), strict=True):
            column[indices] = values.numpy()[: len(indices)]

    def _encode_chunk(self, start_state: Nest, observations: Nest, columns: dict[str, Nest]) -> Nest:
        observation_features = self._encoder.encode_observation(observations)
        return self._compiled_scan_chunk(start_state, {**columns, "observation": observation_features})

    def _scan_chunk(self, start_state: Nest, inputs: Nest) -> Nest:
        def update_state(state: Nest, row: dict[str, Nest]) -> Nest:
            state = self._encoder.update_or_reset_state(
                state, row["action"], row["observation"], row["first"]
            )
            return self._encoder.record_outcome(state, row["reward"], row["life_lost"])

        states = tf.scan(update_state, nests.reshape_leading(inputs, 1, [_CHUNK_SIZE, 1]), start_state)
        return nests.reshape_leading(states, 2, [_CHUNK_SIZE])


class StackedExperience(Experience):
    """Builds frame stacks on demand, so that each frame is stored only once, in compressed form."""

    def __init__(self, replay: ReplayBuffer, encoder: FrameStack) -> None:
        super().__init__(replay, encoder)
        self._stack_size = encoder.stack_size

    def refresh(self, *, from_scratch: bool = False) -> None:
        self._encoded_count = len(self.replay)

    def get_states(self, indices: np.ndarray) -> Nest:
        history = self.replay.get_sequence_indices(indices.ravel(), self._stack_size, "previous")[::-1]
        stacks = np.concatenate(self.get_frames(history), axis=-1)
        return stacks.reshape(*indices.shape, *stacks.shape[1:])

    def get_frames(self, indices: np.ndarray) -> np.ndarray:
        """Returns the frames at `indices`, which may have any shape. The frame at `NO_INDEX` is zero."""
        unique_indices, inverse = np.unique(indices, return_inverse=True)
        frames: np.ndarray = self.replay.get_observations(np.maximum(unique_indices, 0))
        frames[unique_indices == NO_INDEX] = 0
        return frames[inverse]
