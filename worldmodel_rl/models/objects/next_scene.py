"""The distribution of the next scene, parameterized by network outputs in the batch-last layout."""

import numpy as np
import tensorflow as tf

from worldmodel_rl.core import nests, random
from worldmodel_rl.models.objects.features import SLOT_PATCH_SIZE, ObjectFeatureExtractor
from worldmodel_rl.models.objects.perception.scene import Scene
from worldmodel_rl.models.objects.perception.tracker import MAX_MATCH_COST
from worldmodel_rl.models.objects.state import ObjectState
from worldmodel_rl.nets import distributions

# Mixture components for an object that appears or jumps: anywhere in the frame, or next to the player.
_NUM_JUMP_MODES = 2
_OUTPUTS_PER_MODE = 10  # The logit, the tilt, and four (y, x) pairs.
_MIN_LOG_SCALE = -1.2  # For a position in pixels. Detection is not much more precise than this.
_SIZE_WEIGHT = 0.5
_TILT_WEIGHT = 5.0
_TERRAIN_WEIGHT = 0.25
_PLAYER_WEIGHT = 2.0
_PERSISTENCE_LOGIT = 5.0  # Biases an untrained model toward unchanged objects and terrain.
_MAX_TERRAIN_THRESHOLD = 4.0  # A cell whose logit exceeds this in magnitude is sampled deterministically.
_MAX_BETA_NLL_WEIGHT = 8.0


def get_slot_output_size(num_motion_modes: int) -> int:
    """Returns the output count per slot: presence, the mixture parameters, and the nearby terrain cells."""
    return 1 + _OUTPUTS_PER_MODE * (num_motion_modes + _NUM_JUMP_MODES) + SLOT_PATCH_SIZE**2


