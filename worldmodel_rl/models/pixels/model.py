"""The world models of SimPLe (Kaiser et al. 2020), which predict every pixel of the next frame."""

import math
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from worldmodel_rl.config.hparams import HParams
from worldmodel_rl.config.network_settings import ModelSettings
from worldmodel_rl.core import nests, random
from worldmodel_rl.core.nests import Nest
from worldmodel_rl.models.experience import Experience
from worldmodel_rl.models.pixels.discrete_latent import DiscreteLatent
from worldmodel_rl.models.pixels.heads import L2PixelHead, SoftmaxPixelHead
from worldmodel_rl.models.pixels.state import PixelEncoder, PixelExperience, PixelState
from worldmodel_rl.models.pixels.unet import (
    FiLM,
    UNetDecoder,
    UNetEncoder,
    get_downsampled_size,
    get_level_widths,
)
from worldmodel_rl.models.reward_termination import RewardTerminationHead
from worldmodel_rl.models.world_model import Prediction, WorldModel
from worldmodel_rl.nets.convolutions import Conv
from worldmodel_rl.nets.layers import Dense, layer_norm, lstm_step
from worldmodel_rl.replay.buffer import NO_INDEX, ReplayBuffer

_SUMMARY_SIZE = 128
_PIXELS_PER_OUTCOME_WEIGHT = 32  # The reward and termination loss has the weight frame size / this.


class FrameSequenceBatch(NamedTuple):
    """Real states and the steps that followed. All fields but `state` and `seed` are [..., batch, time]."""

    state: PixelState
    seed: tf.Tensor
    action: Nest
    frame: tf.Tensor
    reward: tf.Tensor
    terminated: tf.Tensor
    life_lost: tf.Tensor
    valid: tf.Tensor  # False after the end of the episode.
    use_prediction: tf.Tensor  # Whether the next step reads the predicted frame instead of the real one.


class _ForwardPass(NamedTuple):
    """The activations of one step."""

    state: PixelState  # The input state with its new recurrent state.
    feature_map: tf.Tensor  # [batch, height, width, n]: the input of the pixel head
    summary: tf.Tensor  # [batch, n]: the input of the reward and termination head
    kl_loss: tf.Tensor  # [batch], or 0.0 if no posterior was sampled


def get_recurrent_state_shape(
    frame_shape: tuple[int, ...], settings: ModelSettings, *, is_recurrent: bool
) -> list[int]:
    """Returns the shape of `PixelState.recurrent_state`, which has an output and a cell for each LSTM."""
    widths = get_level_widths(settings.hidden_size, settings.num_compress_steps, settings.filter_double_steps)
    lstm_count = settings.num_layers if is_recurrent else 0
    return [*get_downsampled_size(frame_shape, settings.num_compress_steps), 2 * lstm_count * widths[-1]]


