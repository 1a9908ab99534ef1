"""Decision-time planning: each real action is selected by simulating candidate actions in the world model."""

import math
from collections.abc import Callable

import numpy as np
import tensorflow as tf

from worldmodel_rl.config.hparams import HParams
from worldmodel_rl.core import nests, random
from worldmodel_rl.core.coding import Flat
from worldmodel_rl.core.errors import UserError
from worldmodel_rl.core.nests import Nest
from worldmodel_rl.envs.batched.batch_env import BatchEnv, StepResult, Wrapper
from worldmodel_rl.envs.batched.wrappers import RewardBonus, TransformObservation, wrap_for_training
from worldmodel_rl.learners.lookahead import FutureExogenous
from worldmodel_rl.learners.returns import compute_gae
from worldmodel_rl.models.encoder import Encoder
from worldmodel_rl.models.state_constraints import StateConstraints
from worldmodel_rl.nets.distributions import MASKED_LOGIT
from worldmodel_rl.policies.action_head import mask_logits
from worldmodel_rl.policies.actor import PolicyStep
from worldmodel_rl.policies.actor_critic import ActorCritic
from worldmodel_rl.policies.exploration import EZGreedy
from worldmodel_rl.rollout.collector import Collector


def compute_candidate_logits(returns: tf.Tensor, log_prior: tf.Tensor, prior_weight: float) -> tf.Tensor:
    """Returns logits [envs, candidates] from `returns` [envs, candidates, rollouts] and the policy's prior.

    Mean returns are measured in standard errors, so `log_prior` decides where the rollouts are inconclusive.
    """
    mean = tf.reduce_mean(returns, axis=-1)
    variance = tf.reduce_mean(tf.square(returns - mean[..., None]), axis=[1, 2])[:, None]
    standard_error = tf.sqrt(variance / max(1, returns.shape[-1] - 1)) + 1e-6 * tf.reduce_max(tf.abs(mean))
    z_scores = tf.math.divide_no_nan(mean - tf.reduce_max(mean, axis=1, keepdims=True), standard_error)
    return z_scores + prior_weight * log_prior


class _SupplyExogenous(Wrapper):
    """Conditions a simulator on known values. Its state is (the env's state, the values, the step index)."""

    def __init__(self, env: BatchEnv, encoder: Encoder) -> None:
        super().__init__(env)
        self._encoder = encoder

    def initial_state(self) -> Nest:
        return self.env.initial_state(), FutureExogenous.make_unknown(self._encoder), tf.constant(0)

    def reset(self, state: Nest, mask: tf.Tensor, seed: random.Seed) -> Nest:
        return self.env.reset(state[0], mask, seed), *state[1:]

    def step(self, state: Nest, action: Nest, seed: random.Seed) -> tuple[Nest, StepResult]:
        model_state, exogenous, step_index = state
        model_state = exogenous.condition_state(self._encoder, model_state, step_index)
        model_state, result = self.env.step(model_state, action, seed)
        return (model_state, exogenous, step_index + 1), result

    def observe(self, state: Nest) -> Nest:
        return self.env.observe(state[0])


