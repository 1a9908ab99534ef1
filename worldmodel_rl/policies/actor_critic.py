"""The policy network and its value function."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from worldmodel_rl.config.network_settings import PolicySettings
from worldmodel_rl.core import nests
from worldmodel_rl.core.coding import ActionCoding, asinh
from worldmodel_rl.core.errors import UserError
from worldmodel_rl.core.events import Event
from worldmodel_rl.core.nests import Nest
from worldmodel_rl.core.random import Seed
from worldmodel_rl.nets.convolutions import ConvNet
from worldmodel_rl.nets.layers import MLP, Dense, get_activation, lstm_step
from worldmodel_rl.policies.action_head import ActionDistribution, ActionHead
from worldmodel_rl.policies.actor import PolicyStep
from worldmodel_rl.policies.baseline_network import BaselineNetwork


class ValueHead(tf.Module):
    """Predicts normalized returns, so training is invariant to reward scale (PopArt, van Hasselt 2016)."""

    _MIN_UPDATE_RATE = 0.05

    def __init__(self, rng: np.random.Generator, input_size: int) -> None:
        self.output = Dense(rng, input_size, 1, gain=0.0, is_output=True)
        self.mean = tf.Variable(0.0, trainable=False)
        self.scale = tf.Variable(1.0, trainable=False)
        self.update_count = tf.Variable(0.0, trainable=False)

    def __call__(self, hidden: tf.Tensor) -> tf.Tensor:
        """Returns the value [batch] of `hidden` [batch, input_size], in reward units."""
        return self.mean + self.scale * self.output(hidden)[:, 0]

    def update_statistics(self, mean: tf.Tensor, std: tf.Tensor) -> None:
        """Moves the normalization toward the `mean` and `std` of new returns, preserving the predictions."""
        # Without a lower bound, nearly constant returns would amplify their own noise.
        std = tf.maximum(std, 0.01 * tf.abs(mean))
        rate = tf.where(std > 0, tf.maximum(self._MIN_UPDATE_RATE, 1 / (self.update_count + 1)), 0.0)
        new_mean = (1 - rate) * self.mean + rate * mean
        new_scale = (1 - rate) * self.scale + rate * std
        self.output.kernel.assign(self.output.kernel * (self.scale / new_scale))
        self.output.bias.assign((self.output.bias * self.scale + self.mean - new_mean) / new_scale)
        self.mean.assign(new_mean)
        self.scale.assign(new_scale)
        self.update_count.assign_add(tf.sign(rate))


class PolicySpec(NamedTuple):
    """The inputs and outputs of a policy.

    Attributes:
        feature_spec: The shape and dtype of the encoder's features, without a batch axis.
        actions: The coding of the action space.
        mask_columns: For each logit, the index of the feature that is 1 if that action is allowed.
        clips_rewards: Whether the policy is trained on the sign of each reward.
        logit_scale: The multiplier of the logits. It is above 1 for learners that need a near-greedy policy.
    """

    feature_spec: tf.TensorSpec
    actions: ActionCoding
    mask_columns: Sequence[int] = ()
    clips_rewards: bool = False
    logit_scale: float = 1.0


class LSTMState(NamedTuple):
    """The state of a recurrent policy."""

    output: tf.Tensor  # [batch, memory_size]
    cell: tf.Tensor  # [batch, memory_size]
    last_action_reward: tf.Tensor  # [batch, action features + 1]


class ActorCritic(tf.Module):
    """An `Actor` on an encoder's features: a torso, an optional LSTM, an action head and a value head.

    If `settings.memory_size` is positive, the heads read the LSTM's output in addition to the torso's.
    Otherwise the state is an empty tuple.

    Args:
        rng: The generator for the initial weights.
        task: The policy's inputs and outputs.
        settings: The `policy_*` settings.
        network: A torso that maps features to [batch, hidden_size]. The default is an MLP for vectors and a
            ConvNet for frames.

    Raises:
        UserError: If the output of `network` does not have rank 2.
    """

    baseline: BaselineNetwork | None = None  # If set, the action head outputs a correction to it.

    def __init__(
        self,
        rng: np.random.Generator,
        task: PolicySpec,
        settings: PolicySettings,
        network: tf.Module | None = None,
    ) -> None:
        feature_shape = tuple(task.feature_spec.shape)
        self.task = task
        self.reads_frames = len(feature_shape) == 3
        self.memory_size = settings.memory_size
        self.hidden_size = settings.hidden_size
        self.torsos: list[tf.Module]
        if network is not None:
            self.torsos = [network]
            self.hidden_size = _infer_output_size(network, task.feature_spec)
        elif self.reads_frames:
            self.torsos = [ConvNet(rng, feature_shape, settings)]
        else:
            activation_function = get_activation(settings.activation)
            self.torsos = [
                MLP(
                    rng,
                    feature_shape[0],
                    self.hidden_size,
                    settings.num_layers,
                    activation=activation_function,
                )
                for _ in range(1 if settings.shared_torso else 2)
            ]
        head_input_size = self.hidden_size + self.memory_size
        self.action_head = ActionHead(rng, head_input_size, task.actions, task.logit_scale)
        self.value_head = ValueHead(rng, head_input_size)
        if self.memory_size:
            self.gates = Dense(rng, head_input_size + task.actions.width + 1, 4 * self.memory_size)

    def __call__(self, features: tf.Tensor, state: Nest = ()) -> tuple[ActionDistribution, tf.Tensor, Nest]:
        """Runs the network for one time step.

        Args:
            features: The encoder's features [batch, ...].
            state: The recurrent state.

        Returns:
            The action distribution, the value [batch] and the next recurrent state.
        """
        hidden = [torso(features) for torso in self.torsos]
        if self.memory_size:
            state = self._step_lstm(state, hidden[0])
            hidden = [tf.concat([torso_output, state.output], axis=-1) for torso_output in hidden]
        return *self._apply_heads(features, hidden), state

    def unroll(
        self, features: tf.Tensor, states: Nest, restarts: tf.Tensor
    ) -> tuple[ActionDistribution, tf.Tensor]:
        """Runs the network over sequences, with gradients through time.

        Args:
            features: The encoder's features [time, batch, ...].
            states: The recurrent states [time, batch, ...] that were stored during collection.
            restarts: [time, batch]: true where the LSTM resumes from `states` instead of the previous step.

        Returns:
            The action distribution and the values, with a leading axis of size time * batch.
        """
        features = nests.reshape_leading(features, 2, [restarts.shape.num_elements()])
        hidden = [torso(features) for torso in self.torsos]
        if self.memory_size:

            def advance_state(state: LSTMState, step: Nest) -> LSTMState:
                stored_state, restart, inputs = step
                state = nests.where(restart, stored_state, state)
                return self._step_lstm(
                    state._replace(last_action_reward=stored_state.last_action_reward), inputs
                )

            steps = (states, restarts, nests.reshape_leading(hidden[0], 1, restarts.shape))
            lstm_outputs = tf.scan(advance_state, steps, nests.index(states, 0)).output
            hidden = [
                tf.concat([torso_output, tf.reshape(lstm_outputs, [-1, self.memory_size])], axis=-1)
                for torso_output in hidden
            ]
        return self._apply_heads(features, hidden)

    @property
    def is_recurrent(self) -> bool:
        """Whether the policy has a state, which may also be one that a subclass defines."""
        return bool(tf.nest.flatten(self.initial_state(1)))

    def initial_state(self, batch_size: int) -> Nest:
        """See `Actor.initial_state`."""
        if not self.memory_size:
            return ()
        sizes = (self.memory_size, self.memory_size, self.task.actions.width + 1)
        return LSTMState(*(tf.zeros([batch_size, size]) for size in sizes))

    def act(self, state: Nest, features: Nest, temperature: tf.Tensor, seed: Seed) -> tuple[Nest, PolicyStep]:
        """See `Actor.act`."""
        distribution, value, next_state = self(features, state)
        raw_action = distribution.sample_unclipped(temperature, seed)
        action = self.task.actions.to_action(distribution.clip_to_bounds(raw_action))
        on_policy = tf.ones_like(value, tf.bool)
        log_prob = distribution.log_prob(raw_action)
        return next_state, PolicyStep(action, raw_action, log_prob, value, on_policy, state)

    def record_transition(self, state: Nest, action: Nest, reward: tf.Tensor) -> Nest:
        """See `Actor.record_transition`."""
        if not self.memory_size:
            return state
        reward = tf.sign(reward) if self.task.clips_rewards else asinh(reward / self.value_head.scale)
        action_reward = tf.concat([self.task.actions.to_features(action), reward[:, None]], axis=-1)
        return state._replace(last_action_reward=tf.reshape(action_reward, state.last_action_reward.shape))

    def compute_value(self, state: Nest, features: Nest) -> tf.Tensor:
        """See `Actor.compute_value`."""
        return self(features, state)[1]

    def events(self, features: tf.Tensor, decision: PolicyStep) -> Sequence[tuple[tf.Tensor, Event]]:
        """Returns the events of a real step. Override it to emit events; the default emits none.

        Args:
            features: The encoder's features [batch, ...].
            decision: The actions and policy outputs for `features`.

        Returns:
            Pairs of a boolean mask [batch], true for each env that emits the event, and the event, whose
            fields may be tensors [batch].
        """
        return ()

    def get_action_mask(self, features: tf.Tensor) -> tf.Tensor | None:
        """Returns the action mask [batch, num_logits] in `features`, or None if the env has no mask."""
        columns = self.task.mask_columns
        return tf.gather(features, columns, axis=-1) > 0.5 if len(columns) else None

    def _apply_heads(
        self, features: tf.Tensor, hidden: list[tf.Tensor]
    ) -> tuple[ActionDistribution, tf.Tensor]:
        distribution = self.action_head(hidden[0], self.get_action_mask(features))
        if self.baseline:
            distribution = self.baseline.add_correction(features, distribution)
        return distribution, self.value_head(hidden[-1])

    def _step_lstm(self, state: LSTMState, hidden: tf.Tensor) -> LSTMState:
        gates = self.gates(tf.concat([hidden, state.output, state.last_action_reward], axis=-1))
        return LSTMState(*lstm_step(gates, state.cell), state.last_action_reward)


def _infer_output_size(network: tf.Module, feature_spec: tf.TensorSpec) -> int:
    shape = network(nests.zeros(feature_spec, 1)).shape
    if len(shape) != 2:
        raise UserError(f"network must return a tensor of shape [batch, features], got {shape}.")
    return int(shape[1])