class PixelModel(WorldModel):
    """A convolutional U-Net, whose variants differ in the bottleneck.

    Args:
        rng: The generator of the initial weights.
        encoder: The frame stack.
        hparams: Supplies the model settings and `intrinsic_reward_scale`.
        is_stochastic: Whether the bottleneck is conditioned on latent bits.
        is_recurrent: Whether the bottleneck has convolutional LSTMs instead of residual layers.
    """

    encoder: PixelEncoder
    is_compute_heavy = True

    def __init__(
        self,
        rng: np.random.Generator,
        encoder: PixelEncoder,
        hparams: HParams,
        *,
        is_stochastic: bool,
        is_recurrent: bool,
    ) -> None:
        super().__init__(encoder)
        settings = hparams.model
        self._settings = settings
        self._is_recurrent = is_recurrent
        self._has_intrinsic_reward = hparams.intrinsic_reward_scale > 0
        widths = get_level_widths(
            settings.hidden_size, settings.num_compress_steps, settings.filter_double_steps
        )
        channels = widths[-1]
        action_size = encoder.actions.width
        bottleneck_size = math.prod(encoder.recurrent_state_shape[:2]) * channels

        self.contracting_path = UNetEncoder(rng, encoder.feature_spec.shape, widths)
        self.action_film = FiLM(rng, action_size, channels)
        self.binary_latent = None
        if is_stochastic:
            self.binary_latent = DiscreteLatent(rng, encoder.frame_shape, bottleneck_size, settings)
            self.latent_film = FiLM(rng, settings.latent_bits, channels)
        layer_channels = (2 * channels, 4 * channels) if is_recurrent else (channels, channels)
        self.layers = [Conv(rng, *layer_channels, kernel_size=3) for _ in range(settings.num_layers)]
        self.expanding_path = UNetDecoder(rng, widths, action_size, encoder.feature_spec.shape[-1])
        assert settings.loss_cutoff is not None
        head_class = SoftmaxPixelHead if settings.pixel_loss == "softmax" else L2PixelHead
        self.pixel_head = head_class(rng, widths[0], encoder.frame_shape[-1], settings.loss_cutoff)
        self.summary_layer = Dense(rng, bottleneck_size + widths[0], _SUMMARY_SIZE)
        self.outcome_head = RewardTerminationHead(rng, _SUMMARY_SIZE, members=None)
        self.update_count = tf.Variable(0, dtype=tf.int64, trainable=False)

    def fit(self, experience: Experience) -> None:
        assert isinstance(experience, PixelExperience)
        self.outcome_head.fit(experience)
        self.pixel_head.fit(experience.levels_seen)

    def predict(self, state: PixelState, action: Nest, seed: random.Seed) -> Prediction:
        latent_seed, outcome_seed = random.split(seed, 2)
        state, feature_map, summary, _ = self._run_network(state, action, latent_seed)
        state = self._append_frame(state, self.pixel_head.predict_frame(feature_map))
        if self._has_intrinsic_reward:
            state = state._replace(uncertainty=self.pixel_head.compute_uncertainty(feature_map))
        return Prediction(state, *self.outcome_head.sample(summary, outcome_seed))

    def make_experience(self, replay: ReplayBuffer) -> PixelExperience:
        return PixelExperience(replay, self.encoder)

    def examples(self, experience: Experience, indices: np.ndarray) -> FrameSequenceBatch:
        assert isinstance(experience, PixelExperience)
        replay = experience.replay
        sequence_indices = replay.get_sequence_indices(indices.ravel(), self._settings.sequence_length)
        sequence_indices = sequence_indices.T.reshape(*indices.shape, -1)
        valid = sequence_indices != NO_INDEX
        padded_indices = np.where(valid, sequence_indices, indices[..., None])
        return FrameSequenceBatch(
            experience.get_states(replay["previous"][indices]),
            indices.astype(np.uint64),
            replay.get_actions(padded_indices),
            experience.get_frames(padded_indices),
            *experience.get_outcomes(padded_indices),
            valid=valid,
            use_prediction=np.zeros(valid.shape, bool),
        )

    def augment_batch(self, batch: FrameSequenceBatch, rng: np.random.Generator) -> FrameSequenceBatch:
        """Applies scheduled sampling (Bengio et al. 2015), and sets random input pixels to the median."""
        settings = self._settings
        frames = batch.state.frames
        progress = int(self.update_count.assign_add(len(frames))) / settings.scheduled_sampling_steps
        if settings.input_noise:
            median = np.median(frames[..., ::4, ::4, :], axis=(-3, -2), keepdims=True).astype(np.uint8)
            frames = np.where(rng.random([*frames.shape[:-1], 1]) < settings.input_noise, median, frames)
        return batch._replace(
            state=batch.state._replace(frames=frames),
            seed=rng.integers(2**64, size=batch.seed.shape, dtype=np.uint64),
            use_prediction=rng.random(batch.valid.shape) < min(progress, settings.scheduled_sampling_share),
        )

    def loss(self, batch: FrameSequenceBatch) -> tf.Tensor:
        """Returns the loss [1, batch], averaged over the time axis. Steps that are not `valid` add 0."""
        batch = nests.index(batch, 0)
        state = batch.state
        sequence_length = batch.valid.shape[1]
        total_loss = tf.zeros(batch.seed.shape)
        outcome_weight = math.prod(self.encoder.frame_shape) / _PIXELS_PER_OUTCOME_WEIGHT
        for time_index, seed in enumerate(random.split(batch.seed[0], sequence_length)):
            step = nests.index(batch._replace(state=(), seed=()), (slice(None), time_index))
            state, feature_map, summary, step_loss = self._run_network(state, step.action, seed, step.frame)
            step_loss += self.pixel_head.compute_loss(feature_map, step.frame)
            step_loss -= outcome_weight * self.outcome_head.log_likelihood(summary, step)
            total_loss += tf.where(step.valid, step_loss, 0.0)
            if time_index < sequence_length - 1:
                predicted_frame = self.pixel_head.predict_frame(feature_map)
                frame = nests.where(step.use_prediction, predicted_frame, step.frame)
                state = self._append_frame(state, frame)
        return total_loss[None] / sequence_length

    def uncertainty(self, state: PixelState, action: Nest) -> tf.Tensor:
        """Returns the negative log-probability [batch] of the predicted frame, for one latent sample."""
        forward_pass = self._run_network(state, action, tf.constant(0, tf.uint64))
        return self.pixel_head.compute_uncertainty(forward_pass.feature_map)

    def decode(self, state: PixelState) -> tf.Tensor:
        return state.frames[..., -self.encoder.frame_shape[-1] :]

    def distance(self, state: PixelState, other: PixelState) -> tf.Tensor:
        """Returns the mean absolute difference [batch] of the newest frames, as a fraction of 255."""
        frame = tf.cast(self.decode(state), tf.float32)
        other_frame = tf.cast(self.decode(other), tf.float32)
        return tf.reduce_mean(tf.abs(frame - other_frame), axis=[-3, -2, -1]) / 255

    def compute_intrinsic_reward(self, state: PixelState, scale: tf.Tensor) -> tf.Tensor:
        return tf.minimum(scale * state.uncertainty, 1.0)

    def _append_frame(self, state: PixelState, frame: tf.Tensor) -> PixelState:
        return self.encoder.update_state(state, None, frame)

    def _run_network(
        self, state: PixelState, action: Nest, seed: random.Seed, next_frame: tf.Tensor | None = None
    ) -> _ForwardPass:
        """Runs the U-Net. Latent bits come from the posterior if `next_frame` is given, else the prior."""
        batch_size = state.frames.shape[0]
        kl_loss = 0.0
        action = tf.reshape(
            self.encoder.actions.to_features(action), [batch_size, self.encoder.actions.width]
        )
        *skips, hidden = self.contracting_path(state.frames)
        hidden = self.action_film(hidden, action)
        if self.binary_latent:
            context = tf.reshape(hidden, [batch_size, -1])
            if next_frame is None:
                bits = self.binary_latent.sample_prior(context, seed)
            else:
                frame = self.decode(state)
                bits, kl_loss = self.binary_latent.sample_posterior(context, frame, next_frame, seed)
            hidden = self.latent_film(hidden, bits)
        hidden, recurrent_state = self._run_bottleneck(hidden, state.recurrent_state)
        feature_map = self.expanding_path(hidden, skips, action)
        pooled = [tf.reshape(hidden, [batch_size, -1]), tf.reduce_mean(feature_map, axis=[1, 2])]
        summary = tf.nn.relu(self.summary_layer(tf.concat(pooled, axis=-1)))
        return _ForwardPass(state._replace(recurrent_state=recurrent_state), feature_map, summary, kl_loss)

    def _run_bottleneck(self, hidden: tf.Tensor, recurrent_state: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns the bottleneck's output and the next recurrent state."""
        if not self._is_recurrent:
            for layer in self.layers:
                hidden = layer_norm(hidden + tf.nn.relu(layer(hidden)))
            return hidden, recurrent_state
        layer_states = tf.split(recurrent_state, len(self.layers), axis=-1)
        next_states: list[tf.Tensor] = []
        for layer, layer_state in zip(self.layers, layer_states, strict=True):
            output, cell = tf.split(layer_state, 2, axis=-1)
            output, cell = lstm_step(layer(tf.concat([hidden, output], axis=-1)), cell)
            next_states += [output, cell]
            hidden = layer_norm(hidden + 2 * output)
        return hidden, tf.concat(next_states, axis=-1)
