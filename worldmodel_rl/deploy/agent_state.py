"""The state that a deployed policy carries between steps, shared by `Agent` and the exported agent."""

import math
import numbers
from typing import NamedTuple

import numpy as np
import tensorflow as tf
from gymnasium.spaces import Box

from worldmodel_rl.core import nests
from worldmodel_rl.core.coding import make_space_spec
from worldmodel_rl.core.errors import UserError
from worldmodel_rl.core.nests import Nest
from worldmodel_rl.runs.bundles import PolicyBundle

REWARD_SPACE = Box(-np.inf, np.inf, ())


def select_temperature(deterministic: bool | None, temperature: float | None, default: float) -> float:
    """Returns the sampling temperature for the arguments of `Agent.act`, or `default` if both are None."""
    if temperature is None:
        return default if deterministic is None else float(not deterministic)
    if deterministic is not None:
        raise UserError("Pass either deterministic or temperature, not both.")
    if not (isinstance(temperature, numbers.Real) and 0 <= temperature < math.inf):
        raise UserError(f"temperature must be a finite number of at least 0, got {temperature!r}.")
    return float(temperature)


class AgentState(NamedTuple):
    """Each field has batch size 1. The field order is fixed: it is the layout of the exported `state`."""

    encoder_state: Nest
    recurrent_state: Nest  # The policy's state.
    last_action: Nest

    @classmethod
    def make_initial(cls, policy_bundle: PolicyBundle) -> AgentState:
        """Returns the state before the first observation."""
        action = nests.zeros(make_space_spec(policy_bundle.run_spec.action_space), 1)
        return cls(policy_bundle.encoder.initial_state(1), policy_bundle.policy.initial_state(1), action)

    def apply_step(
        self,
        policy_bundle: PolicyBundle,
        observation_features: Nest,
        reward: tf.Tensor,
        is_episode_start: tf.Tensor,
    ) -> AgentState:
        """Returns the state after `last_action` led to `observation_features` and `reward`.

        If `is_episode_start` is true, the previous state and `reward` are discarded.
        """
        policy = policy_bundle.policy
        recurrent_state = policy.record_transition(self.recurrent_state, self.last_action, reward)
        return self._replace(
            encoder_state=policy_bundle.encoder.update_or_reset_state(
                self.encoder_state, self.last_action, observation_features, is_episode_start
            ),
            recurrent_state=nests.where(is_episode_start, policy.initial_state(1), recurrent_state),
        )
