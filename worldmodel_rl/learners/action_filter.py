"""A predictive safety filter (Wabersich and Zeilinger 2021) that applies `constraints` to real actions."""

import itertools
import math
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from worldmodel_rl.core import nests, random
from worldmodel_rl.core.coding import ActionCoding, Flat
from worldmodel_rl.core.constraints import Constraints
from worldmodel_rl.core.nests import Nest
from worldmodel_rl.learners.lookahead import FutureExogenous, Lookahead, Trajectories
from worldmodel_rl.models.encoder import Encoder
from worldmodel_rl.models.history.encoder import HistoryEncoder
from worldmodel_rl.models.state_constraints import StateConstraints
from worldmodel_rl.models.world_model import WorldModel
from worldmodel_rl.nets.distributions import MASKED_LOGIT
from worldmodel_rl.policies.action_head import ActionDistribution
from worldmodel_rl.policies.actor_critic import ActorCritic

_MIN_HORIZON = 16
# A model represents no dead time beyond its history, so this many further steps show an action's effect.
_STEPS_AFTER_HISTORY = 8
_SAMPLE_COUNT = 24
_INTERVAL_STDS = 3.0
_MAX_CONSTANT_BACKUPS = 16
_POLICY_BACKUP = 0
_BASELINE_BACKUP = 1
_COST_DISCOUNT = 0.9  # Later violations can still be prevented by later actions.
# If every plan crosses a limit, a plan qualifies with at most this multiple of the lowest cost.
_COST_TOLERANCE = 1.02
_BASELINE_COST_TOLERANCE = 1.5
_MIN_ACTION_DISTANCE = 1e-5
# Without a trained model: the fraction of an episode's initial headroom below which excitation stops, and
# the factor on random actions around the middle of their range.
_MIN_HEADROOM_FRACTION = 0.5
_UNMODELED_ACTION_SCALE = 0.25


class FilterResult(NamedTuple):
    """The actions to execute, and whether each [batch] differs from the proposed one."""

    action: Nest
    intervened: tf.Tensor


