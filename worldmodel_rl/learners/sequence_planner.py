"""Model predictive control of continuous actions, by the cross-entropy method around the policy."""

import numpy as np
import tensorflow as tf

from worldmodel_rl.config.hparams import HParams
from worldmodel_rl.core import nests, random
from worldmodel_rl.core.coding import Flat
from worldmodel_rl.core.nests import Nest
from worldmodel_rl.learners.lookahead import FutureExogenous, Lookahead, Trajectories
from worldmodel_rl.models.encoder import Encoder
from worldmodel_rl.models.state_constraints import StateConstraints
from worldmodel_rl.models.world_model import WorldModel
from worldmodel_rl.policies.action_head import ActionDistribution
from worldmodel_rl.policies.actor import PolicyStep
from worldmodel_rl.policies.actor_critic import ActorCritic

_NOISE_STDS = (0.4, 0.2, 0.1)  # One for each iteration, in raw actions, whose range is 2.
_NOISE_CORRELATION = 0.7  # Between consecutive steps of a sequence.
_ELITE_FRACTION = 0.125
_PESSIMISM = 1.0  # In standard deviations of the members' gains over the policy.
# The cost of a mean squared offset of 1, in standard deviations of the returns. The learned reward and the
# value function are accurate only near the policy's own actions.
_OFFSET_COST = 1.0
# The policy alone takes this many further steps, so that a rollout ends where the value function was trained.
_TAIL_LENGTH = 32
_FIXED_PLAN_COUNT = 2  # The policy itself and the current mean.


