"""The interface through which the collector selects actions."""

from typing import NamedTuple, Protocol

import tensorflow as tf

from worldmodel_rl.core.coding import Flat
from worldmodel_rl.core.nests import Nest
from worldmodel_rl.core.random import Seed


class PolicyStep(NamedTuple):
    """A batch of actions, with the policy outputs that a learner needs. Each field is [batch, ...]."""

    action: Nest  # An element of the action space.
    raw_action: Flat  # The sample before it was scaled and clipped to the action space.
    log_prob: tf.Tensor
    value: tf.Tensor
    on_policy: tf.Tensor  # False where exploration or the planner selected the action.
    recurrent_state: Nest = ()  # The policy's state before this step.


class Actor(Protocol):
    """Selects actions for a batch of envs. Its state is reset at the start of each episode."""

    def initial_state(self, batch_size: int) -> Nest:
        """Returns the state at the start of an episode, for `batch_size` envs."""

    def act(self, state: Nest, features: Nest, temperature: tf.Tensor, seed: Seed) -> tuple[Nest, PolicyStep]:
        """Returns the next state and the actions. `temperature` 1 samples, and 0 takes the mode."""

    def record_transition(self, state: Nest, action: Nest, reward: tf.Tensor) -> Nest:
        """Returns `state` updated with the `action` that the env executed and its `reward`."""

    def compute_value(self, state: Nest, features: Nest) -> tf.Tensor:
        """Returns the expected discounted return [batch]."""
