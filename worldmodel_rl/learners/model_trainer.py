"""Maximum-likelihood training of a world model, with checkpoint selection on held-out steps."""

import math
from collections.abc import Callable

import numpy as np
import tensorflow as tf

from worldmodel_rl.config.network_settings import ModelSettings
from worldmodel_rl.core import nests
from worldmodel_rl.core.errors import DivergedError
from worldmodel_rl.core.nests import Nest
from worldmodel_rl.models.experience import Experience
from worldmodel_rl.models.holdout import HoldoutSplit
from worldmodel_rl.models.world_model import WorldModel
from worldmodel_rl.nets.optimizer import MuonAdamOptimizer
from worldmodel_rl.nets.replicas import SINGLE_REPLICA, Replicas
from worldmodel_rl.replay.reward_gaps import subsample_reward_gaps
from worldmodel_rl.replay.samplers import LossPrioritizedSampler

_UPDATES_PER_CALL = 25  # A model that is compute-heavy or has large examples does one update per call.
_VALIDATIONS_PER_EPOCH = 8
_VALIDATION_BATCH_SIZE = 512
_HEAVY_VALIDATION_BATCH_COUNT = 8
_MAX_GRADIENT_NORM = 10.0


class ModelTrainer(tf.Module):
    """Trains each ensemble member with its own validation split, and keeps the weights that fit it well.

    The ensemble as a whole therefore trains on every step, its members disagree where data is scarce, and a
    stochastic transition is not memorized, however long the training is.
    """

    def __init__(
        self, model: WorldModel, settings: ModelSettings, replicas: Replicas = SINGLE_REPLICA
    ) -> None:
        self._model = model
        self._settings = settings
        self._replicas = replicas
        self._holdout = HoldoutSplit(settings, model.members)
        use_xla = model.use_xla and replicas.count == 1
        self.optimizer = MuonAdamOptimizer(
            {"model": model},
            _MAX_GRADIENT_NORM,
            settings.weight_decay,
            compile_step=model.allows_xla and not use_xla,
            replicas=replicas,
        )
        self._sampler = LossPrioritizedSampler(settings.priority_share)
        if model.is_compute_heavy or model.has_large_examples:
            self._updates_per_call = 1
            self._validation_shape = (_HEAVY_VALIDATION_BATCH_COUNT, settings.batch_size)
        else:
            self._updates_per_call = _UPDATES_PER_CALL
            self._validation_shape = (1, _VALIDATION_BATCH_SIZE)
        self._compiled_updates = nests.make_tf_function(self._run_updates, xla=use_xla)
        self._compiled_loss = nests.make_tf_function(model.loss, xla=model.use_xla)

    def train(
        self,
        experience: Experience,
        num_updates: int,
        rng: np.random.Generator,
        completed_updates: int = 0,
        checkpoint_callback: Callable[[int], None] = lambda update_count: None,
    ) -> dict[str, float]:
        """Trains the model for one epoch, with a learning rate that decays to 0 on a cosine schedule.

        Args:
            experience: The real steps.
            num_updates: The number of gradient steps, rounded up to whole calls of the graph.
            rng: The generator for sampling and augmentation.
            completed_updates: The number of `num_updates` that were done before an interruption.
            checkpoint_callback: Called with the number of new updates whenever a checkpoint may be saved.

        Returns:
            The metrics `loss`, `held_out_loss` and `gradient_norm`, or none if no update remained.

        Raises:
            DivergedError: If a loss is not finite.
        """
        model = self._model
        step_indices = subsample_reward_gaps(experience.replay)
        splits = [
            self._holdout.split_indices(experience.replay, step_indices, member)
            for member in range(model.members)
        ]
        validation_indices = np.stack(
            [np.resize(rng.permutation(held_out), self._validation_shape) for _, held_out in splits], axis=1
        )
        validation_batches = [model.examples(experience, indices) for indices in validation_indices]
        schedule = self._make_learning_rate_schedule(num_updates)[
            completed_updates // self._updates_per_call :
        ]
        if not len(schedule):
            return {}
        best_weights = _BestWeights(model, self._compute_validation_losses(validation_batches))
        for learning_rates in np.array_split(schedule, min(_VALIDATIONS_PER_EPOCH, len(schedule))):
            shape = (*learning_rates.shape, self._settings.batch_size)
            samples = [self._sampler.sample(rng, training, math.prod(shape)) for training, _ in splits]
            # Both are [calls, updates, members, batch].
            indices = np.stack([sample.indices.reshape(shape) for sample in samples], axis=2)
            weights = np.stack([sample.weights.reshape(shape) for sample in samples], axis=2)
            for call in range(len(learning_rates)):
                batches = model.augment_batch(model.examples(experience, indices[call]), rng)
                losses, gradient_norms = nests.to_numpy(
                    self._compiled_updates(batches, weights[call], learning_rates[call])
                )
                if not np.isfinite(losses).all():
                    raise DivergedError("model/loss")
                self._sampler.update_priorities(indices[call], losses)
                checkpoint_callback(self._updates_per_call)
            best_weights.update_best(self._compute_validation_losses(validation_batches))
        best_weights.restore()
        model.finish_training(validation_batches)
        return {
            "loss": float(np.mean(losses * weights[-1])),
            "held_out_loss": float(best_weights.best_losses.mean()),
            "gradient_norm": float(gradient_norms.mean()),
        }

    def run_dry_updates(self, experience: Experience) -> int:
        """Runs one call of the graph for timing, with no lasting effect. Returns the number of updates."""
        optimizer = self.optimizer
        state = [optimizer.iterations, optimizer.adam_first_moments, optimizer.adam_second_moments]
        variables = tf.nest.flatten([*state, optimizer.muon_momenta])
        original_values = [variable.numpy() for variable in variables]
        shape = (self._updates_per_call, self._model.members, self._settings.batch_size)
        batches = self._model.examples(experience, np.resize(experience.replay.get_step_indices(), shape))
        losses, _ = self._compiled_updates(
            batches, np.zeros(shape, np.float32), np.zeros(shape[0], np.float32)
        )
        losses.numpy()  # Blocks until the device has finished.
        nests.assign_variables(variables, original_values)
        return self._updates_per_call

    def _make_learning_rate_schedule(self, num_updates: int) -> np.ndarray:
        """Returns the learning rates [calls, updates per call] of at least `num_updates` updates."""
        call_count = -(-num_updates // self._updates_per_call)
        angles = np.linspace(0, np.pi / 2, call_count * self._updates_per_call + 1)[:-1]
        learning_rates = self._settings.learning_rate * np.cos(angles) ** 2
        return learning_rates.astype(np.float32).reshape(-1, self._updates_per_call)

    def _compute_validation_losses(self, batches: list[Nest]) -> np.ndarray:
        return np.concatenate([self._compiled_loss(batch) for batch in batches], axis=1)

    def _run_updates(self, batches: Nest, weights: tf.Tensor, learning_rates: tf.Tensor) -> Nest:
        """Returns the losses [updates, members, batch] from before each update, and the gradient norms."""
        replicas = self._replicas

        def run_update(inputs: tuple[Nest, tf.Tensor, tf.Tensor]) -> Nest:
            batch, batch_weights, learning_rate = inputs

            def compute_loss() -> tuple[tf.Tensor, tf.Tensor]:
                local_batch, local_weights = replicas.shard_batch(batch, batch_weights)
                local_losses = self._model.loss(local_batch)
                total_loss = replicas.all_reduce_sum(tf.reduce_sum(local_weights * local_losses))
                mean_loss = total_loss / batch_weights.shape.num_elements()
                return mean_loss, replicas.all_gather_batch(local_losses, batch_weights.shape[1])

            gradient_norm, losses = self.optimizer.step(compute_loss, learning_rate)
            return losses, gradient_norm

        return tf.map_fn(
            run_update,
            (batches, weights, learning_rates),
            fn_output_signature=(tf.float32,) * 2,
            parallel_iterations=1,
        )


class _BestWeights:
    """For each member, the latest weights whose validation loss was within one standard error of the best."""

    def __init__(self, model: WorldModel, losses: np.ndarray) -> None:
        self._variables = model.trainable_variables
        self._best_values = [np.array(variable.numpy()) for variable in self._variables]
        self.best_losses = losses

    def update_best(self, losses: np.ndarray) -> None:
        """Records the current weights if their validation `losses` [members, steps] qualify."""
        differences = losses - self.best_losses
        is_accepted = differences.mean(axis=1) <= differences.std(axis=1) / math.sqrt(differences.shape[1])
        self.best_losses = np.where(differences.mean(axis=1, keepdims=True) < 0, losses, self.best_losses)
        for best_value, variable in zip(self._best_values, self._variables, strict=True):
            if best_value.shape[:1] == is_accepted.shape:
                best_value[is_accepted] = variable.numpy()[is_accepted]
            elif is_accepted.mean() >= 0.5:  # The members share a variable that has no member axis.
                best_value[...] = variable.numpy()

    def restore(self) -> None:
        """Assigns the recorded weights to the model."""
        nests.assign_variables(self._variables, self._best_values)
