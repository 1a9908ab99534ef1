"""The reward penalty through which a policy learns `constraints` in the simulator."""

import numpy as np
import tensorflow as tf

from worldmodel_rl.core.nests import Nest
from worldmodel_rl.models.state_constraints import StateConstraints


class ConstraintPenalty:
    """Scales the penalty of `constraints` to the real rewards. It is 0 until `calibrate` is called."""

    def __init__(self, constraints: StateConstraints) -> None:
        self._constraints = constraints
        self._reward_scale = tf.Variable(0.0, trainable=False)

    def calibrate(self, rewards: np.ndarray) -> None:
        """Sets the unit of the penalty to the standard deviation of `rewards`, or else to their magnitude."""
        is_constant = np.ptp(rewards) == 0
        self._reward_scale.assign((abs(rewards[0]) or 1.0) if is_constant else rewards.std())

    def compute_reward_change(self, next_state: Nest) -> tf.Tensor:
        """Returns the negated penalty [batch] for reaching `next_state`, in reward units."""
        values = self._constraints.get_values(next_state)
        return -self._reward_scale * self._constraints.compute_penalty(values)
