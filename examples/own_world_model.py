"""Trains with a custom world model: a linear one, which matches the dynamics of this cart.

python examples/own_world_model.py runs/cart
"""

import sys
from typing import Any

import gymnasium
import numpy as np
import tensorflow as tf

import worldmodel_rl
from worldmodel_rl.core.coding import Flat
from worldmodel_rl.models.experience import Experience, Transition
from worldmodel_rl.models.vector_encoder import VectorEncoder
from worldmodel_rl.models.world_model import Prediction, WorldModel


class Cart(gymnasium.Env[np.ndarray, np.ndarray]):
    """The goal is to stop a cart at position 0. Zero force gives a return of about -20."""

    observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (2,), np.float64)
    action_space = gymnasium.spaces.Box(-1, 1, (1,))

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        super().reset(seed=seed)
        self.position = float(self.np_random.choice([-1.0, 1.0]))
        self.velocity = 0.0
        self.step_count = 0
        return np.array([self.position, self.velocity]), {}

    def step(self, force: np.ndarray) -> Any:
        self.velocity = 0.8 * self.velocity + 0.1 * float(force[0])
        self.position += self.velocity
        self.step_count += 1
        return np.array([self.position, self.velocity]), -abs(self.position), False, self.step_count == 20, {}


class LinearModel(WorldModel):
    """Learns linear dynamics, with a known reward function. A state's `reals` hold the observation."""

    encoder: VectorEncoder

    def __init__(self, encoder: VectorEncoder) -> None:
        super().__init__(encoder)
        size = encoder.coding.num_reals
        self.motion = tf.Variable(tf.zeros([1, size + encoder.actions.num_reals, size]))

    def fit(self, experience: Experience) -> None:
        """Does nothing, since this model has no normalization statistics."""

    def predict(self, state: Flat, action: tf.Tensor, seed: tf.Tensor) -> Prediction:
        reals = self._predict_reals(state, action)
        all_false = tf.zeros(reals.shape[:1], tf.bool)
        return Prediction(
            state._replace(reals=reals), -tf.abs(tf.cast(reals[:, 0], tf.float32)), all_false, all_false
        )

    def loss(self, steps: Transition) -> tf.Tensor:
        predicted = steps.state._replace(reals=self._predict_reals(steps.state, steps.action))
        return tf.square(self.distance(predicted, steps.next_state))

    def uncertainty(self, state: Flat, action: tf.Tensor) -> tf.Tensor:
        return tf.zeros(action.shape[:1])

    def decode(self, state: Flat) -> tf.Tensor:
        return self.encoder.decode(state)

    def distance(self, state: Flat, other: Flat) -> tf.Tensor:
        return tf.cast(tf.reduce_sum(tf.abs(state.reals - other.reals), axis=-1), tf.float32)

    def _predict_reals(self, state: Flat, action: tf.Tensor) -> tf.Tensor:
        inputs = tf.concat([tf.cast(state.reals, tf.float32), action], axis=-1)
        return state.reals + tf.cast(inputs @ self.motion[0], tf.float64)


def main(run_directory: str) -> tuple[float, np.ndarray]:
    """Returns the mean real return, and the predicted observation after maximum force from rest at 1."""
    run = worldmodel_rl.train(Cart, run_directory, world_model=LinearModel, num_real_env_frames=200, epochs=2)
    simulator = worldmodel_rl.SimulatedGymEnv(run_directory, world_model=LinearModel)
    simulator.reset(options={"observations": [[1.0, 0.0]]})
    return float(np.mean(run.results["eval_returns"])), simulator.step([1.0])[0]


if __name__ == "__main__":
    print(*main(*sys.argv[1:]))