class Planner:
    """An `Actor` whose features are the world model's states.

    Each candidate action starts an equal number of rollouts, which bootstrap from the value function.

    Args:
        make_simulator: Maps a batch size to a simulated env whose observations are its states.
        encoder: The policy's encoder, whose normalization may differ from the model's.
        policy: Proposes the candidates, acts in the rollouts and evaluates their last states.
        hparams: The planner's settings and those that the policy was trained with.
        batch_size: The number of real envs.
        constraints: The limits whose penalty is subtracted from the rewards, if any.

    Raises:
        UserError: If there are more candidate actions than rollouts.
    """

    def __init__(
        self,
        make_simulator: Callable[[int], BatchEnv],
        encoder: Encoder,
        policy: ActorCritic,
        hparams: HParams,
        batch_size: int,
        constraints: StateConstraints | None = None,
    ) -> None:
        coding = encoder.actions
        settings = hparams.planner
        self._encoder = encoder
        self._policy = policy
        self._batch_size = batch_size
        self._prior_weight = settings.prior_weight
        self._gamma = hparams.get_learner_settings(real=False).gae_gamma
        self._enumerates_actions = (
            settings.uniform_first_action and len(coding.choice_sizes) == 1 and not coding.num_reals
        )
        self._candidate_count = (
            coding.num_logits if self._enumerates_actions else math.isqrt(settings.num_rollouts - 1) + 1
        )
        if self._candidate_count > settings.num_rollouts:
            raise UserError(
                f"The planner's num_rollouts={settings.num_rollouts} is less than the "
                f"{self._candidate_count} candidate actions. Increase it, or set uniform_first_action=false."
            )
        self._rollouts_per_candidate = settings.num_rollouts // self._candidate_count
        self._rollout_count = batch_size * self._candidate_count * self._rollouts_per_candidate
        # `EZGreedy` forces the candidate on the first step. Then epsilon is 1 (random) or 0 (policy).
        self._actor = EZGreedy(policy, coding, 1, self._rollout_count)
        is_random = settings.rollout_agent_type == "random"
        self._actor.epsilon.assign(np.full(self._rollout_count, is_random, np.float32))
        env = wrap_for_training(make_simulator(self._rollout_count), hparams)
        if constraints:
            env = RewardBonus(
                env,
                lambda state: (
                    -policy.value_head.scale * constraints.compute_penalty(constraints.get_values(state))
                ),
            )
        env = _SupplyExogenous(TransformObservation(env, encoder.features), encoder)
        self._collector = Collector(env, self._actor, settings.planning_horizon)

    def initial_state(self, batch_size: int) -> Nest:
        """Returns the policy's initial state. The planner keeps no plan between steps."""
        return self._policy.initial_state(batch_size)

    def act(
        self,
        state: Nest,
        features: Nest,
        temperature: tf.Tensor,
        seed: random.Seed,
        exogenous: FutureExogenous | None = None,
    ) -> tuple[Nest, PolicyStep]:
        """See `Actor.act`. `features` are the model's states, and `exogenous` the known future values."""
        exogenous = exogenous or FutureExogenous.make_unknown(self._encoder)
        candidate_seed, rollout_seed, selection_seed = random.split(seed, 3)
        shape = [self._batch_size, self._candidate_count]
        env_indices = np.arange(self._batch_size).repeat(self._candidate_count)
        model_states, policy_states = nests.gather((features, state), env_indices)
        distribution, value, next_states = self._policy(self._encoder.features(model_states), policy_states)
        raw_action = distribution.sample(1.0, candidate_seed)
        if self._enumerates_actions:
            all_actions = tf.tile(tf.range(self._candidate_count), [self._batch_size])
            raw_action = Flat(raw_action.reals, all_actions[:, None])
        action = self._encoder.actions.to_action(raw_action)
        log_prob = distribution.log_prob(raw_action)
        # Candidates that were sampled from the policy already reflect its prior.
        log_prior = tf.reshape(log_prob, shape) * float(self._enumerates_actions)
        returns = self._simulate_returns(model_states, policy_states, action, exogenous, rollout_seed)
        returns = tf.reshape(returns, [*shape, self._rollouts_per_candidate])
        logits = compute_candidate_logits(returns, log_prior, self._prior_weight)
        logits = mask_logits(logits, tf.reshape(log_prob, shape) > MASKED_LOGIT / 2)
        logits = (logits - tf.reduce_max(logits, axis=1, keepdims=True)) / tf.maximum(temperature, 1e-20)
        selected = random.categorical(selection_seed, logits) + self._candidate_count * tf.range(
            self._batch_size
        )
        policy_step = PolicyStep(
            action, raw_action, log_prob, value, tf.zeros_like(value, tf.bool), policy_states
        )
        return nests.gather(next_states, selected), nests.gather(policy_step, selected)

    def record_transition(self, state: Nest, action: Nest, reward: tf.Tensor) -> Nest:
        """See `Actor.record_transition`."""
        return self._policy.record_transition(state, action, reward)

    def compute_value(self, state: Nest, features: Nest) -> tf.Tensor:
        """See `Actor.compute_value`."""
        return self._policy.compute_value(state, self._encoder.features(features))

    def _simulate_returns(
        self,
        model_states: Nest,
        policy_states: Nest,
        actions: Nest,
        exogenous: FutureExogenous,
        seed: random.Seed,
    ) -> tf.Tensor:
        """Returns the discounted return of each rollout's first episode. Inputs are per candidate."""
        candidate_indices = np.arange(self._rollout_count) // self._rollouts_per_candidate
        model_states, policy_states, actions = nests.gather(
            (model_states, policy_states, actions), candidate_indices
        )
        actor_state = self._actor.make_repeat_state(policy_states, actions)
        env_state = (model_states, exogenous, tf.constant(0))
        rollout = self._collector.unroll(env_state, actor_state, tf.constant(1.0), seed)
        result = rollout.step_result
        value = rollout.policy_step.value
        advantage = compute_gae(
            result.reward, value, rollout.next_value, result.terminated, result.truncated, self._gamma, 1.0
        )
        return advantage[0] + value[0]
