"""A deterministic world model on a line, and real steps whose errors can be computed by hand."""

import numpy as np
import tensorflow as tf
from gymnasium.spaces import Box

from worldmodel_rl.models.vector_encoder import VectorEncoder
from worldmodel_rl.models.world_model import Prediction, WorldModel
from worldmodel_rl.replay.buffer import ReplayBuffer

OBSERVATION_SPACE = Box(-1000, 1000, (1,))
ACTION_SPACE = Box(-100, 100, (1,))


class LinearModel(WorldModel):
    """Predicts `position + gain * action + drift` and a constant reward. Its uncertainty is `abs(action)`."""

    allows_xla = False

    def __init__(self, gain=1.0, drift=0.0, reward=1.0):
        super().__init__(VectorEncoder(OBSERVATION_SPACE, ACTION_SPACE))
        self.gain = gain
        self.drift = drift
        self.reward = reward

    def fit(self, experience):
        pass

    def predict(self, state, action, seed):
        next_state = state._replace(reals=state.reals + tf.cast(self.gain * action + self.drift, tf.float64))
        flags = tf.zeros_like(action[:, 0], tf.bool)
        return Prediction(next_state, self.reward * tf.ones_like(action[:, 0]), flags, flags)

    def loss(self, examples):
        raise NotImplementedError

    def uncertainty(self, state, action):
        return tf.abs(action[..., 0])

    def decode(self, state):
        return state.reals

    def distance(self, state, other):
        return tf.cast(tf.abs(state.reals - other.reals)[..., 0], tf.float32)


def make_experience(model, *episodes):
    """Records `episodes`, each a list of actions. An action is added to the position, and its reward is 1."""
    replay = ReplayBuffer(None, OBSERVATION_SPACE, ACTION_SPACE)
    for episode in episodes:
        actions = np.float32([0, *episode])[:, None]
        is_first = np.arange(len(actions)) == 0
        columns = {
            "first": is_first,
            "action": actions,
            "observation": actions.cumsum(0),
            "reward": ~is_first,
        }
        replay.append(replay.make_rows(len(actions), columns))
    experience = model.make_experience(replay)
    experience.refresh()
    return experience
