"""A linear model of the recent history, corrected by a mixture density network and trained on rollouts."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from worldmodel_rl.config.network_settings import ModelSettings
from worldmodel_rl.core import nests, random
from worldmodel_rl.core.coding import Flat
from worldmodel_rl.models import arx
from worldmodel_rl.models.experience import Experience, Transition
from worldmodel_rl.models.history.encoder import HistoryEncoder, HistoryState
from worldmodel_rl.models.history.exogenous import ExogenousSequences
from worldmodel_rl.models.holdout import HoldoutSplit
from worldmodel_rl.models.vector_encoder import clip_features
from worldmodel_rl.models.vector_model import VectorModel
from worldmodel_rl.models.world_model import Prediction
from worldmodel_rl.nets.variables import read_module
from worldmodel_rl.replay.buffer import NO_INDEX, ReplayBuffer

_ROLLOUT_LENGTH = 32
_STEPS_PER_ROLLOUT = 16  # One in this many steps of a batch also starts a rollout.
_STEPS_PER_TRUNCATION = 16  # One in this many loses its older history, as in a what-if from a short one.
_CORRECTION_GAIN = 3.0  # The unit of the network's correction, in residual standard deviations.
_INPUT_GAIN = 0.3  # Small first-layer weights keep the correction smooth in its many correlated inputs.
_MIN_RESIDUAL_STD = 0.02  # In standard deviations of the one-step change.
# The linear path extrapolates better, so the correction must cut the rollout loss to this fraction.
_MAX_CORRECTED_LOSS_RATIO = 0.85
_NEGLIGIBLE_NOISE_FRACTION = 0.5
_LOCATE_CHUNK_SIZE = 256
_CACHE_CHUNK_SIZE = 16384
# An extreme value is a physical or sensor limit if it is this frequent, and far more so than its neighbor.
_MIN_SATURATED_FRACTION = 0.01
_MIN_SATURATED_COUNT_RATIO = 5


class RolloutBatch(NamedTuple):
    """Single steps [members, batch, ...] and real sequences [members, rollouts, time, ...].

    Attributes:
        transitions: The single steps.
        inputs: The network's inputs at each real step of the sequences.
        deltas: The real change of the endogenous continuous columns, as `delta_normalizer` scales it.
        values: Their real values after the step, in the env's units.
        is_valid: 0.0 at suspect steps and after a sequence has ended, and 1.0 otherwise.
    """

    transitions: Transition
    inputs: tf.Tensor
    deltas: tf.Tensor
    values: tf.Tensor
    is_valid: tf.Tensor


class HistoryExperience(Experience):
    """Also holds the network's inputs and targets at each step, which `HistoryModel.fit` computes."""

    inputs: np.ndarray
    deltas: np.ndarray


