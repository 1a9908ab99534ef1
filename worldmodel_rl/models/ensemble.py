"""The base class of world models that are ensembles of small networks."""

import abc
import math
from collections.abc import Callable

import tensorflow as tf

from worldmodel_rl.core import nests
from worldmodel_rl.core.nests import Nest
from worldmodel_rl.core.random import Seed
from worldmodel_rl.models.experience import Transition
from worldmodel_rl.models.world_model import Prediction, WorldModel


class Ensemble(WorldModel):
    """Splits a batch across the ensemble members.

    The abstract methods receive tensors of shape [members, batch, ...], with actions as feature vectors.
    """

    def predict(self, state: Nest, action: Nest, seed: Seed) -> Prediction:
        """Samples one step. Each batch index always uses the same member, so only one is run per env."""
        return self._sample_by_member(self._sample_step, state, action, seed)

    def _sample_by_member(
        self,
        sample_step: Callable[[Nest, tf.Tensor, Seed], Prediction],
        state: Nest,
        action: Nest,
        seed: Seed,
    ) -> Prediction:
        batch_size = tf.nest.flatten(state)[0].shape[0]
        member_batch_size = math.ceil(batch_size / self.members)
        padded_size = self.members * member_batch_size
        inputs = (state, self._encode_actions(action, batch_size))
        if padded_size != batch_size:
            inputs = nests.gather(inputs, tf.range(padded_size) % batch_size)
        member_state, member_action = nests.reshape_leading(inputs, 1, [self.members, member_batch_size])
        samples = sample_step(member_state, member_action, seed)
        prediction: Prediction = nests.index(
            nests.reshape_leading(samples, 2, [padded_size]), slice(batch_size)
        )
        return prediction._replace(
            state=self.encoder.record_outcome(prediction.state, prediction.reward, prediction.life_lost)
        )

    def loss(self, examples: Nest) -> tf.Tensor:
        """Returns the negative log-likelihood [members, batch] of `examples`, a `Transition`."""
        transitions: Transition = examples
        action_features = self.encoder.actions.to_features(nests.reshape_leading(transitions.action, 2, [-1]))
        action_features = tf.reshape(action_features, [*transitions.reward.shape, action_features.shape[-1]])
        return -self._compute_log_likelihood(transitions._replace(action=action_features))

    def uncertainty(self, state: Nest, action: Nest) -> tf.Tensor:
        """Returns the expected error [batch] of the predicted next state, in the units of `distance`."""
        inputs = (state, self._encode_actions(action, tf.nest.flatten(state)[0].shape[0]))
        member_inputs = tf.nest.map_structure(lambda leaf: tf.stack([leaf] * self.members), inputs)
        return self._compute_uncertainty(*member_inputs)

    def _encode_actions(self, action: Nest, batch_size: int) -> tf.Tensor:
        action_features = self.encoder.actions.to_features(action)
        return tf.reshape(action_features, [batch_size, action_features.shape[-1]])

    @abc.abstractmethod
    def _sample_step(self, state: Nest, action: tf.Tensor, seed: Seed) -> Prediction:
        """Samples one step [members, batch, ...] from each member."""

    @abc.abstractmethod
    def _compute_log_likelihood(self, transitions: Transition) -> tf.Tensor:
        """Returns the log-likelihood [members, batch] of each member's `transitions`."""

    @abc.abstractmethod
    def _compute_uncertainty(self, state: Nest, action: tf.Tensor) -> tf.Tensor:
        """Returns the uncertainty [batch]. All members receive the same `state` and `action`."""
