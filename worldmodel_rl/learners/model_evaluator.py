"""Open-loop evaluation of a world model on real steps that it has not been trained on."""

import math
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from worldmodel_rl.config.hparams import HParams
from worldmodel_rl.core import nests, random
from worldmodel_rl.core.nests import Nest
from worldmodel_rl.models.experience import Experience
from worldmodel_rl.models.world_model import WorldModel
from worldmodel_rl.replay.buffer import NO_INDEX

HORIZONS = (1, 2, 3, 5, 10, 20, 30)
_ACTION_EFFECT_HORIZON = 3
_SAMPLE_ROLLOUT_COUNT = 2
# The tolerance of a cumulative reward: this fraction of the real sum plus this fraction of the mean absolute
# nonzero reward.
_REWARD_TOLERANCE = 0.02


class OpenLoopRollout(NamedTuple):
    """The model's prediction of a sequence of real steps, from its first state and its actions."""

    indices: np.ndarray  # [1 + steps]: rows of the replay buffer
    states: Nest  # [1 + steps, ...]: the real first state, then the predicted states
    rewards: np.ndarray  # [steps]: the predicted rewards


class _Comparison(NamedTuple):
    """Open-loop predictions compared with real states. Distances are those of `WorldModel.distance`."""

    prediction_error: np.ndarray  # [time, batch]: from the predicted state to the real state
    persistence_error: np.ndarray  # [time, batch]: from the first state to the real state
    action_effect: np.ndarray  # [time, batch]: between the predictions for real and for random actions
    predicted_reward: np.ndarray  # [time, batch]
    uncertainty: np.ndarray  # [batch], of the first step


class _BatchResult(NamedTuple):
    valid: np.ndarray  # [time, batch]: false past the end of an episode
    real_reward: np.ndarray  # [time, batch]
    comparison: _Comparison


