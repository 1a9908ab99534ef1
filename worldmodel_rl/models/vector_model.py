"""The world model for continuous, discrete and nested observations."""

import copy
import functools
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from worldmodel_rl.config.network_settings import ModelSettings
from worldmodel_rl.core import random
from worldmodel_rl.core.coding import Coding, Flat
from worldmodel_rl.core.nests import Nest
from worldmodel_rl.models.ensemble import Ensemble
from worldmodel_rl.models.experience import Experience, Transition
from worldmodel_rl.models.reward_termination import RewardTerminationHead
from worldmodel_rl.models.vector_encoder import VectorEncoder
from worldmodel_rl.models.world_model import Prediction
from worldmodel_rl.nets import distributions
from worldmodel_rl.nets.layers import MLP, Dense, get_activation
from worldmodel_rl.nets.normalizer import Normalizer

_MIN_LOG_SCALE = -5.0
_MAX_LOG_SCALE = 2.0
# Predicted values are clipped to the range of the data, extended on each side by this multiple of its width.
_EXTRAPOLATION_MARGIN = 1.0
# In standard deviations. A prediction that is clipped to a bound can be arbitrarily far from the real deltas.
_MAX_EMBEDDED_DELTA = 100.0
_MAX_ROUNDING_ERROR = 4  # In multiples of the machine epsilon times a column's largest value.
_MAX_CLOCK_JITTER = 0.1  # As a fraction of the mean delta.


