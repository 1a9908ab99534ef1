"""Fits the policy's clone of the baseline to `baseline_policy`, or else to the logged actions."""

import numpy as np
import tensorflow as tf

from worldmodel_rl.core import nests
from worldmodel_rl.models.arx import subsample_evenly
from worldmodel_rl.models.encoder import Encoder
from worldmodel_rl.models.experience import Experience
from worldmodel_rl.nets.optimizer import MuonAdamOptimizer
from worldmodel_rl.policies.baseline_network import BaselineNetwork, CloneNetwork
from worldmodel_rl.policies.host_controller import HostController
from worldmodel_rl.replay.buffer import ReplayBuffer

_MAX_STEP_COUNT = 65536
_BATCH_SIZE = 128
_UPDATES_PER_CALL = 100
_PASS_COUNT = 50
_CALL_COUNT_RANGE = (3, 50)
_LEARNING_RATE = 5e-3
_WEIGHT_DECAY = 0.1
_MAX_GRADIENT_NORM = 10.0
_HUBER_DELTA = 0.1  # In raw action units.
_LABEL_SMOOTHING = 0.1  # Leaves every discrete action likely enough for the learner to try it.


class BehaviorCloner(tf.Module):
    """Trains a copy of `baseline.clone`, and then assigns its weights to the clone.

    With a `controller`, each visited state is labeled with the controller's action there, whoever acted
    (DAgger, Ross et al. 2011). So the clone stays right in the states that the learned policy reaches.
    """

    def __init__(
        self,
        baseline: BaselineNetwork,
        encoder: Encoder,
        controller: HostController | None,
        rng: np.random.Generator,
    ) -> None:
        self._baseline = baseline
        self._encoder = encoder
        self._controller = controller
        self._labels = np.zeros([0, encoder.actions.width], np.float32)
        self.network = CloneNetwork(rng, encoder.get_action_feature_mask(), encoder.actions)
        self.optimizer = MuonAdamOptimizer({"network": self.network}, _MAX_GRADIENT_NORM, _WEIGHT_DECAY)
        self._compiled_updates = nests.make_tf_function(self._run_updates)

    def train(self, experience: Experience, rng: np.random.Generator) -> dict[str, float]:
        """Fits the clone to `experience`, and returns the metric `loss`."""
        replay = experience.replay
        steps = replay.get_step_indices()
        if self._controller:
            steps = subsample_evenly(steps, _MAX_STEP_COUNT)
            labels = self._label_states(self._controller, replay)[replay["previous"][steps]]
        else:
            steps = subsample_evenly(steps[replay["env"][steps] < 0], _MAX_STEP_COUNT)
            labels = self._encoder.actions.to_features(replay.get_actions(steps)).numpy()
        features = self._encoder.features(experience.get_states(replay["previous"][steps])).numpy()
        call_count = np.clip(
            _PASS_COUNT * len(steps) // (_BATCH_SIZE * _UPDATES_PER_CALL), *_CALL_COUNT_RANGE
        )
        schedule = np.linspace(_LEARNING_RATE, 0, call_count * _UPDATES_PER_CALL, False, dtype=np.float32)
        for learning_rates in np.split(schedule, call_count):
            indices = rng.integers(len(steps), size=[_UPDATES_PER_CALL, _BATCH_SIZE])
            losses = self._compiled_updates(features[indices], labels[indices], learning_rates)
        nests.assign_variables(self._baseline.clone.variables, self.network.variables)
        return {"loss": float(np.mean(losses))}

    def _label_states(self, controller: HostController, replay: ReplayBuffer) -> np.ndarray:
        """Returns the features of the controller's action at each row. Each row is labeled only once."""
        rows = np.arange(len(self._labels), len(replay))
        if len(rows):
            observations = nests.unstack(replay.get_observations(rows))
            actions = [
                controller.select_action(int(replay["env"][row]), observation, bool(replay["first"][row]))
                for row, observation in zip(rows, observations, strict=True)
            ]
            labels = self._encoder.actions.to_features(nests.stack(actions))
            self._labels = np.concatenate([self._labels, labels])
        return self._labels

    def _run_updates(self, features: tf.Tensor, labels: tf.Tensor, learning_rates: tf.Tensor) -> tf.Tensor:
        def run_update(inputs: tuple[tf.Tensor, tf.Tensor, tf.Tensor]) -> tf.Tensor:
            batch_features, batch_labels, learning_rate = inputs
            return self.optimizer.step(
                lambda: (self._compute_loss(batch_features, batch_labels),) * 2, learning_rate
            )[1]

        return tf.map_fn(
            run_update,
            (features, labels, learning_rates),
            fn_output_signature=tf.float32,
            parallel_iterations=1,
        )

    def _compute_loss(self, features: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
        actions = self._encoder.actions
        output = self.network(features)
        size = actions.num_reals
        errors = output[:, :size] - labels[:, :size]
        loss = tf.reduce_sum(tf.sqrt(tf.square(errors) + _HUBER_DELTA**2) - _HUBER_DELTA, axis=-1)
        groups = zip(
            actions.split_logits(output[:, size:]), actions.split_logits(labels[:, size:]), strict=True
        )
        for logits, one_hot in groups:
            targets = (1 - _LABEL_SMOOTHING) * one_hot + _LABEL_SMOOTHING / logits.shape[-1]
            loss -= tf.reduce_sum(targets * tf.nn.log_softmax(logits), axis=[-2, -1])
        return tf.reduce_mean(loss)
