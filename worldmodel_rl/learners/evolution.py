"""Evolution strategies (Salimans et al. 2017) with antithetic sampling and rank-based fitness shaping."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Self

import numpy as np
import scipy.stats
import tensorflow as tf

from worldmodel_rl.config.hparams import HParams
from worldmodel_rl.config.learner_settings import ESSettings
from worldmodel_rl.core import nests
from worldmodel_rl.learners.learner import Learner, LearnerContext, compute_learning_rate
from worldmodel_rl.learners.reductions import compute_weighted_mean
from worldmodel_rl.learners.returns import compute_gae
from worldmodel_rl.nets.optimizer import MuonAdamOptimizer
from worldmodel_rl.policies.actor_critic import ActorCritic
from worldmodel_rl.rollout.buffer import Rollout
from worldmodel_rl.stats.metrics import Metrics


def compute_pair_weights(fitness: np.ndarray) -> np.ndarray:
    """Returns [pairs] in [-1, 1]: the normalized rank difference within each row of `fitness` [pairs, 2]."""
    ranks = scipy.stats.rankdata(fitness).reshape(fitness.shape) / (fitness.size - 1)
    return np.asarray(ranks[:, 0] - ranks[:, 1])


class EvolutionStrategies(Learner):
    """Evaluates one weight perturbation per rollout. Its fitness is the mean discounted return-to-go."""

    logit_scale = 100.0
    has_value_function = False

    def __init__(
        self, policy: ActorCritic, read_rollout: Callable[[], Rollout], settings: ESSettings
    ) -> None:
        self._read_rollout = read_rollout
        self._settings = settings
        self.population_size = 2 * settings.num_pairs
        value_ids = {id(variable) for variable in policy.value_head.variables}
        self._parameters = [
            variable for variable in policy.trainable_variables if id(variable) not in value_ids
        ]
        self.optimizer = MuonAdamOptimizer(
            {"policy": policy}, settings.clip_grad_norm, exclude=policy.value_head.variables
        )
        self._noise_seeds: list[int] = []  # One per antithetic pair of the current generation.
        self._fitness_values: list[float] = []
        self._compiled_fitness = nests.make_tf_function(self._compute_fitness)
        self._compiled_gradient_step = nests.make_tf_function(self._apply_gradient_estimate)

    @classmethod
    def from_context(cls, context: LearnerContext) -> Self:
        assert isinstance(context.settings, ESSettings)
        return cls(context.policy, context.read_rollout, context.settings)

    @classmethod
    def get_unsupported_settings(cls, hparams: HParams) -> list[str]:
        names = ["learn_from_real_steps", *(f"aux_{name}" for name in hparams.aux.weights)]
        return [*names, "num_actors"] if hparams.model_free else names

    @contextlib.contextmanager
    def training_scope(self, rng: np.random.Generator) -> Iterator[None]:
        self._mean_parameters = [variable.numpy() for variable in self._parameters]
        self._perturb_parameters(rng)
        try:
            yield
        finally:
            nests.assign_variables(self._parameters, self._mean_parameters)

    def update(self, rng: np.random.Generator, progress: float) -> Metrics:
        fitness = float(self._compiled_fitness())
        self._fitness_values.append(fitness)
        if len(self._fitness_values) == self.population_size:
            gradients = self._estimate_gradients()
            nests.assign_variables(self._parameters, self._mean_parameters)
            self._compiled_gradient_step(gradients, tf.constant(progress, tf.float32))
            self._mean_parameters = [variable.numpy() for variable in self._parameters]
            self._noise_seeds = []
            self._fitness_values = []
        self._perturb_parameters(rng)
        return {"fitness": fitness}

    def _perturb_parameters(self, rng: np.random.Generator) -> None:
        """Assigns the next member of the population to the policy."""
        pair_index, is_antithetic = divmod(len(self._fitness_values), 2)
        if pair_index == len(self._noise_seeds):
            self._noise_seeds.append(int(rng.integers(2**63)))
        scale = self._settings.noise * (-1 if is_antithetic else 1)
        noises = self._generate_noise(self._noise_seeds[pair_index])
        for variable, mean, noise in zip(self._parameters, self._mean_parameters, noises, strict=True):
            variable.assign(mean + scale * noise)

    def _generate_noise(self, seed: int) -> list[np.ndarray]:
        rng = np.random.default_rng(seed)
        return [rng.standard_normal(mean.shape, np.float32) for mean in self._mean_parameters]

    def _compute_fitness(self) -> tf.Tensor:
        rollout = self._read_rollout()
        result = rollout.step_result
        zeros = tf.zeros_like(result.reward)
        returns = compute_gae(
            result.reward, zeros, zeros, result.terminated, result.truncated, self._settings.gae_gamma, 1.0
        )
        return compute_weighted_mean(returns, tf.cast(rollout.valid, tf.float32))

    def _estimate_gradients(self) -> list[np.ndarray]:
        """Returns the ascent direction of each parameter: the rank-weighted sum of the generation's noise."""
        gradients = [np.zeros_like(mean) for mean in self._mean_parameters]
        pair_weights = compute_pair_weights(np.reshape(self._fitness_values, [-1, 2]))
        for seed, pair_weight in zip(self._noise_seeds, pair_weights, strict=True):
            for gradient, noise in zip(gradients, self._generate_noise(seed), strict=True):
                gradient += pair_weight * noise
        return gradients

    def _apply_gradient_estimate(self, gradients: list[tf.Tensor], progress: tf.Tensor) -> None:
        def compute_surrogate_loss() -> tuple[tf.Tensor, tuple[()]]:
            pairs = zip(gradients, self._parameters, strict=True)
            return -sum(tf.reduce_sum(gradient * variable) for gradient, variable in pairs), ()

        self.optimizer.step(compute_surrogate_loss, compute_learning_rate(self._settings, progress))