class HistoryModel(VectorModel):
    """The vector model for states with history or exogenous columns.

    Each member starts as a ridge regression on its training steps, and the network's correction is kept only
    if it improves held-out rollouts. The loss adds the error of multi-step rollouts of the mean to the
    one-step likelihood. The sampled noise is an innovation: it enters the history, and later steps discount
    it as they discount real measurements, so sensor noise does not accumulate.
    """

    encoder: HistoryEncoder

    def __init__(self, rng: np.random.Generator, encoder: HistoryEncoder, settings: ModelSettings) -> None:
        super().__init__(rng, encoder, settings)
        self._holdout = HoldoutSplit(settings, self.members)
        size = encoder.coding.num_reals
        input_size = self.dynamics.layers[0].kernel.shape[-2]
        self.linear_weights = tf.Variable(tf.zeros([self.members, input_size, size]), trainable=False)
        self.linear_bias = tf.Variable(tf.zeros([self.members, 1, size]), trainable=False)
        self.residual_std = tf.Variable(tf.ones([size]), trainable=False)
        self.linear_fallback = tf.Variable(0.0, trainable=False)  # At 1, the network models only the noise.
        self._endogenous_columns = np.flatnonzero(~encoder.exogenous.real_mask)
        rollout_shape = [_ROLLOUT_LENGTH, len(self._endogenous_columns)]
        self.inverse_rollout_error = tf.Variable(tf.zeros(rollout_shape), trainable=False)
        self.exogenous_sequences = ExogenousSequences(encoder.exogenous.count)
        self._compiled_locate = nests.make_tf_function(self._locate_exogenous)
        self._compiled_rollout_losses = nests.make_tf_function(self._compute_rollout_losses, xla=False)
        for torso in (self.dynamics, self.joint_torso):
            torso.layers[0].kernel.assign(_INPUT_GAIN * torso.layers[0].kernel)
        # The components are equally likely and their means cancel, so the initial mean is the linear one.
        bias = self.mixture_head.bias.numpy().reshape(self.members, settings.num_modes, -1)
        bias = (bias - bias.mean(axis=1, keepdims=True)) / _CORRECTION_GAIN
        bias[..., 0] = 0
        self.mixture_head.bias.assign(bias.reshape(self.mixture_head.bias.shape))
        self.mixture_head.kernel.assign(tf.zeros_like(self.mixture_head.kernel))

    def make_experience(self, replay: ReplayBuffer) -> HistoryExperience:
        return HistoryExperience(replay, self.encoder)

    def fit(self, experience: Experience) -> None:
        assert isinstance(experience, HistoryExperience)
        super().fit(experience)
        self.linear_fallback.assign(0.0)
        replay = experience.replay
        latest = experience.get_all_states().latest
        steps = replay.get_step_indices()
        self._fit_saturation(latest.reals[steps])
        if self.encoder.exogenous.count:
            self.exogenous_sequences.fit(self.encoder.exogenous.get_values(latest).numpy(), replay["next"])
        series = self.encoder.make_time_series(replay, latest)
        validation = arx.cross_validate_arx(series, steps, self.encoder.history_length, _ROLLOUT_LENGTH)
        self._cache_inputs(experience)
        self._fit_linear_path(
            experience, series.select_fit_steps(steps, self.encoder.history_length), validation.penalty
        )
        self._fit_rollout_errors(validation.errors)

    def finish_training(self, validation_batches: Sequence[RolloutBatch]) -> None:
        """Keeps the network's correction of the mean only if it clearly improves held-out rollouts."""
        losses = []
        for fallback in (0.0, 1.0):
            self.linear_fallback.assign(fallback)
            losses.append(np.mean([self._compiled_rollout_losses(batch) for batch in validation_batches]))
        self.linear_fallback.assign(float(losses[0] >= _MAX_CORRECTED_LOSS_RATIO * losses[1]))

    def prepare_start_states(self, states: HistoryState, rng: np.random.Generator) -> HistoryState:
        if not self.encoder.exogenous.count:
            return states
        values = self.encoder.exogenous.get_values(states.latest).numpy()
        chunk_count = -(-len(values) // _LOCATE_CHUNK_SIZE)
        chunks = np.resize(values, [chunk_count, _LOCATE_CHUNK_SIZE, values.shape[1]])
        positions = [self._compiled_locate(chunk, random.sample_seed(rng)) for chunk in chunks]
        return states._replace(exogenous_position=np.concatenate(positions)[: len(values)])

    def examples(self, experience: Experience, indices: np.ndarray) -> RolloutBatch:
        assert isinstance(experience, HistoryExperience)
        replay = experience.replay
        first_steps = indices[..., ::_STEPS_PER_ROLLOUT]
        rows = replay.get_sequence_indices(first_steps.ravel(), _ROLLOUT_LENGTH).T.reshape(
            *first_steps.shape, -1
        )
        # A rollout ends where it would cross between its member's training and held-out steps.
        members = np.arange(self.members)[:, None, None]
        is_held_out = self._holdout.is_in_held_out_block(replay, rows, members)
        is_valid = np.logical_and.accumulate((rows != NO_INDEX) & (is_held_out == is_held_out[..., :1]), -1)
        rows = np.where(is_valid, rows, rows[..., :1])
        if replay.repairs:
            is_valid &= np.isin(rows, replay.get_step_indices())
        return RolloutBatch(
            experience.get_transitions(indices),
            experience.inputs.take(rows, axis=0),
            experience.deltas.take(rows, axis=0)[..., self._endogenous_columns],
            experience.get_all_states().latest.reals.take(rows, axis=0)[..., self._endogenous_columns],
            is_valid.astype(np.float32),
        )

    def augment_batch(self, examples: RolloutBatch, rng: np.random.Generator) -> RolloutBatch:
        state = examples.transitions.state
        subset = np.s_[:, :, 1::_STEPS_PER_TRUNCATION]
        counts = state.observation_count[subset]
        # The count of observations is log-uniform, so a single observation is the most frequent case.
        np.minimum(counts, (self.encoder.history_length + 1) ** rng.random(counts.shape) // 1, out=counts)
        lags = np.minimum(np.arange(1, self.encoder.history_length + 1), counts[..., None] - 1).astype(int)
        for latest, past in zip(state.latest, state.past, strict=True):
            window = np.concatenate([latest[subset][..., None, :], past[subset]], axis=-2)
            past[subset] = np.take_along_axis(window, lags[..., None], axis=-2)
        return examples

    def loss(self, examples: RolloutBatch) -> tf.Tensor:
        transitions = examples.transitions
        state = self.encoder.condition_on_exogenous(transitions.state, transitions.next_state)
        step_losses = super().loss(transitions._replace(state=state))
        rollout_losses = self._compute_rollout_losses(examples)
        rollout_indices = np.arange(step_losses.shape[1]) // _STEPS_PER_ROLLOUT
        return step_losses + tf.gather(rollout_losses, rollout_indices, axis=1)

    def distance(self, state: HistoryState, other: HistoryState) -> tf.Tensor:
        """Returns the root mean square difference [batch] of the endogenous columns, in standard units."""
        normalize = self.encoder.get_normalized_observation
        is_endogenous = (~self.encoder.exogenous.input_mask).astype(np.float32)
        squared_errors = tf.square(normalize(state) - normalize(other)) * is_endogenous
        return tf.sqrt(tf.reduce_sum(squared_errors, axis=-1) / max(1.0, is_endogenous.sum()))

    def uncertainty(self, state: HistoryState, action: tf.Tensor) -> tf.Tensor:
        # Where the next exogenous values are unknown, the current ones stand in for them.
        persistent = self.encoder.condition_on_exogenous(state, state)
        return super().uncertainty(nests.where(state.has_next_exogenous, state, persistent), action)

    def get_negligible_uncertainty(self) -> float:
        """Returns a fraction of the noise if the mean is linear.

        Linear members agree so closely on their data that any new state would be a large multiple of that.
        """
        noise = (
            tf.cast(self.residual_std * self._get_predicted_mask(), tf.float64) * self.delta_normalizer.std
        )
        normalized = tf.math.divide_no_nan(noise, self.encoder.normalizer.std).numpy()
        root_mean_square = np.sqrt(np.sum(normalized**2) / self._coding.width)
        return float(self.linear_fallback) * _NEGLIGIBLE_NOISE_FRACTION * float(root_mean_square)

    def _sample_step(self, state: HistoryState, action: tf.Tensor, seed: random.Seed) -> Prediction:
        if not self.encoder.exogenous.count:
            return super()._sample_step(state, action, seed)
        locate_seed, step_seed = random.split(seed, 2)
        is_unknown = (state.exogenous_position == 0) & ~state.has_next_exogenous
        located = tf.cond(
            tf.reduce_any(is_unknown),
            lambda: self._locate_exogenous(self.encoder.exogenous.get_values(state.latest), locate_seed),
            lambda: tf.ones_like(state.exogenous_position),
        )
        positions = tf.where(state.exogenous_position == 0, located, state.exogenous_position)
        next_rows, recorded = self.exogenous_sequences.get_next(positions - 1)
        values = tf.where(state.has_next_exogenous[..., None], state.next_exogenous, recorded)
        prediction = super()._sample_step(state._replace(next_exogenous=values), action, step_seed)
        next_positions = tf.where(state.has_next_exogenous, tf.zeros_like(next_rows), next_rows + 1)
        return prediction._replace(state=prediction.state._replace(exogenous_position=next_positions))

    def _locate_exogenous(self, values: tf.Tensor, seed: random.Seed) -> tf.Tensor:
        return self.exogenous_sequences.find_rows(values, seed) + 1

    def _make_next_state(self, state: HistoryState, action: tf.Tensor, observation: Flat) -> HistoryState:
        observation = self.encoder.exogenous.set_values(observation, state.next_exogenous)
        return self.encoder.update_state(state, action, observation)

    def _make_inputs(self, state: HistoryState, action: tf.Tensor) -> tf.Tensor:
        inputs = [self.encoder.get_model_features(state), action]
        if self.encoder.exogenous.count:
            upcoming = self.encoder.exogenous.set_values(state.latest, state.next_exogenous)
            delta = clip_features(self.delta_normalizer.normalize(upcoming.reals - state.latest.reals))
            change = self._coding.make_network_input(delta, upcoming.choices)
            inputs.append(tf.gather(change, np.flatnonzero(self.encoder.exogenous.input_mask), axis=-1))
        return tf.concat(inputs, axis=-1)

    def _embed_transition(
        self, inputs: tf.Tensor, state: HistoryState, next_state: HistoryState
    ) -> tf.Tensor:
        return super()._embed_transition(clip_features(inputs), state, next_state)

    def _get_predicted_mask(self) -> tf.Tensor:
        return super()._get_predicted_mask() * (~self.encoder.exogenous.real_mask).astype(np.float32)

    def _predict_mixture(self, inputs: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        mixture_logits, components = super()._predict_mixture(clip_features(inputs))
        size = self._coding.num_reals
        linear = (inputs @ self.linear_weights + self.linear_bias)[..., None, :]
        corrections = _CORRECTION_GAIN * self.residual_std * components[..., :size]
        mean_correction = tf.reduce_sum(tf.nn.softmax(mixture_logits)[..., None] * corrections, -2, True)
        mean = linear + corrections - self.linear_fallback * mean_correction
        log_scale = components[..., size : 2 * size] + tf.math.log(self.residual_std)
        # An exogenous column has no loss, so its output would otherwise count as disagreement of the members.
        parameters = [mean * self._get_predicted_mask(), log_scale, components[..., 2 * size :]]
        return mixture_logits, tf.concat(parameters, axis=-1)

    def _compute_rollout_losses(self, examples: RolloutBatch) -> tf.Tensor:
        """Returns the pseudo-Huber loss [members, rollouts], in units of the linear model's error.

        The inputs are linear in the observations. So a rollout only carries its recent errors, and adds their
        effect to the real inputs. Discrete and exogenous columns keep their real values.
        """
        columns = self._endogenous_columns
        if not len(columns):
            return tf.zeros(examples.is_valid.shape[:2])
        delta_std = tf.gather(self.delta_normalizer.std, columns)
        jacobian = self.encoder.compute_feature_jacobian(columns, delta_std)
        jacobian = tf.pad(jacobian, [(0, 0), (0, examples.inputs.shape[-1] - jacobian.shape[1])])
        min_errors, max_errors = (
            tf.cast(tf.math.divide_no_nan(tf.gather(bound, columns) - examples.values, delta_std), tf.float32)
            for bound in (self.low, self.high)
        )
        model = read_module(self)
        selection = np.eye(self._coding.num_reals, dtype=np.float32)[:, columns]

        def update_errors(errors: tf.Tensor, step: tuple[tf.Tensor, ...]) -> tf.Tensor:
            """`errors` is [members, rollouts, (history_length + 1) * columns], newest first."""
            real_inputs, real_delta, min_error, max_error = step
            mixture_logits, components = model._predict_mixture(real_inputs + errors @ jacobian)
            means = components[..., : self._coding.num_reals]
            delta = tf.reduce_sum(tf.nn.softmax(mixture_logits)[..., None] * means, axis=-2)
            if len(columns) < self._coding.num_reals:
                delta @= selection
            error = tf.clip_by_value(errors[..., : len(columns)] + delta - real_delta, min_error, max_error)
            return tf.concat([error, errors[..., : -len(columns)]], axis=-1)

        sequences = (examples.inputs, examples.deltas, min_errors, max_errors)
        steps = tuple(tf.transpose(values, [2, 0, 1, 3]) for values in sequences)
        initial_errors = tf.zeros([*examples.is_valid.shape[:2], jacobian.shape[0]])
        errors = tf.transpose(
            tf.scan(update_errors, steps, initial_errors)[..., : len(columns)], [1, 2, 0, 3]
        )
        losses = tf.reduce_sum(tf.sqrt(1 + tf.square(errors * self.inverse_rollout_error)) - 1, axis=-1)
        mean_length = tf.reduce_mean(tf.reduce_sum(examples.is_valid, axis=-1), axis=-1, keepdims=True)
        return tf.reduce_sum(losses * examples.is_valid, axis=-1) / mean_length

    def _cache_inputs(self, experience: HistoryExperience) -> None:
        row_count = len(experience.replay)
        experience.inputs = np.zeros([row_count, self.linear_weights.shape[1]], np.float32)
        experience.deltas = np.zeros([row_count, self._coding.num_reals], np.float32)
        steps = experience.replay.get_step_indices(include_suspect=True)
        for chunk in np.split(steps, range(_CACHE_CHUNK_SIZE, len(steps), _CACHE_CHUNK_SIZE)):
            state, action, next_state, *_ = experience.get_transitions(chunk)
            state = self.encoder.condition_on_exogenous(state, next_state)
            experience.inputs[chunk] = self._make_inputs(state, self.encoder.actions.to_features(action))
            experience.deltas[chunk] = self._compute_normalized_delta(state, next_state)

    def _fit_linear_path(self, experience: HistoryExperience, steps: np.ndarray, penalty: float) -> None:
        inputs = experience.inputs[steps]
        targets = experience.deltas[steps]
        maps = []
        for member in range(self.members):
            is_training = np.isin(steps, self._holdout.split_indices(experience.replay, steps, member)[0])
            maps += arx.fit_ridge(inputs[is_training], targets[is_training], (penalty,))
        weights, biases = (np.stack(values).astype(np.float32) for values in zip(*maps, strict=True))
        self.linear_weights.assign(weights)
        self.linear_bias.assign(biases[:, None])
        residuals = inputs @ weights + biases[:, None] - targets
        self.residual_std.assign(np.clip(residuals.std(axis=(0, 1)), _MIN_RESIDUAL_STD, 1))

    def _fit_rollout_errors(self, arx_errors: np.ndarray) -> None:
        """Sets the unit of the rollout loss from the linear model's errors [time, endogenous columns]."""
        columns = self._endogenous_columns
        errors = arx_errors[:, : len(columns)] * self.encoder.normalizer.std.numpy()[columns]
        delta_std = self.delta_normalizer.std.numpy()[columns]
        min_errors = _MIN_RESIDUAL_STD * np.sqrt(np.arange(1, _ROLLOUT_LENGTH + 1))[:, None] * delta_std
        inverse_errors = tf.math.divide_no_nan(delta_std, np.maximum(errors, min_errors))
        self.inverse_rollout_error.assign(tf.cast(inverse_errors, tf.float32))

    def _fit_saturation(self, values: np.ndarray) -> None:
        """Tightens the bounds of each column of `values` [steps, n] that saturates, as a full tank does."""
        for bound, sign in ((self.low, 1), (self.high, -1)):
            limits = bound.numpy()
            for column, column_values in enumerate(values.T):
                distinct, counts = np.unique(sign * column_values, return_counts=True)
                min_count = max(
                    _MIN_SATURATED_FRACTION * len(values),
                    _MIN_SATURATED_COUNT_RATIO * counts[1:3].max(initial=1),
                )
                if len(distinct) > 1 and counts[0] >= min_count:
                    limits[column] = sign * distinct[0]
            bound.assign(limits)
