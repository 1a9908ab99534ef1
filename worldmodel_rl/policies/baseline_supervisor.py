"""Selects the real actions of a run that has a `baseline_policy`."""

from typing import Any

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box

from worldmodel_rl.config.hparams import HParams
from worldmodel_rl.core import nests, spaces
from worldmodel_rl.core.nests import Nest
from worldmodel_rl.policies.host_controller import HostController

_MEAN_HOLD_STEPS = 4


class BaselineSupervisor:
    """Follows the baseline until the learned policy is in control, and adds excitation to either.

    The excitation identifies the effect of each action, which a controller's own actions do not. A continuous
    action gets a Gaussian offset that is held for a few steps. A discrete one is sometimes random.

    Attributes:
        is_policy_in_control: Whether to follow the learned policy's actions.
        excitation: The standard deviation of the offset as a fraction of the action's range, and the
            probability of a random discrete action.
    """

    def __init__(self, hparams: HParams, action_space: Space[Any], rng: np.random.Generator) -> None:
        self.is_policy_in_control = False
        self.excitation = hparams.exploration_share
        self._controller = HostController("baseline_policy", hparams.baseline_policy, action_space)
        self._action_space = action_space
        self._max_deviation = hparams.max_action_deviation
        self._rng = rng
        self._noise: dict[int, list[np.ndarray]] = {}
        self._baseline_actions: dict[int, Any] = {}

    def select_action(self, index: int, observation: Any, policy_action: Any, is_first: bool) -> Any:
        """Returns the action for env `index`, where the learned policy proposes `policy_action`."""
        space = self._action_space
        leaves = spaces.get_leaves(space).values()
        self._baseline_actions[index] = self._controller.select_action(index, observation, is_first)
        baseline_leaves = spaces.flatten_value(space, self._baseline_actions[index])
        followed_leaves = (
            spaces.flatten_value(space, policy_action) if self.is_policy_in_control else baseline_leaves
        )
        if index not in self._noise or self._rng.random() < 1 / _MEAN_HOLD_STEPS:
            self._noise[index] = [self._rng.normal(size=leaf.shape or ()) for leaf in leaves]
        return spaces.unflatten_value(
            space,
            map(self._excite, leaves, followed_leaves, baseline_leaves, self._noise[index], strict=True),
        )

    def select_actions(self, observations: Nest, policy_actions: Nest, is_first: np.ndarray) -> Nest:
        """Applies `select_action` to a batch."""
        rows = zip(nests.unstack(observations), nests.unstack(policy_actions), is_first.tolist(), strict=True)
        return nests.stack([self.select_action(index, *row) for index, row in enumerate(rows)])

    def get_baseline_actions(self) -> Nest:
        """Returns the baseline's own latest action [envs, ...] in each env."""
        return nests.stack([self._baseline_actions[index] for index in sorted(self._baseline_actions)])

    def _excite(self, space: Space[Any], action: Any, baseline: Any, noise: np.ndarray) -> np.ndarray:
        if not isinstance(space, Box):
            starts, sizes = spaces.get_discrete_ranges(space)
            random_action = np.reshape(starts + self._rng.integers(sizes), np.shape(action))
            return np.where(self._rng.random() < self.excitation, random_action, action).astype(space.dtype)
        span = space.high.astype(np.float64) - space.low
        # An unbounded action has no range, so its excitation follows its magnitude.
        action = action + self.excitation * noise * np.where(
            span < spaces.MAX_FINITE_BOUND, span, 1 + abs(action)
        )
        if self._max_deviation is not None:
            action = np.clip(
                action, baseline - self._max_deviation * span, baseline + self._max_deviation * span
            )
        if space.dtype is not None and space.dtype.kind != "f":
            action = baseline + np.trunc(action - baseline)
        return np.asarray(np.clip(action, space.low, space.high), space.dtype)
