"""Auxiliary losses on replayed steps: the UNREAL tasks (Jaderberg et al. 2016) and the robotic priors."""

from typing import NamedTuple

import numpy as np
import tensorflow as tf

from worldmodel_rl.config.learner_settings import AuxiliarySettings
from worldmodel_rl.core import nests
from worldmodel_rl.core.nests import Nest
from worldmodel_rl.learners.reductions import compute_weighted_mean
from worldmodel_rl.learners.replay_source import ReplaySource, SequenceBatch
from worldmodel_rl.learners.robotic_priors import PRIOR_NAMES, compute_prior_losses
from worldmodel_rl.nets.layers import Dense
from worldmodel_rl.policies.actor_critic import ActorCritic
from worldmodel_rl.replay.buffer import NO_INDEX
from worldmodel_rl.replay.samplers import RewardBalancedSampler, UniformSampler, compute_median_reward

_MAX_GRID_SIZE = 8  # Pixel control cells along each axis of a frame.
_REWARD_HISTORY_LENGTH = 3
_REWARD_CLASS_COUNT = 3


class AuxiliaryBatch(NamedTuple):
    """The replayed data for one update."""

    sequences: SequenceBatch
    reward_history: Nest  # [3, batch]: the states before a reward, most recent first
    reward_class: tf.Tensor  # [batch]: 0, 1 or 2 for a reward below, at or above the median


def compute_cell_changes(frames: tf.Tensor, grid_shape: tuple[int, int]) -> tf.Tensor:
    """Returns each grid cell's mean absolute change between consecutive frames, in [0, 1].

    `frames` is uint8 [1 + steps, batch, height, width, channels], and the result is [steps, batch, cells].
    """
    difference = tf.cast(frames[1:], tf.float32) - tf.cast(frames[:-1], tf.float32)
    change = tf.reduce_mean(tf.abs(difference), -1) / 255
    row_pooling = _make_pooling_matrix(change.shape[2], grid_shape[0])
    column_pooling = _make_pooling_matrix(change.shape[3], grid_shape[1])
    cell_changes = tf.einsum("tbyx,yr,xc->tbrc", change, row_pooling, column_pooling)
    return tf.reshape(cell_changes, [*change.shape[:2], -1])