class SequencePlanner:
    """An `Actor` on the model's states that optimizes a sequence of offsets from the policy's actions.

    Every member simulates every sequence without noise and with the same exogenous values. A sequence's score
    is its mean gain over the policy, less the members' disagreement about it and a cost on its offsets.
    The best sequence supplies the action, and its remainder is the mean from which the next step starts.
    Discrete components follow the policy. The state is (the policy's state, the offsets).

    Args:
        model: A world model that has a mean model.
        encoder: The policy's encoder.
        policy: Acts in the rollouts, evaluates their last states, and supplies `max_action_deviation`.
        hparams: The planner's settings and those that the policy was trained with.
        constraints: The limits whose penalty is subtracted from the rewards, if any.

    Attributes:
        rollout_length: The number of simulated steps, which exceeds the length of a sequence.
    """

    def __init__(
        self,
        model: WorldModel,
        encoder: Encoder,
        policy: ActorCritic,
        hparams: HParams,
        constraints: StateConstraints | None,
    ) -> None:
        self._encoder = encoder
        self._policy = policy
        self._hparams = hparams
        self._constraints = constraints
        self._horizon = horizon = hparams.planner.planning_horizon
        self._plan_count = _FIXED_PLAN_COUNT + hparams.planner.num_rollouts
        self._lookahead = Lookahead(model, encoder, policy, horizon + _TAIL_LENGTH)
        self.rollout_length = self._lookahead.horizon
        lags = np.abs(np.arange(horizon) - np.arange(horizon)[:, None])
        self._noise_factor = np.linalg.cholesky(_NOISE_CORRELATION**lags).astype(np.float32)

    def initial_state(self, batch_size: int) -> Nest:
        """See `Actor.initial_state`."""
        offsets = tf.zeros([batch_size, self._horizon, self._encoder.actions.num_reals])
        return self._policy.initial_state(batch_size), offsets

    def act(
        self,
        state: Nest,
        features: Nest,
        temperature: tf.Tensor,
        seed: random.Seed,
        exogenous: FutureExogenous | None = None,
    ) -> tuple[Nest, PolicyStep]:
        """See `Actor.act`. `features` are the model's states, and `exogenous` the known future values."""
        policy_state, offsets = state
        search_seed, action_seed = random.split(seed, 2)
        exogenous = exogenous or FutureExogenous.make_unknown(self._encoder)
        offsets = self._optimize_offsets(features, policy_state, offsets, exogenous, search_seed)
        distribution, value, next_policy_state = self._policy(self._encoder.features(features), policy_state)
        raw_action = self._shift_mean(distribution, offsets[:, 0]).sample(temperature, action_seed)
        policy_step = PolicyStep(
            self._encoder.actions.to_action(raw_action),
            raw_action,
            distribution.log_prob(raw_action),
            value,
            tf.zeros_like(value, tf.bool),
            policy_state,
        )
        return (next_policy_state, tf.pad(offsets[:, 1:], [(0, 0), (0, 1), (0, 0)])), policy_step

    def record_transition(self, state: Nest, action: Nest, reward: tf.Tensor) -> Nest:
        """See `Actor.record_transition`."""
        return self._policy.record_transition(state[0], action, reward), state[1]

    def compute_value(self, state: Nest, features: Nest) -> tf.Tensor:
        """See `Actor.compute_value`."""
        return self._policy.compute_value(state[0], self._encoder.features(features))

    def _optimize_offsets(
        self,
        state: Nest,
        policy_state: Nest,
        offsets: tf.Tensor,
        exogenous: FutureExogenous,
        seed: random.Seed,
    ) -> tf.Tensor:
        """Returns the best offsets [batch, horizon, num_reals] of a search that starts at `offsets`."""
        lookahead = self._lookahead
        batch_size, horizon, action_size = offsets.shape
        model_seed, noise_seed = random.split(seed, 2)
        if exogenous.values.shape[-1]:
            reference = lookahead.simulate(
                state, policy_state, 1, lambda t, _, distribution: distribution.mode(), exogenous, model_seed
            )
            exogenous = lookahead.share_exogenous(reference, self._plan_count)
        noise_shape = [batch_size, self._plan_count - _FIXED_PLAN_COUNT, horizon, action_size]
        elite_count = max(1, round(_ELITE_FRACTION * self._plan_count))

        def refine(iteration: tf.Tensor, mean: tf.Tensor, _: tf.Tensor) -> tuple[tf.Tensor, ...]:
            noise = random.normal(random.fold_in(noise_seed, iteration), noise_shape)
            noise = tf.gather(_NOISE_STDS, iteration) * tf.einsum("ts,bpsa->bpta", self._noise_factor, noise)
            mean = mean[:, None]
            plans = tf.clip_by_value(tf.concat([tf.zeros_like(mean), mean, mean + noise], axis=1), -2.0, 2.0)
            by_step = tf.transpose(lookahead.tile_envs(nests.reshape_leading(plans, 2, [-1]), 1), [1, 0, 2])
            by_step = tf.pad(by_step, [(0, _TAIL_LENGTH), (0, 0), (0, 0)])

            def select_actions(t: tf.Tensor, _: tf.Tensor, distribution: ActionDistribution) -> Flat:
                return self._shift_mean(distribution, tf.gather(by_step, t)).mode()

            returns = self._compute_returns(
                lookahead.simulate(
                    state, policy_state, self._plan_count, select_actions, exogenous, model_seed
                )
            )
            gains = returns - returns[..., :1]
            scores = tf.reduce_mean(gains, axis=0) - _PESSIMISM * tf.math.reduce_std(gains, axis=0)
            scores -= _OFFSET_COST * self._policy.value_head.scale * tf.reduce_mean(tf.square(plans), [2, 3])
            elites = tf.gather(plans, tf.math.top_k(scores, elite_count).indices, batch_dims=1)
            return iteration + 1, tf.reduce_mean(elites, axis=1), elites[:, 0]

        iteration_count = len(_NOISE_STDS)
        return tf.while_loop(
            lambda iteration, *_: iteration < iteration_count,
            refine,
            (0, offsets, offsets),
            parallel_iterations=1,
        )[2]

    def _shift_mean(self, distribution: ActionDistribution, offset: tf.Tensor) -> ActionDistribution:
        # The policy's mean may lie beyond a bound, where a small offset would have no effect.
        limits = np.where(self._encoder.actions.is_unbounded, np.inf, 1).astype(np.float32)
        mean = tf.minimum(tf.maximum(distribution.mean, -limits), limits) + offset
        return distribution._replace(
            mean=distribution.clip_to_bounds(distribution.mode()._replace(reals=mean)).reals
        )

    def _compute_returns(self, trajectories: Trajectories) -> tf.Tensor:
        """Returns the discounted returns [members, envs, plans], with the rewards of policy training."""
        hparams = self._hparams
        rewards = tf.sign(trajectories.rewards) if hparams.clip_rewards else trajectories.rewards
        continues = tf.cast(trajectories.is_running, tf.float32)
        if hparams.end_on_life_loss:
            life_lost = tf.cast(trajectories.life_lost, tf.float32)
            rewards -= hparams.life_loss_cost * life_lost
            continues *= 1 - life_lost
        if self._constraints:
            penalty = self._constraints.compute_penalty(self._constraints.select_columns(trajectories.reals))
            rewards -= self._policy.value_head.scale * penalty
        discounts = hparams.get_learner_settings(real=False).gae_gamma * continues
        weights = tf.math.cumprod(discounts, axis=0, exclusive=True)
        return (
            tf.reduce_sum(weights * rewards, axis=0) + weights[-1] * discounts[-1] * trajectories.final_value
        )