class ActionFilter:
    """Replaces an action from which the model finds no way to stay within the limits.

    A plan is a first action and a backup that takes the later ones: the policy, the baseline or a constant.
    It is safe if its forecast interval stays within the limits for `horizon` steps. The interval spans the
    members' means, plus three standard deviations of the noise. The filter first tests the proposed action
    with the policy as its backup. Only if that fails does it search for the safe plan whose first action is
    nearest to the proposed one.

    Args:
        constraints: The limits.
        model: The world model, on whose states the policy can act.
        policy_encoder: The policy's encoder.
        policy: The learned policy. Its action masks and `max_action_deviation` bind every plan.

    Attributes:
        constraints: The limits, on the model's states.
        horizon: The number of forecast steps.
    """

    def __init__(
        self, constraints: Constraints, model: WorldModel, policy_encoder: Encoder, policy: ActorCritic
    ) -> None:
        encoder = model.encoder
        history_length = encoder.history_length if isinstance(encoder, HistoryEncoder) else 0
        self.constraints = StateConstraints(constraints, encoder)
        self.horizon = max(_MIN_HORIZON, history_length + _STEPS_AFTER_HISTORY)
        self._coding = encoder.actions
        self._policy = policy
        self._policy_encoder = policy_encoder
        self._lookahead = Lookahead(model, policy_encoder, policy, self.horizon)
        self._samples_per_member = max(2, math.ceil(_SAMPLE_COUNT / model.members))
        # A plan's first action lies at the fraction `blend` of the way from the proposal to its backup's.
        constants = make_constant_actions(self._coding)
        blends = np.array([0, 0.5, 1] if self._coding.num_reals else [0, 1], np.float32)
        backup_count = _BASELINE_BACKUP + 1 + len(constants)
        self._backups = np.tile(np.arange(backup_count), len(blends))
        self._blends = blends.repeat(backup_count)
        self._constants = constants[np.maximum(self._backups - _BASELINE_BACKUP - 1, 0)]
        self._compiled_filter = nests.make_tf_function(self._filter_actions, xla=model.use_xla)

    def filter_actions(
        self,
        state: Nest,
        action: Nest,
        seed: random.Seed,
        *,
        baseline_action: Nest = None,
        exogenous: FutureExogenous | None = None,
    ) -> FilterResult:
        """Returns `action` where it is safe, and otherwise a replacement. It runs eagerly or in a graph.

        Args:
            state: The encoder states [batch, ...].
            action: The proposed actions [batch, ...], as values of the action space.
            seed: The seed of the forecast.
            baseline_action: The actions of `baseline_policy`, which replace its clone's for this step.
            exogenous: The known future values.
        """
        exogenous = exogenous or FutureExogenous.make_unknown(self.constraints.encoder)
        result: FilterResult = self._compiled_filter(state, action, seed, baseline_action, exogenous)
        return result

    def restrict_actions(
        self, state: Nest, action: Nest, initial_values: tf.Tensor, baseline_action: Nest = None
    ) -> FilterResult:
        """Stands in for `filter_actions` while the model is untrained.

        The baseline's action replaces `action` near a limit. Without a baseline, continuous actions are
        scaled toward the middle of their range, which does not count as an intervention.

        Args:
            state: The encoder states [batch, ...].
            action: The proposed actions [batch, ...].
            initial_values: The result of `constraints.get_values` at the start of each episode.
            baseline_action: The actions of `baseline_policy`, if there is one.
        """
        raw_action = self._to_raw_action(action)
        if baseline_action is None:
            scaled = raw_action._replace(reals=_UNMODELED_ACTION_SCALE * raw_action.reals)
            return FilterResult(self._coding.to_action(scaled), tf.zeros(initial_values.shape[:1], tf.bool))
        headroom = self.constraints.compute_headroom(self.constraints.get_values(state))
        min_headroom = _MIN_HEADROOM_FRACTION * tf.nn.relu(self.constraints.compute_headroom(initial_values))
        differs = _compute_distance(raw_action, self._to_raw_action(baseline_action)) > _MIN_ACTION_DISTANCE
        intervened = tf.reduce_any(headroom < min_headroom, axis=-1) & differs
        return FilterResult(nests.where(intervened, baseline_action, action), intervened)

    def _filter_actions(
        self, state: Nest, action: Nest, seed: random.Seed, baseline_action: Nest, exogenous: FutureExogenous
    ) -> FilterResult:
        proposal = self._to_raw_action(action)
        batch_size = proposal.reals.shape[0]
        policy_state = self._policy.initial_state(batch_size)
        first_actions = self._lookahead.tile_envs(proposal, self._samples_per_member)
        samples = self._lookahead.simulate(
            state,
            policy_state,
            self._samples_per_member,
            lambda t, _, distribution: _select_by_step(t, first_actions, distribution.mode()),
            exogenous,
            seed,
            sample_noise=True,
        )
        values = self.constraints.select_columns(samples.reals)
        means = tf.reduce_mean(values, axis=3, keepdims=True)
        variance = tf.reduce_mean(tf.square(values - means), axis=[1, 3])[:, :, None]
        radius = _INTERVAL_STDS * tf.sqrt(variance / (1 - 1 / self._samples_per_member))
        is_safe = self._compute_costs(means, radius)[:, 0] == 0

        def replace_unsafe_actions() -> FilterResult:
            replacement = self._search_plans(state, proposal, baseline_action, samples, radius, seed)
            intervened = ~is_safe & (_compute_distance(replacement, proposal) > _MIN_ACTION_DISTANCE)
            replaced = nests.where(intervened, self._coding.to_action(replacement), action)
            return FilterResult(replaced, intervened)

        result: FilterResult = tf.cond(
            tf.reduce_all(is_safe), lambda: FilterResult(action, ~is_safe), replace_unsafe_actions
        )
        return result

    def _search_plans(
        self,
        state: Nest,
        proposal: Flat,
        baseline_action: Nest,
        samples: Trajectories,
        radius: tf.Tensor,
        seed: random.Seed,
    ) -> Flat:
        """Returns the first action of each env's best plan."""
        batch_size = proposal.reals.shape[0]
        plan_count = len(self._backups)
        env_indices = np.arange(batch_size).repeat(plan_count)
        policy_state = self._policy.initial_state(batch_size)
        features = self._policy_encoder.features(nests.gather(state, env_indices))
        distribution = self._policy(features, nests.gather(policy_state, env_indices))[0]
        baseline = None
        if baseline_action is not None:
            baseline = nests.gather(self._to_raw_action(baseline_action), env_indices)
        backup = self._select_backup_actions(features, distribution, baseline)
        proposals = nests.gather(proposal, env_indices)
        blends = np.tile(self._blends, batch_size)[:, None]
        first_actions = Flat(
            proposals.reals + blends * (backup.reals - proposals.reals),
            tf.where(blends == 1, backup.choices, proposals.choices),
        )
        tiled_actions = self._lookahead.tile_envs(first_actions, 1)

        def select_actions(t: tf.Tensor, features: tf.Tensor, distribution: ActionDistribution) -> Flat:
            return _select_by_step(t, tiled_actions, self._select_backup_actions(features, distribution))

        exogenous = self._lookahead.share_exogenous(samples, plan_count)
        plans = self._lookahead.simulate(state, policy_state, plan_count, select_actions, exogenous, seed)
        costs = self._compute_costs(self.constraints.select_columns(plans.reals), radius)
        min_costs = tf.reduce_min(costs, axis=1, keepdims=True)
        distances = tf.reshape(_compute_distance(first_actions, proposals), costs.shape)
        ranks = tf.where(costs <= _COST_TOLERANCE * min_costs, distances, np.inf)
        if self._policy.baseline:
            # Where the model finds no safe plan, it overrules the baseline only for a clear gain.
            is_baseline = (self._backups == _BASELINE_BACKUP) & (self._blends == 1)
            is_comparable = (min_costs > 0) & (costs <= _BASELINE_COST_TOLERANCE * min_costs)
            ranks = tf.where(is_comparable & is_baseline, -1.0, ranks)
        selected = tf.argmin(ranks, axis=1, output_type=tf.int32) + plan_count * tf.range(batch_size)
        replacement: Flat = nests.gather(first_actions, selected)
        return replacement

    def _select_backup_actions(
        self, features: tf.Tensor, distribution: ActionDistribution, baseline: Flat | None = None
    ) -> Flat:
        """Returns the backup's action for each row of a batch [... * plans]."""
        coding = self._coding
        repeat_count = features.shape[0] // len(self._backups)
        backups = np.tile(self._backups, repeat_count)
        constants = np.tile(self._constants, [repeat_count, 1])
        if baseline is None:
            network = self._policy.baseline
            baseline = (network.get_distribution(features) if network else distribution).mode()
        # An unbounded action has no extremes, so its constants are offsets from the policy's action.
        center = tf.where(coding.is_unbounded, distribution.mean, 0.0)
        low = center - 1
        high = center + 1
        if distribution.bounds:
            max_deviation = (distribution.bounds[1] - distribution.bounds[0]) / 2
            low = tf.maximum(low, baseline.reals - max_deviation)
            high = tf.minimum(high, baseline.reals + max_deviation)
        constant = Flat(
            low + constants[:, : coding.num_reals] * (high - low),
            tf.constant(constants[:, coding.num_reals :].astype(np.int32)),
        )
        action = nests.where(tf.constant(backups == _BASELINE_BACKUP), baseline, constant)
        action = nests.where(tf.constant(backups == _POLICY_BACKUP), distribution.mode(), action)
        is_allowed = coding.compute_log_prob(distribution.logits, action.choices) > MASKED_LOGIT / 2
        choices = nests.where(is_allowed, action.choices, distribution.mode().choices)
        return Flat(tf.clip_by_value(action.reals, low, high), choices)

    def _compute_costs(self, means: tf.Tensor, radius: tf.Tensor) -> tf.Tensor:
        """Returns [envs, plans]: the discounted squared excess of the intervals over the limits.

        `means` is [time, members, envs, plans, columns], and `radius` is [time, envs, 1, columns].
        """
        headroom = tf.reduce_min(self.constraints.compute_headroom(means), axis=1) - radius
        excess = tf.nn.relu(-headroom) / self.constraints.compute_margins()
        discounts = _COST_DISCOUNT ** np.arange(self.horizon)[:, None, None, None]
        return tf.reduce_sum(discounts * tf.square(excess), axis=[0, 3])

    def _to_raw_action(self, action: Nest) -> Flat:
        batch_size = tf.nest.flatten(action)[0].shape[0]
        coding = self._coding
        return Flat(
            tf.reshape(coding.to_features(action)[:, : coding.num_reals], [batch_size, coding.num_reals]),
            tf.reshape(coding.flatten(action).choices, [batch_size, len(coding.choice_sizes)]),
        )