class VectorModel(Ensemble):
    """An ensemble of mixture density networks (Bishop 1994) over the change in the observation.

    A step samples one mixture component and then all columns from it, so mutually exclusive outcomes are
    never blended.

    A skip connection from the inputs lets linear dynamics extrapolate beyond the data. For a wide observation
    it connects each column only to its own prediction, so that the weights are linear in the width.
    """

    encoder: VectorEncoder
    _predicts_mean = False

    def __init__(self, rng: np.random.Generator, encoder: VectorEncoder, settings: ModelSettings) -> None:
        super().__init__(encoder, settings.ensemble_size)
        coding = encoder.coding
        self._coding = coding
        self._component_count = settings.num_modes
        self._required_low = np.full(coding.num_reals, np.inf)
        self._required_high = np.full(coding.num_reals, -np.inf)
        self.delta_normalizer = Normalizer(coding.num_reals)
        self.low = tf.Variable(coding.low, trainable=False)
        self.high = tf.Variable(coding.high, trainable=False)

        input_size = self._make_inputs(encoder.initial_state(1), tf.zeros([1, encoder.actions.width])).shape[
            1
        ]
        activation = get_activation(settings.activation)
        make_mlp = functools.partial(MLP, rng, activation=activation, members=self.members)
        self.dynamics = make_mlp(input_size, settings.hidden_size, settings.num_layers)
        component_size = 1 + 2 * coding.num_reals + coding.num_logits
        self.diagonal_skip: tf.Variable | None = None
        if not has_dense_skip(coding, settings):
            self.has_large_examples = True
            self.diagonal_skip = tf.Variable(tf.zeros([self.members, 1, settings.num_modes, coding.width]))
        self.mixture_head = Dense(
            rng,
            settings.hidden_size + (input_size if self.diagonal_skip is None else 0),
            settings.num_modes * component_size,
            members=self.members,
            gain=0.1,
            is_output=True,
        )
        # Random biases break the symmetry between the mixture components.
        self.mixture_head.bias.assign(rng.normal(0, 0.5, self.mixture_head.bias.shape).astype(np.float32))
        joint_size = settings.hidden_size // 2 + 1
        self.joint_torso = make_mlp(input_size + coding.width + coding.num_reals, joint_size, 2)
        self.outcome_head = RewardTerminationHead(rng, joint_size, self.members)

    def fit(self, experience: Experience) -> None:
        transitions = experience.get_transitions(experience.replay.get_step_indices())
        values = self._get_continuous_values(transitions.state)
        next_values = self._get_continuous_values(transitions.next_state)
        self.delta_normalizer.fit(_compute_exact_deltas(values, next_values))
        all_values = np.concatenate([values, next_values])
        data_min = all_values.min(axis=0)
        data_max = all_values.max(axis=0)
        range_min = np.minimum(data_min, self._required_low)
        range_max = np.maximum(data_max, self._required_high)
        margin = _EXTRAPOLATION_MARGIN * (range_max - range_min)
        self.low.assign(np.clip(self._coding.low, range_min - margin, data_min))
        self.high.assign(np.clip(self._coding.high, data_max, range_max + margin))
        self.outcome_head.fit(experience)

    def extend_prediction_range(self, columns: Sequence[int], low: np.ndarray, high: np.ndarray) -> None:
        """Makes `fit` allow predictions beyond the given limits, however far they are from the data.

        Args:
            columns: Indices into the `reals`.
            low: [columns]: lower limits, -inf where there is none.
            high: [columns]: upper limits, inf where there is none.
        """
        self._required_low[columns] = np.where(np.isfinite(low), low, np.inf)
        self._required_high[columns] = np.where(np.isfinite(high), high, -np.inf)

    def make_mean_model(self) -> VectorModel:
        mean_model = copy.copy(self)
        mean_model._predicts_mean = True
        return mean_model

    def decode(self, state: Nest) -> Nest:
        return self.encoder.decode(state)

    def distance(self, state: Nest, other: Nest) -> tf.Tensor:
        """Returns the root mean square difference [batch], in standard deviations of each column."""
        normalize = self.encoder.get_normalized_observation
        return tf.sqrt(tf.reduce_mean(tf.square(normalize(state) - normalize(other)), -1))

    def _sample_step(self, state: Nest, action: tf.Tensor, seed: random.Seed) -> Prediction:
        component_seed, noise_seed, discrete_seed, outcome_seed = random.split(seed, 4)
        inputs = self._make_inputs(state, action)
        mixture_logits, components = self._predict_mixture(inputs)
        if self._predicts_mean:
            weights = tf.nn.softmax(mixture_logits)[..., None]
            means, _, logits = self._split_parameters(components)
            delta = tf.reduce_sum(weights * means, axis=-2)
            probabilities = tf.reduce_sum(weights * self._coding.compute_probabilities(logits), axis=-2)
            discrete = self._coding.argmax_choices(probabilities)
        else:
            component = distributions.sample_mixture_component(component_seed, mixture_logits, components)
            mean, log_scale, logits = self._split_parameters(component)
            delta = mean + tf.exp(log_scale) * random.logistic(noise_seed, mean.shape)
            discrete = self._coding.sample_choices(discrete_seed, logits)
        continuous = self._get_continuous_values(state) + self.delta_normalizer.denormalize(delta)
        continuous = tf.maximum(
            tf.minimum(self._coding.round_integer_columns(continuous), self.high), self.low
        )
        next_state = self._make_next_state(state, action, Flat(continuous, discrete))
        hidden = self._embed_transition(inputs, state, next_state)
        if self._predicts_mean:
            return Prediction(next_state, *self.outcome_head.predict_mean(hidden))
        return Prediction(next_state, *self.outcome_head.sample(hidden, outcome_seed))

    def _compute_log_likelihood(self, transitions: Transition) -> tf.Tensor:
        inputs = self._make_inputs(transitions.state, transitions.action)
        mixture_logits, components = self._predict_mixture(inputs)
        mean, log_scale, logits = self._split_parameters(components)
        delta = self._compute_normalized_delta(transitions.state, transitions.next_state)[..., None, :]
        continuous_log_prob = (
            distributions.logistic_log_prob(delta, mean, log_scale) * self._get_predicted_mask()
        )
        discrete = self.encoder.get_latest_observation(transitions.next_state).choices[..., None, :]
        discrete_log_prob = self._coding.compute_log_prob(logits, discrete)
        dynamics_log_prob = distributions.mixture_log_prob(
            mixture_logits, tf.reduce_sum(continuous_log_prob, -1) + discrete_log_prob
        )
        hidden = self._embed_transition(inputs, transitions.state, transitions.next_state)
        return dynamics_log_prob + self.outcome_head.log_likelihood(hidden, transitions)

    def _compute_uncertainty(self, state: Nest, action: tf.Tensor) -> tf.Tensor:
        """Returns the variation of the member means, which more data reduces even in stochastic envs."""
        mixture_logits, components = self._predict_mixture(self._make_inputs(state, action))
        mean, _, logits = self._split_parameters(components)
        continuous = self.encoder.normalizer.normalize(
            self._get_continuous_values(state)[..., None, :] + self.delta_normalizer.denormalize(mean)
        )
        component_means = tf.concat([continuous, self._coding.compute_probabilities(logits)], axis=-1)
        member_means = tf.reduce_sum(tf.nn.softmax(mixture_logits)[..., None] * component_means, axis=-2)
        return tf.sqrt(tf.reduce_mean(tf.math.reduce_variance(member_means, axis=0), axis=-1))

    def _make_inputs(self, state: Nest, action: tf.Tensor) -> tf.Tensor:
        return tf.concat([self.encoder.features(state), action], axis=-1)

    def _make_next_state(self, state: Nest, action: tf.Tensor, observation: Flat) -> Nest:
        return self.encoder.update_state(state, action, observation)

    def _get_predicted_mask(self) -> tf.Tensor:
        """Returns [num_reals]: 1.0 for the continuous columns that have a loss, and 0.0 for the others."""
        return self.delta_normalizer.nonconstant_mask

    def _predict_mixture(self, inputs: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns the mixture logits [..., k] and the components [..., k, n]."""
        hidden = self.dynamics(inputs)
        output = self.mixture_head(tf.concat([hidden, inputs], -1) if self.diagonal_skip is None else hidden)
        components = tf.reshape(output, [*output.shape[:-1], self._component_count, -1])
        mixture_logits = components[..., 0]
        parameters = components[..., 1:]
        if self.diagonal_skip is not None:
            size = self._coding.num_reals
            skip = self.diagonal_skip * inputs[..., None, : self._coding.width]
            parameters += tf.concat([skip[..., :size], tf.zeros_like(skip[..., :size]), skip[..., size:]], -1)
        return mixture_logits, parameters

    def _split_parameters(self, components: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        """Returns the mean and log-scale of the continuous delta, and the logits of the discrete values."""
        size = self._coding.num_reals
        log_scale = distributions.bounded_log_scale(components[..., size : 2 * size] - 1, _MIN_LOG_SCALE)
        return components[..., :size], tf.minimum(log_scale, _MAX_LOG_SCALE), components[..., 2 * size :]

    def _embed_transition(self, inputs: tf.Tensor, state: Nest, next_state: Nest) -> tf.Tensor:
        """Returns the input of `outcome_head`, computed jointly from the state, action and next state."""
        delta = self._compute_normalized_delta(state, next_state)
        delta = tf.clip_by_value(delta, -_MAX_EMBEDDED_DELTA, _MAX_EMBEDDED_DELTA)
        next_observation = self.encoder.get_normalized_observation(next_state)
        return self.joint_torso(tf.concat([inputs, next_observation, delta], axis=-1))

    def _compute_normalized_delta(self, state: Nest, next_state: Nest) -> tf.Tensor:
        delta = self._get_continuous_values(next_state) - self._get_continuous_values(state)
        return self.delta_normalizer.normalize(delta)

    def _get_continuous_values(self, state: Nest) -> tf.Tensor:
        return self.encoder.get_latest_observation(state).reals


def has_dense_skip(coding: Coding, settings: ModelSettings) -> bool:
    """Returns whether a model of the observations of `coding` connects every input to every output."""
    return not 0 < settings.max_dense_skip_width < coding.width


def _compute_exact_deltas(values: np.ndarray, next_values: np.ndarray) -> np.ndarray:
    """Returns the changes [steps, n]. Those of a clock, which differ only by rounding, are made constant.

    Standardizing them would amplify the rounding errors, and any other change, by a factor of about 1e7.
    """
    deltas = next_values - values
    mean = deltas.mean(axis=0)
    is_float32 = (next_values.astype(np.float32) == next_values).all(axis=0)
    epsilon = np.where(is_float32, np.finfo(np.float32).eps, np.finfo(np.float64).eps)
    rounding_error = (
        _MAX_ROUNDING_ERROR * epsilon * np.maximum(np.abs(values), np.abs(next_values)).max(axis=0)
    )
    is_clock = np.ptp(deltas, axis=0) <= np.minimum(rounding_error, _MAX_CLOCK_JITTER * np.abs(mean))
    return np.where(is_clock, mean, deltas)
