"""A reward penalty on model uncertainty in simulated rollouts, as in MOPO (Yu et al. 2020)."""

import numpy as np
import tensorflow as tf

from worldmodel_rl.core import nests
from worldmodel_rl.core.nests import Nest
from worldmodel_rl.models.experience import Experience
from worldmodel_rl.models.world_model import WorldModel

_THRESHOLD_QUANTILE = 0.98  # This fraction of the real steps has no penalty.
_MIN_THRESHOLD = 1e-9
_MAX_RELATIVE_EXCESS = 10.0
_CALIBRATION_SAMPLE_COUNT = 1024
_HEAVY_CALIBRATION_SAMPLE_COUNT = 16


class UncertaintyPenalty:
    """Penalizes steps on which `model` is more uncertain than on almost all real steps.

    The penalty is `coefficient * reward_std * clip(uncertainty / threshold - 1, 0, 10)`. It is 0 until the
    first call of `calibrate`.
    """

    def __init__(self, model: WorldModel, coefficient: float) -> None:
        self._model = model
        self._coefficient = coefficient
        self._threshold = tf.Variable(1.0, trainable=False)
        self._scale = tf.Variable(0.0, trainable=False)
        self._compiled_uncertainty = nests.make_tf_function(model.uncertainty, xla=model.use_xla)

    def calibrate(self, experience: Experience, rewards: np.ndarray, rng: np.random.Generator) -> None:
        """Sets the threshold from the model's uncertainty on `experience`, and the scale from `rewards`.

        `rewards` are the real rewards after any clipping. If they are constant, their magnitude replaces
        their standard deviation.
        """
        count = _HEAVY_CALIBRATION_SAMPLE_COUNT if self._model.is_compute_heavy else _CALIBRATION_SAMPLE_COUNT
        transitions = experience.get_transitions(rng.choice(experience.replay.get_step_indices(), count))
        uncertainty = self._compiled_uncertainty(transitions.state, transitions.action)
        min_threshold = max(self._model.get_negligible_uncertainty(), _MIN_THRESHOLD)
        self._threshold.assign(max(np.quantile(uncertainty, _THRESHOLD_QUANTILE), min_threshold))
        self._scale.assign(self._coefficient * (rewards.std() or np.abs(rewards).mean()))

    def compute_penalty(self, state: Nest, action: Nest) -> tf.Tensor:
        """Returns the penalty [batch] for taking `action` in `state`, in reward units."""
        relative_excess = self._model.uncertainty(state, action) / self._threshold - 1
        return self._scale * tf.clip_by_value(relative_excess, 0.0, _MAX_RELATIVE_EXCESS)