def _make_pooling_matrix(pixel_count: int, cell_count: int) -> np.ndarray:
    """Returns a matrix [pixel_count, cell_count] that averages the pixels of each cell."""
    membership = np.eye(cell_count)[np.arange(pixel_count) * cell_count // pixel_count]
    return np.asarray(membership / membership.sum(axis=0), np.float32)


class AuxiliaryLosses(tf.Module):
    """Trains the policy's first torso on auxiliary tasks. It adds no ops if no loss is enabled.

    Args:
        policy: The policy whose torso is trained.
        replay_source: The source of past steps. With None, all losses are disabled.
        settings: The `aux_*` settings.
        gamma: The learner's discount factor, for value replay.
        frame_channels: The number of channels of one frame of the frame stack.

    Attributes:
        names: The names of the enabled losses.
        heads: The output layers of the enabled losses, by name.
    """

    def __init__(
        self,
        policy: ActorCritic,
        replay_source: ReplaySource | None,
        settings: AuxiliarySettings,
        gamma: float,
        frame_channels: int,
    ) -> None:
        self._policy = policy
        self._replay_source = replay_source
        self._settings = settings
        self._gamma = gamma
        self._frame_channels = frame_channels
        self._coefficients = settings.weights if replay_source else {}
        self.names = tuple(self._coefficients)
        self.heads: dict[str, Dense] = {}
        rng = np.random.default_rng(0)
        if "pixel_control" in self.names:
            height, width = policy.task.feature_spec.shape[:2]
            self._grid_shape = (min(height, _MAX_GRID_SIZE), min(width, _MAX_GRID_SIZE))
            output_size = self._grid_shape[0] * self._grid_shape[1] * (1 + policy.task.actions.width)
            self.heads["pixel_control"] = Dense(
                rng, policy.hidden_size, output_size, gain=0.01, is_output=True
            )
        if "reward_prediction" in self.names:
            input_size = _REWARD_HISTORY_LENGTH * policy.hidden_size
            self.heads["reward_prediction"] = Dense(
                rng, input_size, _REWARD_CLASS_COUNT, gain=0.01, is_output=True
            )

    def sample_batch(self, rng: np.random.Generator) -> Nest:
        """Samples the `AuxiliaryBatch` for `compute_loss`. Returns an empty tuple if no loss is enabled."""
        source = self._replay_source
        settings = self._settings
        if not (source and self.names):
            return ()
        replay = source.replay
        sequence_indices, _ = source.get_sampler(UniformSampler).sample_sequences(
            rng, settings.batch_size, settings.sequence_length
        )
        reward_indices, _ = source.get_sampler(RewardBalancedSampler).sample(rng, 2 * settings.batch_size)
        history_indices = replay.get_sequence_indices(
            replay["previous"][reward_indices], _REWARD_HISTORY_LENGTH, link="previous"
        )
        history_indices = np.where(history_indices == NO_INDEX, history_indices[0], history_indices)
        reward_signs = np.sign(replay["reward"][reward_indices] - compute_median_reward(replay))
        return AuxiliaryBatch(
            sequences=source.get_sequences(sequence_indices),
            reward_history=source.get_states(history_indices),
            reward_class=1 + reward_signs.astype(np.int32),
        )

    def compute_loss(self, batch: AuxiliaryBatch) -> tuple[tf.Tensor | float, list[tf.Tensor]]:
        """Returns the weighted sum of the losses on `batch`, and each unweighted loss in `names` order."""
        if not self.names:
            return 0.0, []
        sequences = batch.sequences
        mask = tf.cast(sequences.valid[1:], tf.float32)
        features, hidden = self._encode_states(sequences.state)
        actions = self._policy.task.actions.to_features(nests.reshape_leading(sequences.action, 2, [-1]))
        actions = tf.reshape(actions, [*sequences.valid.shape, actions.shape[-1]])[1:]
        losses = {}
        if "pixel_control" in self.names:
            step_losses = self._compute_pixel_control_loss(sequences, features, hidden, actions)
            losses["pixel_control"] = compute_weighted_mean(step_losses, mask)
        if "value_replay" in self.names:
            step_losses = self._compute_value_replay_loss(sequences, features)
            losses["value_replay"] = compute_weighted_mean(step_losses, mask)
        if "reward_prediction" in self.names:
            _, history_hidden = self._encode_states(batch.reward_history)
            logits = self.heads["reward_prediction"](tf.concat(tf.unstack(history_hidden), -1))
            losses["reward_prediction"] = tf.reduce_mean(
                tf.nn.sparse_softmax_cross_entropy_with_logits(batch.reward_class, logits)
            )
        if set(PRIOR_NAMES) & set(self.names):
            transitions = (hidden[:-1], hidden[1:], actions, sequences.reward[1:], mask)
            losses |= compute_prior_losses(*nests.reshape_leading(transitions, 2, [-1]))
        total_loss = sum(self._coefficients[name] * losses[name] for name in self.names)
        return total_loss, [losses[name] for name in self.names]

    def _encode_states(self, states: Nest) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns the features and the torso's outputs for `states` [time, batch, ...]."""
        assert self._replay_source
        shape = tf.nest.flatten(states)[0].shape[:2]
        features = self._replay_source.compute_features(
            nests.reshape_leading(states, 2, [shape.num_elements()])
        )
        features, hidden = nests.reshape_leading((features, self._policy.torsos[0](features)), 1, shape)
        return features, hidden

    def _compute_pixel_control_loss(
        self, sequences: SequenceBatch, frames: tf.Tensor, hidden: tf.Tensor, actions: tf.Tensor
    ) -> tf.Tensor:
        """Returns [steps, batch]: dueling n-step Q-learning per cell, rewarded by the cell's change."""
        outputs = tf.reshape(
            self.heads["pixel_control"](hidden), [*hidden.shape[:2], -1, 1 + actions.shape[-1]]
        )
        q_values = outputs[..., :1] + outputs[..., 1:] - tf.reduce_mean(outputs[..., 1:], -1, keepdims=True)
        changes = compute_cell_changes(frames[..., -self._frame_channels :], self._grid_shape)
        max_q_values = tf.stop_gradient(tf.reduce_max(q_values, -1))
        targets = sequences.compute_returns(changes, max_q_values, self._settings.pixel_control_gamma)
        td_errors = tf.reduce_sum(q_values[:-1] * actions[:, :, None], -1) - targets
        return 0.5 * tf.reduce_sum(tf.square(td_errors), -1)

    def _compute_value_replay_loss(self, sequences: SequenceBatch, features: tf.Tensor) -> tf.Tensor:
        """Returns the value loss [steps, batch]. An LSTM starts each sequence from a zero state."""
        policy = self._policy
        shape = sequences.valid.shape
        action, reward = nests.reshape_leading(
            (sequences.action, sequences.reward), 2, [shape.num_elements()]
        )
        states = policy.record_transition(policy.initial_state(shape.num_elements()), action, reward)
        _, values = policy.unroll(features, nests.reshape_leading(states, 1, shape), tf.zeros(shape, tf.bool))
        values = tf.reshape(values, shape)
        targets = sequences.compute_returns(sequences.reward[1:], tf.stop_gradient(values), self._gamma)
        return 0.5 * tf.square((values[:-1] - targets) / policy.value_head.scale)
