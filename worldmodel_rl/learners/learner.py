"""The base class of the algorithms that train a policy."""

import abc
import contextlib
from collections.abc import Callable, Iterator
from typing import ClassVar, NamedTuple, Self

import numpy as np
import tensorflow as tf

from worldmodel_rl.config.hparams import HParams
from worldmodel_rl.config.learner_settings import LearnerSettings
from worldmodel_rl.core.coding import Coding
from worldmodel_rl.core.errors import UserError
from worldmodel_rl.learners.auxiliary import AuxiliaryLosses
from worldmodel_rl.learners.replay_source import ReplaySource
from worldmodel_rl.nets.replicas import Replicas
from worldmodel_rl.policies.actor_critic import ActorCritic
from worldmodel_rl.rollout.buffer import Rollout
from worldmodel_rl.stats.metrics import Metrics


class LearnerContext(NamedTuple):
    """The objects from which a learner is constructed. Each learner uses a subset.

    Attributes:
        policy: The policy to train.
        settings: The learner's group of settings, for the real env or for the simulator.
        read_rollout: Returns the last rollout. It may be called inside a graph.
        replay_source: Past steps, or None if neither the learner nor an auxiliary loss needs them.
        auxiliary: The auxiliary losses to add to the learner's loss.
        clone_policy: Returns a new policy with the architecture of `policy`.
        replicas: The devices and processes that share each gradient step.
    """

    policy: ActorCritic
    settings: LearnerSettings
    read_rollout: Callable[[], Rollout]
    replay_source: ReplaySource | None
    auxiliary: AuxiliaryLosses
    clone_policy: Callable[[], ActorCritic]
    replicas: Replicas


class Learner(tf.Module, abc.ABC):
    """Updates a policy after each rollout, in a real or a simulated env.

    Other modules read the class attributes instead of testing `base_algo`.

    Attributes:
        logit_scale: The multiplier of the policy's logits. Large values make the policy nearly greedy.
        uses_replay: Whether the learner trains on a `ReplaySource`.
        uses_target_network: Whether the learner calls `LearnerContext.clone_policy`.
        needs_exploration: Whether the learner needs random actions in simulated rollouts too.
        has_value_function: Whether the learner bootstraps. If not, a simulated episode spans a rollout.
        supports_replicas: Whether several devices or processes can share its gradient steps.
        population_size: The number of consecutive rollouts that are compared in one gradient step. They must
            come from the same env.
    """

    logit_scale: ClassVar[float] = 1.0
    uses_replay: ClassVar[bool] = False
    uses_target_network: ClassVar[bool] = False
    needs_exploration: ClassVar[bool] = False
    has_value_function: ClassVar[bool] = True
    supports_replicas: ClassVar[bool] = False
    population_size = 1

    @classmethod
    @abc.abstractmethod
    def from_context(cls, context: LearnerContext) -> Self:
        """Constructs the learner."""

    @classmethod
    def get_unsupported_settings(cls, hparams: HParams) -> list[str]:
        """Returns the names of the settings that must be 0 or false with this learner."""
        return []

    @classmethod
    def validate_hparams(cls, hparams: HParams) -> None:
        """Raises `UserError` if `hparams` enables a setting that this learner does not support."""
        values = hparams.values()
        for name in cls.get_unsupported_settings(hparams):
            if values[name]:
                raise UserError(f"base_algo={hparams.base_algo} does not work with {name}={values[name]}.")

    @classmethod
    def validate_actions(cls, coding: Coding) -> None:
        """Raises `UserError` if this learner does not support the action space of `coding`."""

    @abc.abstractmethod
    def update(self, rng: np.random.Generator, progress: float) -> Metrics:
        """Trains on the last rollout. `progress` is the completed fraction of training."""

    @contextlib.contextmanager
    def training_scope(self, rng: np.random.Generator) -> Iterator[None]:
        """Encloses an epoch's rollouts and updates. Inside it, the policy's weights may be perturbed."""
        yield

    def get_min_epsilon(self, progress: float) -> float:
        """Returns the minimum fraction of random actions that the learner needs at `progress`."""
        return 0.0


def compute_learning_rate(settings: LearnerSettings, progress: tf.Tensor) -> tf.Tensor:
    """Returns the learning rate, which decays linearly as `progress` goes from 0 to 1."""
    return settings.learning_rate_constant * (1 - progress * (1 - settings.learning_rate_final_ratio))
