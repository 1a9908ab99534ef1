"""The interface of world models."""

import abc
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from worldmodel_rl.core.nests import Nest
from worldmodel_rl.core.random import Seed
from worldmodel_rl.models.encoder import Encoder
from worldmodel_rl.models.experience import Experience
from worldmodel_rl.replay.buffer import ReplayBuffer


class Prediction(NamedTuple):
    """One sample from a model's distribution over the result of an action.

    Attributes:
        state: The next encoder state, [batch, ...].
        reward: [batch] float32, in the real env's units.
        terminated: [batch] bool, whether the episode terminates.
        life_lost: [batch] bool, whether the step loses a life. It is False for envs without lives.
    """

    state: Nest
    reward: tf.Tensor
    terminated: tf.Tensor
    life_lost: tf.Tensor


class WorldModel(tf.Module, abc.ABC):
    """A stochastic dynamics model over the states of an encoder.

    A subclass implements `fit`, `predict`, `loss`, `uncertainty`, `decode` and `distance`.

    Args:
        encoder: Defines the states that the model reads and predicts.
        members: The ensemble size. If it exceeds 1, each weight has the members as its first axis.

    Attributes:
        has_large_examples: Whether to hold only one minibatch in memory at a time during training.
        is_compute_heavy: Whether a step is so expensive that it runs in small batches, and that loops around
            it are not compiled with XLA.
        allows_xla: The value of the setting `model_xla`.
    """

    is_compute_heavy = False
    has_large_examples = False
    allows_xla = True

    def __init__(self, encoder: Encoder, members: int = 1) -> None:
        self.encoder = encoder
        self.members = members

    @property
    def use_xla(self) -> bool:
        """Whether training and rollouts are compiled with XLA."""
        return self.allows_xla and not self.is_compute_heavy

    @abc.abstractmethod
    def fit(self, experience: Experience) -> None:
        """Sets non-trainable statistics, such as normalization scales, before each epoch's training.

        Args:
            experience: All real steps so far, with their encoded states.
        """

    @abc.abstractmethod
    def predict(self, state: Nest, action: Nest, seed: Seed) -> Prediction:
        """Samples one step for each env in a batch.

        Args:
            state: Encoder states, [batch, ...].
            action: Values of the action space, [batch, ...].
            seed: A scalar uint64 seed for stateless sampling.

        Returns:
            The sampled next states, rewards and termination flags.
        """

    def predict_conservatively(self, state: Nest, action: Nest, seed: Seed) -> Prediction:
        """Samples one step for policy training or planning, without rewards that they could exploit.

        Args:
            state: Encoder states, [batch, ...].
            action: Values of the action space, [batch, ...].
            seed: A scalar uint64 seed for stateless sampling.

        Returns:
            By default, the result of `predict`.
        """
        return self.predict(state, action, seed)

    def make_mean_model(self) -> WorldModel | None:
        """Creates a view of this model, with the same variables, that predicts means instead of samples.

        Returns:
            The view, or by default None, for a model that can only sample.
        """
        return None

    def make_experience(self, replay: ReplayBuffer) -> Experience:
        """Creates the view of the real steps that `fit` and `examples` receive.

        Args:
            replay: The run's replay buffer.

        Returns:
            An `Experience` over `replay`. A model may return a subclass.
        """
        return Experience(replay, self.encoder)

    def finish_training(self, validation_batches: Sequence[Nest]) -> None:
        """Makes any choice that depends on the trained weights, after each epoch's training.

        Args:
            validation_batches: Results of `examples` for each member's held-out steps.
        """

    def prepare_start_states(self, states: Nest, rng: np.random.Generator) -> Nest:
        """Completes real states from which simulated episodes will start.

        Args:
            states: Encoder states, [batch, ...], as arrays.
            rng: The generator of any random choice.

        Returns:
            States of the same structure. By default they are unchanged.
        """
        return states

    def examples(self, experience: Experience, indices: np.ndarray) -> Nest:
        """Builds the input of `loss`.

        Args:
            experience: The result of `make_experience`.
            indices: [..., members, batch], the replay indices at which the steps end.

        Returns:
            A nest of arrays whose leading axes are those of `indices`. By default it is a `Transition`.
        """
        return experience.get_transitions(indices)

    def augment_batch(self, examples: Nest, rng: np.random.Generator) -> Nest:
        """Perturbs training examples, for example with errors like those of simulated steps.

        Args:
            examples: A result of `examples`, [updates, members, batch, ...].
            rng: The generator of the perturbations.

        Returns:
            Examples of the same structure. By default they are unchanged.
        """
        return examples

    @abc.abstractmethod
    def loss(self, examples: Nest) -> tf.Tensor:
        """Computes the training loss, typically a negative log-likelihood.

        Args:
            examples: A result of `examples`, [members, batch, ...]. Each member has its own batch.

        Returns:
            [members, batch] float32.
        """

    @abc.abstractmethod
    def uncertainty(self, state: Nest, action: Nest) -> tf.Tensor:
        """Estimates the model's uncertainty about the next state.

        Args:
            state: Encoder states, [batch, ...].
            action: Values of the action space, [batch, ...].

        Returns:
            [batch] float32, non-negative.
        """

    @abc.abstractmethod
    def decode(self, state: Nest) -> Nest:
        """Converts states to observations.

        Args:
            state: Encoder states, [batch, ...].

        Returns:
            The latest observation of each state, [batch, ...].
        """

    @abc.abstractmethod
    def distance(self, state: Nest, other: Nest) -> tf.Tensor:
        """Computes the distance that measures prediction errors.

        Args:
            state: Encoder states, [batch, ...].
            other: The states to compare them with, of the same shape.

        Returns:
            [batch] float32, non-negative.
        """

    def get_negligible_uncertainty(self) -> float:
        """Returns the value of `uncertainty` up to which `caution` never penalizes a step. By default 0."""
        return 0.0

    def get_intrinsic_reward_scale(self, rewards: np.ndarray, progress: float) -> float:
        """Computes the current factor on the setting `intrinsic_reward_scale`.

        Args:
            rewards: All real rewards, clipped if `clip_rewards` is set.
            progress: The completed fraction of training.

        Returns:
            The factor. By default it is 1.
        """
        return 1.0

    def compute_intrinsic_reward(self, state: Nest, scale: tf.Tensor) -> tf.Tensor:
        """Computes the exploration bonus for reaching a state in the simulator.

        Args:
            state: Predicted encoder states, [batch, ...].
            scale: `intrinsic_reward_scale` times the result of `get_intrinsic_reward_scale`.

        Returns:
            [batch] float32, which is added to the reward. By default it is 0.
        """
        return tf.zeros(tf.nest.flatten(state)[0].shape[:1])
