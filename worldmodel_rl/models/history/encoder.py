"""A state that holds the last observations and actions."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from worldmodel_rl.core.coding import Flat
from worldmodel_rl.core.nests import Nest
from worldmodel_rl.models.history.exogenous import ExogenousColumns
from worldmodel_rl.models.vector_encoder import VectorEncoder, clip_features
from worldmodel_rl.nets.normalizer import Normalizer
from worldmodel_rl.replay.buffer import ReplayBuffer


class HistoryState(NamedTuple):
    """The latest observation and the steps before it, newest first, in the env's units.

    Only the world model reads the last three fields.
    """

    latest: Flat
    past: Flat  # [..., history_length, n]; before an episode's start, its first observation is repeated
    past_actions: tf.Tensor  # [..., history_length, action width]
    observation_count: tf.Tensor  # [...] float32: in the episode so far, up to history_length + 1
    next_exogenous: tf.Tensor  # [..., exogenous columns] float64, valid if has_next_exogenous
    has_next_exogenous: tf.Tensor  # [...] bool
    exogenous_position: tf.Tensor  # [...] int64: 1 + the row in `ExogenousSequences`, or 0 if unknown


class HistoryEncoder(VectorEncoder):
    """Adds the last `history_length` observations and actions to the state.

    The policy's features are the latest observation, the past endogenous values relative to it, and the past
    actions. Only the model reads past exogenous values: simulated episodes repeat a few real sequences, which
    a policy could memorize.

    Args:
        *args: The arguments of `VectorEncoder`.
        history_length: The number of past steps, which may be 0.
        exogenous_columns: The indices of the observation's columns that actions do not affect.
        policy_reads_history: If false, the policy's features are those of `VectorEncoder`.

    Attributes:
        exogenous: The exogenous columns.
        lags: [history_length]: 1, 2, ... Its stored length determines the size of a loaded encoder.
    """

    def __init__(
        self,
        *args: Any,
        history_length: int,
        exogenous_columns: Sequence[int] = (),
        policy_reads_history: bool = True,
    ) -> None:
        super().__init__(*args)
        self.history_length = history_length
        self.has_memory = bool(history_length and policy_reads_history)
        self.exogenous = ExogenousColumns(self.coding, self.find_flat_columns(exogenous_columns))
        self.lags = tf.Variable(np.arange(1, history_length + 1, dtype=np.float32), trainable=False)
        is_policy_input = np.concatenate([~self.exogenous.input_mask, np.ones(self.actions.width, bool)])
        self._policy_columns = np.flatnonzero(np.tile(is_policy_input, history_length))
        self.history_normalizer = Normalizer(history_length * len(is_policy_input))

    @property
    def exogenous_input_mask(self) -> np.ndarray:
        return self.exogenous.input_mask

    def fit(self, replay: ReplayBuffer) -> bool:
        changed = super().fit(replay)
        return changed or (not self.image_pcas and self._start_refit_if_due(replay))

    def calibrate(self, states: HistoryState) -> None:
        self.history_normalizer.fit(self._flatten_history(states).numpy())

    def initial_state(self, batch_size: int) -> HistoryState:
        latest = super().initial_state(batch_size)
        return HistoryState(
            latest,
            Flat(*(tf.repeat(values[:, None], self.history_length, axis=1) for values in latest)),
            tf.zeros([batch_size, self.history_length, self.actions.width]),
            tf.zeros([batch_size]),
            self.exogenous.get_values(latest),
            tf.zeros([batch_size], tf.bool),
            tf.zeros([batch_size], tf.int64),
        )

    def update_state(
        self, state: HistoryState, action_features: tf.Tensor, observation_features: Flat
    ) -> HistoryState:
        is_first = state.observation_count[..., None, None] == 0
        past = (
            tf.where(is_first, new[..., None, :], _push_front(latest, past))
            for new, latest, past in zip(observation_features, state.latest, state.past, strict=True)
        )
        return HistoryState(
            observation_features,
            Flat(*past),
            _push_front(action_features, state.past_actions),
            tf.minimum(state.observation_count + 1, self.history_length + 1),
            state.next_exogenous,
            tf.zeros_like(state.has_next_exogenous),
            tf.zeros_like(state.exogenous_position),
        )

    def get_latest_observation(self, state: HistoryState) -> Flat:
        return state.latest

    def features(self, state: HistoryState) -> tf.Tensor:
        if not self.has_memory:
            return self.get_normalized_observation(state)
        history = clip_features(self._normalize_history(state))
        if self.exogenous.count:
            history = tf.gather(history, self._policy_columns, axis=-1)
        return tf.concat([self.get_normalized_observation(state), history], axis=-1)

    def get_action_feature_mask(self) -> np.ndarray:
        mask = super().get_action_feature_mask()
        if self.has_memory:
            width = self.coding.width
            mask[width:] = self._policy_columns % (width + self.actions.width) >= width
        return mask

    def get_model_features(self, state: HistoryState) -> tf.Tensor:
        """Returns the latest observation, all past values, and two measures of the missing history.

        They are not clipped, so that a linear function of them extrapolates.
        """
        missing_fraction = 1 - (state.observation_count - 1) / max(1, self.history_length)
        is_first = tf.cast(state.observation_count == 1, tf.float32)
        missing = tf.stack([missing_fraction, is_first], axis=-1) * float(self.history_length > 0)
        latest = self.coding.make_network_input(
            self.normalizer.normalize(state.latest.reals), state.latest.choices
        )
        return tf.concat([latest, self._normalize_history(state), missing], axis=-1)

    def compute_feature_jacobian(self, columns: np.ndarray, units: tf.Tensor) -> tf.Tensor:
        """Returns the derivatives of `get_model_features` by the continuous `columns`.

        Args:
            columns: Indices into the `reals`.
            units: [columns] float64: the change of each column, in the env's units, that counts as 1.

        Returns:
            [(history_length + 1) * columns, features] float32. The rows are the latest values and then the
            past ones. The trailing features, which do not depend on them, are left out.
        """
        width = self.coding.width
        lags = np.arange(self.history_length)[:, None]
        rows = np.arange(len(columns))
        history_features = width + lags * (width + self.actions.width) + columns
        signs = np.zeros(
            [self.history_length + 1, len(columns), width + self.history_normalizer.std.shape[0]]
        )
        signs[0, rows, columns] = 1
        signs[0, rows, history_features] = -1
        signs[lags + 1, rows, history_features] = 1
        std = tf.concat(
            [self.normalizer.std, np.ones(self.coding.num_logits), self.history_normalizer.std], 0
        )
        jacobian = tf.math.divide_no_nan(signs * units[:, None], std)
        return tf.cast(tf.reshape(jacobian, [-1, signs.shape[-1]]), tf.float32)

    def set_next_exogenous(self, state: HistoryState, values: tf.Tensor) -> HistoryState:
        """Makes the next prediction from `state` use `values` [..., exogenous columns], in env units."""
        return state._replace(
            next_exogenous=tf.cast(values, tf.float64),
            has_next_exogenous=tf.ones_like(state.has_next_exogenous),
            exogenous_position=tf.zeros_like(state.exogenous_position),
        )

    def condition_on_exogenous(self, state: Nest, next_state: Nest) -> Nest:
        return self.set_next_exogenous(state, self.exogenous.get_values(next_state.latest))

    def _normalize_history(self, state: HistoryState) -> tf.Tensor:
        history = self.history_normalizer.normalize(self._flatten_history(state))
        # An action from before the start of the episode is unknown, and is read as the mean action.
        lags = np.repeat(np.arange(1, self.history_length + 1), self.coding.width + self.actions.width)
        columns = np.tile(np.arange(self.coding.width + self.actions.width), self.history_length)
        required_count = np.where(columns >= self.coding.width, lags, 0).astype(np.float32)
        return tf.where(state.observation_count[..., None] > required_count, history, 0.0)

    def _flatten_history(self, state: HistoryState) -> tf.Tensor:
        """Returns [..., history_length * n] float64. Continuous values are relative to the latest ones."""
        past_actions = tf.convert_to_tensor(state.past_actions)
        differences = state.past.reals - state.latest.reals[..., None, :]
        one_hot = self.coding.make_network_input(past_actions[..., :0], state.past.choices)
        history = tf.concat([differences, tf.cast(tf.concat([one_hot, past_actions], -1), tf.float64)], -1)
        return tf.reshape(history, [*history.shape[:-2], history.shape[-2] * history.shape[-1]])


def _push_front(newest: tf.Tensor, window: tf.Tensor) -> tf.Tensor:
    """Inserts `newest` [..., n] at the start of `window` [..., length, n], and drops its oldest entry."""
    return tf.concat([newest[..., None, :], window], axis=-2)[..., :-1, :]
