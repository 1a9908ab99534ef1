"""The parts of a deployed agent that need the world model: the planner and the action filter."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf
from gymnasium.spaces import Box

from worldmodel_rl.core import columns, nests, random, spaces
from worldmodel_rl.core.errors import UserError
from worldmodel_rl.core.nests import Nest
from worldmodel_rl.deploy.agent_state import AgentState
from worldmodel_rl.deploy.forecast import validate_sequence
from worldmodel_rl.learners.lookahead import FutureExogenous
from worldmodel_rl.learners.sequence_planner import SequencePlanner
from worldmodel_rl.runs.bundles import ModelBundle, PolicyBundle
from worldmodel_rl.runs.run_spec import RunSpec


class ModelControl:
    """Revises the action that the policy has just stored in an agent's state.

    Args:
        policy_bundle: The policy. Its `model`, if any, enforces the constraints.
        planner_model: The model in which to plan, or None to keep the policy's action.
        agent_state: The agent's variables.
        policy_state: The variables that hold the policy's input state of the current step.
    """

    def __init__(
        self,
        policy_bundle: PolicyBundle,
        planner_model: ModelBundle | None,
        agent_state: AgentState,
        policy_state: Nest,
    ) -> None:
        self._encoder = policy_bundle.encoder
        self._agent_state = agent_state
        self._policy_state = policy_state
        self._filter = policy_bundle.make_action_filter()
        self._planner = policy_bundle.make_planner(planner_model, 1) if planner_model else None
        self._offsets = None
        planning_horizon = policy_bundle.run_spec.hparams.planner.planning_horizon
        if isinstance(self._planner, SequencePlanner):
            self._offsets = nests.make_variables(self._planner.initial_state(1)[1])
            planning_horizon = self._planner.rollout_length
        if planner_model and self._planner:
            self._compiled_plan = nests.make_tf_function(self._planner.act, xla=planner_model.model.use_xla)
        horizon = max(planning_horizon, self._filter.horizon if self._filter else 0)
        self._exogenous_shape = FutureExogenous.make_unknown(self._encoder, horizon).values.shape
        self._lives: Any = None
        self._compiled_revise = nests.make_tf_function(self._revise_action, xla=False)

    def revise_action(
        self,
        reward: float,
        is_episode_start: bool,
        temperature: float,
        seed: int,
        info: Mapping[str, Any],
        exogenous: np.ndarray | None,
    ) -> tuple[list[tf.Tensor], bool]:
        """Plans and filters the current step. `exogenous` is a result of `validate_future_exogenous`.

        Returns:
            The leaves of the action, and whether the filter replaced it.
        """
        lives = info.get("lives")
        life_lost = not is_episode_start and None not in (lives, self._lives) and lives < self._lives
        self._lives = lives
        values = np.zeros(self._exogenous_shape)
        known_count = 0
        if exogenous is not None:
            known_count = min(len(exogenous), len(values))
            values[:known_count, 0] = exogenous[:known_count]
        scalars = np.array([reward, is_episode_start, life_lost, temperature, seed, known_count], np.float64)
        action_leaves, intervened = self._compiled_revise(scalars, values)
        return action_leaves, bool(intervened)

    def _revise_action(self, scalars: tf.Tensor, exogenous_values: tf.Tensor) -> Nest:
        reward, is_episode_start, life_lost, temperature, seed, known_count = tf.unstack(scalars)
        planner_seed, filter_seed = random.split(tf.cast(seed, tf.uint64), 2)
        exogenous = FutureExogenous(exogenous_values, tf.cast(known_count, tf.int64))
        state, _, action = nests.read_variables(self._agent_state)
        reward = tf.where(is_episode_start > 0, 0.0, tf.cast(reward, tf.float32))
        state = self._encoder.record_outcome(state, reward[None], life_lost[None] > 0)
        if self._planner:
            planner_state = nests.read_variables(self._policy_state)
            if self._offsets is not None:
                planner_state = (planner_state, tf.where(is_episode_start > 0, 0.0, self._offsets))
            planner_state, policy_step = self._compiled_plan(
                planner_state, state, tf.cast(temperature, tf.float32), planner_seed, exogenous
            )
            action = policy_step.action
            if self._offsets is not None:
                self._offsets.assign(planner_state[1])
        intervened = tf.zeros([1], tf.bool)
        if self._filter:
            action, intervened = self._filter.filter_actions(state, action, filter_seed, exogenous=exogenous)
        nests.assign_variables(
            (self._agent_state.encoder_state, self._agent_state.last_action), (state, action)
        )
        return tf.nest.flatten(nests.index(action, 0)), intervened[0]


def validate_future_exogenous(run_spec: RunSpec, exogenous: Any) -> np.ndarray:
    """Returns the user's `exogenous` as [steps, exogenous columns], with zero-based discrete values.

    Raises:
        UserError: If the run has no exogenous columns, or a row is not a valid value of them.
    """
    indices = run_spec.exogenous_columns
    if not indices:
        raise UserError("exogenous was given, but the run was trained without exogenous columns.")
    all_names = run_spec.observation_column_names
    names = [all_names[index] for index in indices]
    row_space = Box(-np.inf, np.inf, (len(names),), np.float64)
    rows = validate_sequence(row_space, exogenous, "exogenous", names)
    values = np.array(rows, np.float64).reshape(len(rows), len(names))
    space = run_spec.observation_space
    is_discrete = ~columns.get_continuous_mask(space)
    ranges = np.hstack([spaces.get_discrete_ranges(leaf) for leaf in spaces.get_leaves(space).values()])
    for position in np.flatnonzero(is_discrete[indices]):
        start, size = ranges[:, is_discrete[: indices[position]].sum()]
        values[:, position] -= start
        if not np.isin(values[:, position], np.arange(size)).all():
            raise UserError(
                f"The discrete column {names[position]!r} of exogenous takes only the integers "
                f"{start} to {start + size - 1}."
            )
    return values
