"""A behavior clone of the baseline policy, to which the learned policy adds its correction."""

from typing import Any

import numpy as np
import tensorflow as tf

from worldmodel_rl.core.coding import ActionCoding
from worldmodel_rl.nets.layers import MLP, Dense
from worldmodel_rl.policies.action_head import ActionDistribution

_HIDDEN_SIZE = 64
_LAYER_COUNT = 2


class CloneNetwork(tf.Module):
    """Maps a policy's features to the baseline's raw continuous actions, followed by its logits.

    Features where `is_action_feature` is true are ignored. From its own last action, a clone would learn to
    repeat whatever was done before (de Haan et al. 2019), and so would follow the learned policy.
    """

    def __init__(
        self, rng: np.random.Generator, is_action_feature: np.ndarray, actions: ActionCoding
    ) -> None:
        self._input_mask = (~is_action_feature).astype(np.float32)
        self.torso = MLP(rng, len(is_action_feature), _HIDDEN_SIZE, _LAYER_COUNT)
        self.output = Dense(rng, _HIDDEN_SIZE, actions.width, gain=0.01, is_output=True)

    def __call__(self, features: tf.Tensor) -> tf.Tensor:
        """Returns [batch, actions.width] for `features` [batch, n]."""
        return self.output(self.torso(features * self._input_mask))


class BaselineNetwork(tf.Module):
    """The part of a policy that stands for the baseline. It is stored and exported with the policy.

    Args:
        rng: The generator of the initial weights.
        is_action_feature: See `CloneNetwork`.
        actions: The coding of the action space.
        max_action_deviation: The limit on the correction, as a fraction of each action's range, or None.

    Attributes:
        clone: Its variables are not trainable, so that no learner changes them.
        is_policy_in_control: Whether real steps follow the learned policy instead of the baseline.
    """

    def __init__(
        self,
        rng: np.random.Generator,
        is_action_feature: np.ndarray,
        actions: ActionCoding,
        max_action_deviation: float | None,
    ) -> None:
        self._actions = actions
        # Raw actions span a range of 2.
        self._max_raw_deviation = None if max_action_deviation is None else 2 * max_action_deviation
        with tf.variable_creator_scope(_create_frozen_variable):
            self.clone = CloneNetwork(rng, is_action_feature, actions)
        self.is_policy_in_control = tf.Variable(False, trainable=False)

    def get_distribution(self, features: tf.Tensor) -> ActionDistribution:
        """Returns the clone's prediction. Only its mode is meaningful for continuous actions."""
        output = self.clone(features)
        size = self._actions.num_reals
        bounds = np.where(self._actions.is_unbounded, np.inf, 1).astype(np.float32)
        mean = tf.minimum(tf.maximum(output[:, :size], -bounds), bounds)
        return ActionDistribution(self._actions, mean, tf.zeros([size]), output[:, size:])

    def add_correction(self, features: tf.Tensor, correction: ActionDistribution) -> ActionDistribution:
        """Returns the policy's distribution, in which `correction` is relative to the clone's prediction."""
        baseline = self.get_distribution(features)
        combined = correction._replace(logits=baseline.logits + correction.logits)
        if (limit := self._max_raw_deviation) is None:
            return combined._replace(mean=baseline.mean + correction.mean)
        scale = min(1.0, limit)
        return combined._replace(
            mean=baseline.mean + limit * tf.tanh(correction.mean * scale / limit),
            log_std=correction.log_std + np.log(scale, dtype=np.float32),
            bounds=(baseline.mean - limit, baseline.mean + limit),
        )


def _create_frozen_variable(create_variable: Any, **keywords: Any) -> tf.Variable:
    return create_variable(**keywords | {"trainable": False})