class ModelEvaluator:
    """Runs real action sequences open loop in `model`, and compares the predictions with the real steps.

    Attributes:
        horizons: The numbers of steps after which metrics are reported.
        sample_rollouts: The longest rollouts of the last batch, for videos and the report.
    """

    def __init__(self, model: WorldModel, hparams: HParams) -> None:
        self._model = model
        self._batch_size = hparams.wm_eval_batch_size
        self._batch_count = hparams.wm_eval_num_batches
        requested_horizons = (
            math.ceil(ratio * hparams.simulated_rollout_length) for ratio in hparams.wm_eval_rollout_ratios
        )
        self.horizons = sorted({*HORIZONS, *requested_horizons} - {0})
        self.sample_rollouts: list[OpenLoopRollout] = []
        self._compiled_compare = nests.make_tf_function(self._compare_predictions, xla=model.use_xla)

    def evaluate(
        self, experience: Experience, start_index: int, rng: np.random.Generator
    ) -> dict[str, float]:
        """Evaluates the model on the rows of `experience` from `start_index` on.

        Returns:
            `error_H`: the distance to the real state after H steps, divided by that of predicting no change.
            `reward_accuracy_H`: the fraction of rollouts whose cumulative reward after H steps is correct.
            `action_effect`: the distance between three-step predictions for the real and for random actions,
            divided by the real change. Near 0, the model ignores the actions.
            `replayed_reward_per_step`, `actual_reward_per_step`: the mean predicted and real reward.
            `uncertainty`: the mean uncertainty of the first step.
            A ratio is NaN if its denominator is 0, as when no episode reaches the horizon.
        """
        batches = [self._evaluate_batch(experience, start_index, rng) for _ in range(self._batch_count)]
        valid, real_reward, comparison = tf.nest.map_structure(
            lambda *arrays: np.concatenate(arrays, axis=-1), *batches
        )
        magnitudes = np.abs(experience.replay["reward"])
        absolute_tolerance = _REWARD_TOLERANCE * (
            magnitudes[magnitudes > 0].mean() if magnitudes.any() else 0.0
        )
        is_reward_correct = np.isclose(
            comparison.predicted_reward.cumsum(axis=0),
            real_reward.cumsum(axis=0),
            rtol=_REWARD_TOLERANCE,
            atol=absolute_tolerance,
        )

        def compute_ratio(numerator: np.ndarray, denominator: np.ndarray, horizon: int) -> float:
            mask = valid[horizon - 1]
            total = denominator[horizon - 1][mask].sum()
            return float(numerator[horizon - 1][mask].sum() / total) if total else np.nan

        baseline = comparison.persistence_error
        metrics = {}
        for horizon in self.horizons:
            metrics[f"error_{horizon}"] = compute_ratio(comparison.prediction_error, baseline, horizon)
        for horizon in self.horizons:
            metrics[f"reward_accuracy_{horizon}"] = compute_ratio(is_reward_correct, valid, horizon)
        return metrics | {
            "action_effect": compute_ratio(comparison.action_effect, baseline, _ACTION_EFFECT_HORIZON),
            "replayed_reward_per_step": float(comparison.predicted_reward[valid].mean()),
            "actual_reward_per_step": float(real_reward[valid].mean()),
            "uncertainty": float(comparison.uncertainty.mean()),
        }

    def predict_open_loop(
        self, start_state: Nest, actions: Nest, seed: random.Seed, real_states: Nest = None
    ) -> tuple[Nest, tf.Tensor]:
        """Returns the states and rewards [time, batch] that `actions` produce from `start_state`.

        Exogenous columns take their values from `real_states` [time, batch], if those are given.
        """

        def predict_step(previous: Nest, inputs: Nest) -> Nest:
            state, _ = previous
            action, t = inputs
            if real_states is not None:
                state = self._model.encoder.condition_on_exogenous(state, nests.gather(real_states, t))
            prediction = self._model.predict(state, action, random.fold_in(seed, t))
            return prediction.state, prediction.reward

        length, batch_size = tf.nest.flatten(actions)[0].shape[:2]
        states, rewards = tf.scan(
            predict_step, (actions, tf.range(length)), (start_state, tf.zeros([batch_size]))
        )
        return states, rewards

    def _evaluate_batch(
        self, experience: Experience, start_index: int, rng: np.random.Generator
    ) -> _BatchResult:
        """Evaluates one random batch of sequences, and updates `sample_rollouts`."""
        replay = experience.replay
        first_indices = replay["previous"][rng.choice(replay.get_step_indices(start_index), self._batch_size)]
        indices = replay.get_sequence_indices(first_indices, self.horizons[-1] + 1)
        indices = indices[:, np.argsort(np.sum(indices == NO_INDEX, axis=0), kind="stable")]  # Longest first.
        valid = indices[1:] != NO_INDEX
        indices = np.where(indices == NO_INDEX, indices[1], indices)
        real_states = experience.get_states(indices)
        seed = random.sample_seed(rng)
        real_actions = replay.get_actions(indices[1:])
        random_actions = replay.get_actions(rng.choice(replay.get_step_indices(), valid.shape))
        comparison, sample_states = nests.to_numpy(
            self._compiled_compare(real_states, real_actions, random_actions, seed)
        )
        self.sample_rollouts = [
            OpenLoopRollout(
                indices=indices[: length + 1, column],
                states=nests.index(sample_states, np.s_[: length + 1, column]),
                rewards=comparison.predicted_reward[:length, column],
            )
            for column, length in enumerate(valid.sum(axis=0)[:_SAMPLE_ROLLOUT_COUNT])
        ]
        return _BatchResult(valid, replay["reward"][indices[1:]], comparison)

    def _compare_predictions(
        self, real_states: Nest, real_actions: Nest, random_actions: Nest, seed: random.Seed
    ) -> tuple[_Comparison, Nest]:
        """Returns the comparison with `real_states` [1 + time, batch], and the sample rollouts' states."""
        model = self._model
        start_state = nests.index(real_states, 0)
        target_states = nests.index(real_states, slice(1, None))
        # Both rollouts use the same seed, so that they differ only in their actions.
        stacked_actions = tf.nest.map_structure(lambda *pair: tf.stack(pair), real_actions, random_actions)
        states, rewards = tf.map_fn(
            lambda actions: self.predict_open_loop(start_state, actions, seed, target_states),
            stacked_actions,
            fn_output_signature=(tf.nest.map_structure(lambda leaf: leaf.dtype, start_state), tf.float32),
        )
        predicted_states = nests.index(states, 0)
        sample_states = tf.nest.map_structure(
            lambda first, rest: tf.concat([first[None], rest], 0)[:, :_SAMPLE_ROLLOUT_COUNT],
            start_state,
            predicted_states,
        )
        comparison = _Comparison(
            prediction_error=model.distance(predicted_states, target_states),
            persistence_error=model.distance(nests.index(real_states, slice(1)), target_states),
            action_effect=model.distance(predicted_states, nests.index(states, 1)),
            predicted_reward=rewards[0],
            uncertainty=model.uncertainty(start_state, nests.index(real_actions, 0)),
        )
        return comparison, sample_states
