"""Evaluates a trained policy on a simulator's states while another controller selects the actions."""

import tensorflow as tf

from worldmodel_rl.core import nests
from worldmodel_rl.core.nests import Nest
from worldmodel_rl.runs.bundles import PolicyBundle


class SimulatorPolicy:
    """A policy with one recurrent state per simulated env.

    For a recurrent policy, the caller must report every reset and step with `reset` and `record_transition`.
    """

    def __init__(self, policy_bundle: PolicyBundle, batch_size: int) -> None:
        self._encoder = policy_bundle.encoder
        self._policy = policy_bundle.policy
        self._batch_size = batch_size
        self.is_recurrent = self._policy.is_recurrent
        self._recurrent_state = nests.make_variables(self._policy.initial_state(batch_size))
        self.compute_outputs = nests.make_tf_function(self._compute_outputs)
        self.reset = nests.make_tf_function(self._reset)
        self.record_transition = nests.make_tf_function(self._record_transition)

    def _compute_outputs(self, state: Nest) -> dict[str, Nest]:
        """Returns the most likely action, the value and any action probabilities at the model's `state`."""
        features = self._encoder.features(state)
        recurrent_state = nests.read_variables(self._recurrent_state)
        distribution, value, _ = self._policy(features, recurrent_state)
        _, policy_step = self._policy.act(
            recurrent_state, features, tf.constant(0.0), tf.constant(0, tf.uint64)
        )
        coding = self._encoder.actions
        outputs = {"action": policy_step.action, "value": value}
        if coding.num_logits:
            outputs["action_probabilities"] = coding.compute_probabilities(distribution.logits)
        return outputs

    def _reset(self, mask: tf.Tensor) -> None:
        """Resets the recurrent state where `mask` is true."""
        initial = self._policy.initial_state(self._batch_size)
        nests.assign_variables(
            self._recurrent_state, nests.where(mask, initial, nests.read_variables(self._recurrent_state))
        )

    def _record_transition(self, mask: tf.Tensor, state: Nest, action: Nest, reward: tf.Tensor) -> None:
        """Advances the recurrent state where `mask` is true: `action` in `state` gave `reward`."""
        previous = nests.read_variables(self._recurrent_state)
        _, _, updated = self._policy(self._encoder.features(state), previous)
        updated = self._policy.record_transition(updated, action, reward)
        nests.assign_variables(self._recurrent_state, nests.where(mask, updated, previous))
