"""The batch wrapper that enforces `constraints`, and counts violations and interventions."""

from collections.abc import Callable

import numpy as np
import tensorflow as tf

from worldmodel_rl.core import nests, random
from worldmodel_rl.core.coding import make_space_spec
from worldmodel_rl.core.constraints import INTERVENTIONS_KEY, VIOLATIONS_KEY
from worldmodel_rl.core.nests import Nest
from worldmodel_rl.envs.batched.batch_env import BatchEnv, StepResult, Wrapper
from worldmodel_rl.learners.action_filter import FilterResult
from worldmodel_rl.models.state_constraints import StateConstraints
from worldmodel_rl.runs.bundles import PolicyBundle
from worldmodel_rl.stats.step_statistics import StepStatistics


class EnforceConstraints(Wrapper):
    """Passes each action through the bundle's `ActionFilter`, if it has a model.

    Its state is (the env's state, the constrained columns at the start of each episode).

    Args:
        env: A real or simulated env.
        policy_bundle: The policy of a run that has constraints.
        get_encoder_state: Extracts the encoder state from the state of `env`.
        statistics: Receives the counts of a real env.
        get_baseline_actions: Returns the actions of `baseline_policy` for the step in progress, on the host.
    """

    def __init__(
        self,
        env: BatchEnv,
        policy_bundle: PolicyBundle,
        get_encoder_state: Callable[[Nest], Nest],
        statistics: StepStatistics | None = None,
        get_baseline_actions: Callable[[], Nest] | None = None,
    ) -> None:
        super().__init__(env)
        assert policy_bundle.run_spec.constraints
        self._constraints = StateConstraints(policy_bundle.run_spec.constraints, policy_bundle.encoder)
        self._filter = policy_bundle.make_action_filter()
        self._is_model_trained = policy_bundle.is_model_trained
        self._get_encoder_state = get_encoder_state
        self._statistics = statistics
        self._get_baseline_actions = get_baseline_actions

    def initial_state(self) -> Nest:
        env_state = self.env.initial_state()
        return env_state, self._get_values(env_state)

    def reset(self, state: Nest, mask: tf.Tensor, seed: random.Seed) -> Nest:
        env_state, initial_values = state
        env_state = self.env.reset(env_state, mask, seed)
        return env_state, nests.where(mask, self._get_values(env_state), initial_values)

    def step(self, state: Nest, action: Nest, seed: random.Seed) -> tuple[Nest, StepResult]:
        env_state, initial_values = state
        filter_seed, step_seed = random.split(seed, 2)
        action, intervened = self._filter_actions(env_state, action, initial_values, filter_seed)
        env_state, result = self.env.step(env_state, action, step_seed)
        if self._statistics and self.callback_runner:
            headroom = self._constraints.compute_headroom(self._get_values(env_state))
            flags = tf.stack([tf.reduce_any(headroom < 0, axis=-1), intervened]) & result.extras["is_valid"]
            with tf.control_dependencies([self.callback_runner.call_async(self._record_counts, [flags])]):
                initial_values = tf.identity(initial_values)
        return (env_state, initial_values), result

    def observe(self, state: Nest) -> Nest:
        return self.env.observe(state[0])

    def observe_unwrapped(self, state: Nest) -> Nest:
        return self.env.observe_unwrapped(state[0])

    def _filter_actions(
        self, env_state: Nest, action: Nest, initial_values: tf.Tensor, seed: random.Seed
    ) -> FilterResult:
        action_filter = self._filter
        if action_filter is None:
            return FilterResult(action, tf.zeros([self.batch_size], tf.bool))
        state = self._get_encoder_state(env_state)
        baseline_action = self._read_baseline_actions(action)

        def apply_filter() -> FilterResult:
            return action_filter.filter_actions(state, action, seed, baseline_action=baseline_action)

        if self._is_model_trained is None:
            return apply_filter()
        result: FilterResult = tf.cond(
            self._is_model_trained.read_value(),
            apply_filter,
            lambda: action_filter.restrict_actions(state, action, initial_values, baseline_action),
        )
        return result

    def _read_baseline_actions(self, action: Nest) -> Nest:
        get_actions = self._get_baseline_actions
        if not (get_actions and self.callback_runner):
            return None
        spec = nests.make_batch_spec(make_space_spec(self.action_space), self.batch_size)
        # The dependency on `action` orders this call after the one that ran the baseline.
        return self.callback_runner.call_sync(
            lambda *_: tf.nest.flatten(get_actions()), tf.nest.flatten(action), spec
        )

    def _get_values(self, env_state: Nest) -> tf.Tensor:
        return self._constraints.get_values(self._get_encoder_state(env_state))

    def _record_counts(self, flags: np.ndarray) -> None:
        assert self._statistics
        violation_count, intervention_count = flags.sum(axis=1).tolist()
        self._statistics.add_counts({VIOLATIONS_KEY: violation_count, INTERVENTIONS_KEY: intervention_count})
