"""Short rollouts of a vector model from a real state, for the action filter and the sequence planner."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from worldmodel_rl.core import nests, random
from worldmodel_rl.core.coding import Flat
from worldmodel_rl.core.nests import Nest
from worldmodel_rl.models.encoder import Encoder
from worldmodel_rl.models.history.encoder import HistoryEncoder
from worldmodel_rl.models.vector_encoder import VectorEncoder
from worldmodel_rl.models.world_model import WorldModel
from worldmodel_rl.policies.action_head import ActionDistribution
from worldmodel_rl.policies.actor_critic import ActorCritic

# Maps the step index, the policy's features and its distribution to raw actions.
type ActionRule = Callable[[tf.Tensor, tf.Tensor, ActionDistribution], Flat]


class FutureExogenous(NamedTuple):
    """The exogenous values of the next observations, as `ExogenousColumns` codes them.

    Attributes:
        values: [time, batch, columns] float64. A batch size of 1 applies to every row.
        count: The int64 number of leading steps that are known. The model continues from there.
    """

    values: tf.Tensor
    count: tf.Tensor

    @classmethod
    def make_unknown(cls, encoder: Encoder, length: int = 1) -> FutureExogenous:
        """Returns a placeholder for `length` steps, none of which is known."""
        column_count = encoder.exogenous.count if isinstance(encoder, HistoryEncoder) else 0
        return cls(tf.zeros([length, 1, column_count], tf.float64), tf.constant(0, tf.int64))

    def condition_state(self, encoder: Encoder, state: Nest, step_index: tf.Tensor) -> Nest:
        """Returns `state` such that its next prediction uses the values of `step_index` [], if known."""
        if not (isinstance(encoder, HistoryEncoder) and encoder.exogenous.count):
            return state
        values = tf.gather(self.values, tf.minimum(step_index, self.values.shape[0] - 1))
        conditioned = encoder.set_next_exogenous(state, tf.broadcast_to(values, state.next_exogenous.shape))
        is_known = tf.cast(step_index, tf.int64) < self.count
        return tf.nest.map_structure(lambda new, old: tf.where(is_known, new, old), conditioned, state)


class Trajectories(NamedTuple):
    """Rollouts with the leading axes [time, members, envs, plans]."""

    reals: tf.Tensor  # [..., num_reals]: the observation after each step. After termination it is constant.
    exogenous: tf.Tensor  # [..., exogenous columns]
    rewards: tf.Tensor
    life_lost: tf.Tensor
    is_running: tf.Tensor  # Whether the episode continues after the step.
    final_value: tf.Tensor  # [members, envs, plans]: the policy's value of the last state.


class Lookahead:
    """Simulates several plans from each env's state, in every member of a model.

    Args:
        model: The world model, whose encoder is a `VectorEncoder`.
        policy_encoder: The policy's encoder, whose normalization may differ from the model's.
        policy: Supplies the action distribution at each simulated state.
        horizon: The number of steps.
    """

    def __init__(self, model: WorldModel, policy_encoder: Encoder, policy: ActorCritic, horizon: int) -> None:
        assert isinstance(model.encoder, VectorEncoder)
        self.horizon = horizon
        self._model = model
        self._encoder = model.encoder
        self._policy_encoder = policy_encoder
        self._policy = policy

    def tile_envs(self, values: Nest, plan_count: int) -> Nest:
        """Repeats `values` [envs, ...] for each row of a batch [members * envs * plan_count, ...]."""
        env_indices = np.arange(tf.nest.flatten(values)[0].shape[0])
        return nests.gather(values, np.tile(env_indices.repeat(plan_count), self._model.members))

    def share_exogenous(self, trajectories: Trajectories, plan_count: int) -> FutureExogenous:
        """Returns each env's first exogenous sequence in `trajectories`, for `plan_count` plans to share."""
        by_env = tf.transpose(trajectories.exogenous[:, 0, :, 0], [1, 0, 2])
        values = tf.transpose(self.tile_envs(by_env, plan_count), [1, 0, 2])
        return FutureExogenous(values, tf.constant(self.horizon, tf.int64))

    def simulate(
        self,
        state: Nest,
        policy_state: Nest,
        plan_count: int,
        select_actions: ActionRule,
        exogenous: FutureExogenous,
        seed: random.Seed,
        *,
        sample_noise: bool = False,
    ) -> Trajectories:
        """Rolls out `plan_count` plans for each env.

        Args:
            state: The encoder states [envs, ...].
            policy_state: The policy's recurrent states [envs, ...].
            plan_count: The number of plans for each env.
            select_actions: Selects the actions of a batch whose rows are ordered as in `tile_envs`.
            exogenous: The known future values.
            seed: The seed of the model's samples.
            sample_noise: Whether to sample each step instead of predicting its mean.
        """
        model = self._model if sample_noise else self._model.make_mean_model() or self._model
        encoder = self._encoder
        shape = [model.members, tf.nest.flatten(state)[0].shape[0], plan_count]
        state, policy_state = self.tile_envs((state, policy_state), plan_count)

        def take_step(t: tf.Tensor, carry: Nest, arrays: list[tf.TensorArray]) -> tuple[Nest, ...]:
            state, policy_state, reals, was_running = carry
            features = self._policy_encoder.features(state)
            distribution, _, policy_state = self._policy(features, policy_state)
            action = encoder.actions.to_action(select_actions(t, features, distribution))
            state = exogenous.condition_state(encoder, state, t)
            state, reward, terminated, life_lost = model.predict_conservatively(
                state, action, random.fold_in(seed, t)
            )
            policy_state = self._policy.record_transition(policy_state, action, reward)
            latest = encoder.get_latest_observation(state)
            reals = nests.where(was_running, latest.reals, reals)
            is_running = was_running & ~terminated
            has_exogenous = isinstance(encoder, HistoryEncoder)
            exogenous_values = encoder.exogenous.get_values(latest) if has_exogenous else reals[:, :0]
            outputs = (reals, exogenous_values, reward, life_lost, is_running)
            arrays = [array.write(t, output) for array, output in zip(arrays, outputs, strict=True)]
            return t + 1, (state, policy_state, reals, is_running), arrays

        dtypes = (tf.float64, tf.float64, tf.float32, tf.bool, tf.bool)
        is_running = tf.ones([np.prod(shape)], tf.bool)
        _, (state, policy_state, _, _), arrays = tf.while_loop(
            lambda t, *_: t < self.horizon,
            take_step,
            (
                0,
                (state, policy_state, encoder.get_latest_observation(state).reals, is_running),
                [tf.TensorArray(dtype, self.horizon) for dtype in dtypes],
            ),
            parallel_iterations=1,
            maximum_iterations=self.horizon,
        )
        final_value = self._policy.compute_value(policy_state, self._policy_encoder.features(state))
        sequences = nests.reshape_leading([array.stack() for array in arrays], 2, [self.horizon, *shape])
        return Trajectories._make([*sequences, tf.reshape(final_value, shape)])