class NextSceneDistribution:
    """Bernoulli presence and a Laplace mixture over positions per slot, and Bernoulli terrain flips.

    In the mixture's modes an object keeps its velocity, stops or turns, or jumps.

    Args:
        feature_extractor: Provides the frame geometry and the fitted statistics of each slot.
        state: The current state, batch-last.
        slot_outputs: [get_slot_output_size(...), K, N].
        cell_logits: [N, cells]. The global context's logit that each terrain cell will be changed.
    """

    def __init__(
        self,
        feature_extractor: ObjectFeatureExtractor,
        state: ObjectState,
        slot_outputs: tf.Tensor,
        cell_logits: tf.Tensor,
    ) -> None:
        self._extractor = feature_extractor
        self._state = state
        modes = (slot_outputs.shape[0] - 1 - SLOT_PATCH_SIZE**2) // _OUTPUTS_PER_MODE
        present_logit, mode_logits, tilt_delta, *pairs, patch_logits = tf.split(
            slot_outputs, [1, modes, modes, *[2 * modes] * 4, -1]
        )
        shift, velocity_gain, raw_log_scale, size_delta = nests.reshape_leading(pairs, 1, [modes, 2])
        persistence_bias = _PERSISTENCE_LOGIT * (state.present - 0.5)
        self._is_jump_mode = (np.arange(modes) >= modes - _NUM_JUMP_MODES).astype(np.float32)[:, None, None]
        self._present_logit = present_logit[0] + persistence_bias  # [K, N]
        self._mode_logits = mode_logits - self._is_jump_mode * persistence_bias  # [modes, K, N]
        # Both [modes, 2, K, N].
        self._mean, self._log_scale = self._compute_position_parameters(shift, velocity_gain, raw_log_scale)
        # Size and tilt decay toward their defaults, so that small errors do not accumulate.
        base_size = (state.size + feature_extractor.median_size) / 2
        self._size = base_size + feature_extractor.length_scale * size_delta
        self._tilt = state.tilt / 2 + tilt_delta / 5
        self._flip_logit = self._compute_flip_logits(cell_logits, patch_logits)  # [N, rows, columns]

    def sample(self, seed: random.Seed) -> Scene:
        """Samples a batch-first next scene."""
        state = self._state
        perception = self._extractor.perception
        frame_size = self._extractor.frame_size
        present_seed, mode_seed, noise_seed, terrain_seed = random.split(seed, 4)
        is_present = self._present_logit > random.logistic(present_seed, state.present.shape)
        is_present &= (perception.slot_class >= 0)[:, None]
        mode = random.one_hot(mode_seed, self._mode_logits, axis=0)
        mean = tf.reduce_sum(mode[:, None] * self._mean, 0)
        log_scale = tf.reduce_sum(mode[:, None] * self._log_scale, 0)
        size = tf.reduce_sum(mode[:, None] * self._size, 0)
        tilt = tf.reduce_sum(mode * self._tilt, 0)
        # The scale of a motion mode is mostly epistemic uncertainty, and sampling it would add jitter. The
        # scale of a jump is aleatoric, so only jumps get noise.
        is_jump = (tf.reduce_sum(mode * self._is_jump_mode, 0) > 0) | (state.present == 0)
        noise = tf.where(is_jump, 0.7 * tf.exp(log_scale) * random.logistic(noise_seed, mean.shape), 0.0)
        position = tf.minimum(tf.maximum(mean + noise, 0.0), frame_size - 1)
        # As in the tracker, a displacement that is too large for the object's class is not a velocity.
        displacement = position - state.position
        max_speed = tf.transpose(perception.tracker.max_speed)[..., None]
        is_continued = (state.present > 0) & (tf.norm(displacement / max_speed, axis=0) < MAX_MATCH_COST)
        # All cells use one threshold, so that cells with equal logits flip together.
        threshold = random.logistic(terrain_seed, [state.terrain.shape[0], 1, 1])
        threshold = tf.clip_by_value(threshold, -_MAX_TERRAIN_THRESHOLD, _MAX_TERRAIN_THRESHOLD)
        objects = {
            "present": tf.cast(is_present, tf.float32),
            "position": tf.where(is_present, position, state.position),
            "size": tf.where(is_present, tf.minimum(tf.maximum(size, 1.0), frame_size), state.size),
            "velocity": tf.where(is_present & is_continued, displacement, 0.0),
            "missed_frames": tf.zeros_like(state.missed_frames),
            "tilt": tf.where(is_present, tf.clip_by_value(tilt, -1.0, 1.0), state.tilt),
        }
        terrain = tf.cast(state.terrain != (self._flip_logit > threshold), tf.float32)
        return Scene(**tf.nest.map_structure(tf.transpose, objects), terrain=terrain)

    def compute_log_likelihood(self, next_state: ObjectState) -> tf.Tensor:
        """Returns [N] for the batch-last `next_state`, with the player weighted up and the terrain down."""
        mode_log_prob = distributions.laplace_log_prob(next_state.position, self._mean, self._log_scale)
        # The gradient is smallest where the scale is large, so constant motion would dominate bounces.
        # Beta-NLL (Seitzer et al. 2022) rescales the gradient, and leaves the mode probabilities unchanged.
        beta_weight = tf.minimum(2 * tf.exp(self._log_scale), _MAX_BETA_NLL_WEIGHT)
        mode_log_prob = tf.stop_gradient(beta_weight) * (
            mode_log_prob - tf.stop_gradient(mode_log_prob)
        ) + tf.stop_gradient(mode_log_prob)
        mode_log_prob = tf.reduce_sum(
            mode_log_prob - _SIZE_WEIGHT * tf.abs(next_state.size - self._size), axis=1
        )
        mode_log_prob -= _TILT_WEIGHT * tf.abs(next_state.tilt - self._tilt)
        slot_log_prob = distributions.bernoulli_log_prob(next_state.present, self._present_logit)
        slot_log_prob += next_state.present * distributions.mixture_log_prob(
            self._mode_logits, mode_log_prob, axis=0
        )
        slot_class = self._extractor.perception.slot_class[:, None]
        slot_weight = tf.where(slot_class == 0, _PLAYER_WEIGHT, tf.cast(slot_class > 0, tf.float32))
        object_log_prob = tf.reduce_sum(slot_weight * slot_log_prob, 0)
        flips = tf.cast(self._state.terrain != next_state.terrain, tf.float32)
        cell_log_prob = distributions.bernoulli_log_prob(flips, self._flip_logit)
        return object_log_prob + _TERRAIN_WEIGHT * tf.reduce_sum(cell_log_prob, axis=[1, 2])

    def compute_position_deviation(self, members: int) -> tf.Tensor:
        """Returns [N / members]: the mean absolute deviation of the positions in pixels, summed over slots.

        The batch must be the concatenated predictions of `members` ensemble members for the same states.
        """

        def merge_members(values: tf.Tensor) -> tf.Tensor:
            return tf.concat(tf.split(values, members, axis=-1), axis=0)

        weight = tf.nn.softmax(self._mode_logits, axis=0)[:, None] * self._state.present / members
        weight = merge_members(weight)
        mean = merge_members(self._mean)
        log_scale = merge_members(self._log_scale)
        deviation = tf.abs(mean - tf.reduce_sum(weight * mean, axis=0)) + tf.exp(log_scale)
        return tf.reduce_sum(weight * deviation, axis=[0, 1, 2])

    def _compute_position_parameters(
        self, shift: tf.Tensor, velocity_gain: tf.Tensor, raw_log_scale: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns the mean and log scale of each mode, as offsets from a fixed anchor per mode."""
        state = self._state
        length_scale = self._extractor.length_scale
        frame_size = self._extractor.frame_size
        mode_count = shift.shape[0]
        # Per mode: the weights of the position, the velocity and the player's position; a bias; a scale.
        motion_modes = [
            (1, int(mode < 2 or mode % 2), 0, 0, length_scale / 2)
            for mode in range(mode_count - _NUM_JUMP_MODES)
        ]
        jump_modes = [(0, 0, 0, frame_size / 2, frame_size / 4), (0, 0, 1, 0, 3 * length_scale)]
        position_weight, velocity_weight, player_weight, bias, scale = (
            np.array([np.broadcast_to(value, frame_size.shape) for value in column], np.float32)
            for column in zip(*motion_modes, *jump_modes, strict=True)
        )
        # Mode 0 has exactly constant velocity, since a learned offset would make the speed drift.
        is_learned = np.sign(np.arange(mode_count, dtype=np.float32))[:, None, None, None]
        shift = shift * is_learned
        velocity_gain = velocity_gain * is_learned
        anchor = (
            position_weight * state.position
            + (velocity_weight + velocity_gain) * state.velocity
            + player_weight * state.position[:, :1]
        )
        log_scale = distributions.bounded_log_scale(raw_log_scale + np.log(scale), _MIN_LOG_SCALE)
        return anchor + bias + scale * shift, tf.minimum(log_scale, np.log(frame_size))

    def _compute_flip_logits(self, cell_logits: tf.Tensor, patch_logits: tf.Tensor) -> tf.Tensor:
        """Returns each cell's logit of flipping, from the global `cell_logits` and the objects near it."""
        state = self._state
        indices = self._extractor.get_patch_indices(state.position + state.velocity, SLOT_PATCH_SIZE)
        indices = tf.reshape(indices, [-1, 1])
        updates = tf.reshape(4 * patch_logits * state.present, [-1])
        changed_logit = tf.reshape(
            tf.tensor_scatter_nd_add(tf.reshape(cell_logits, [-1]), indices, updates), state.terrain.shape
        )
        return tf.where(state.terrain, -changed_logit, changed_logit) - 2 * _PERSISTENCE_LOGIT