def make_constant_actions(coding: ActionCoding) -> np.ndarray:
    """Returns [count, columns] float32: fractions of each continuous range, then discrete indices.

    They are a full grid if that is small, and otherwise its extremes, its center and a fixed sample.
    """
    fractions = np.linspace(0, 1, 5 if coding.num_reals == 1 else 3)
    axes = [fractions] * coding.num_reals + [np.arange(size) for size in coding.choice_sizes]
    if math.prod(map(len, axes)) <= _MAX_CONSTANT_BACKUPS:
        return np.array([*itertools.product(*axes)], np.float32)
    rng = np.random.default_rng(0)
    columns = [
        [
            axis[0],
            axis[len(axis) // 2],
            axis[-1],
            *np.resize(rng.permutation(axis), _MAX_CONSTANT_BACKUPS - 3),
        ]
        for axis in axes
    ]
    table = np.array(columns, np.float32).T
    table[3:] = rng.permuted(table[3:], axis=0)
    return table


def _select_by_step(t: tf.Tensor, first: Flat, later: Flat) -> Flat:
    return Flat(tf.where(t == 0, first.reals, later.reals), tf.where(t == 0, first.choices, later.choices))


def _compute_distance(first: Flat, second: Flat) -> tf.Tensor:
    """Returns [batch]: the L1 distance of raw actions, in which a different choice counts as a full range."""
    changed_count = tf.reduce_sum(tf.cast(first.choices != second.choices, tf.float32), axis=-1)
    return tf.reduce_sum(tf.abs(first.reals - second.reals), axis=-1) + 2 * changed_count
