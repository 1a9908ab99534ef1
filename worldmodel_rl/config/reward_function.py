"""Calls the user's `reward_function`, and validates its result."""

from collections.abc import Callable
from typing import Any

import numpy as np

from worldmodel_rl.config import specs
from worldmodel_rl.core.errors import UserError

_MAX_REWARD_MAGNITUDE = 1e30


class RewardFunction:
    """A known reward: a NumPy function of batches of observations, actions and next observations.

    Raises:
        UserError: If `spec` is not a callable or the name of one.
    """

    def __init__(self, spec: specs.Spec) -> None:
        self._function: Callable[..., Any] = specs.resolve_callable("reward_function", spec)

    def compute_rewards(
        self, observations: Any, actions: Any, next_observations: Any, count: int
    ) -> np.ndarray:
        """Returns the float32 rewards [count] of `count` steps. The arguments are nests [count, ...].

        Raises:
            UserError: If the function does not return one finite number for each step.
        """
        result = self._function(observations, actions, next_observations)
        try:
            rewards = np.asarray(result, np.float64)
        except TypeError, ValueError:
            raise UserError(f"reward_function must return numbers, got {type(result).__name__}.") from None
        if rewards.shape not in ((count,), (count, 1)):
            raise UserError(
                f"reward_function was given {count} steps, so it must return the shape ({count},), "
                f"got {rewards.shape}. Each argument has the batch as its first axis."
            )
        rewards = rewards.reshape(count)
        is_invalid = ~(np.abs(rewards) < _MAX_REWARD_MAGNITUDE)
        if is_invalid.any():
            raise UserError(
                f"reward_function returned {rewards[is_invalid][0]} for {is_invalid.sum()} of {count} steps. "
                "It must be finite for simulated observations too, which can leave the range of the data."
            )
        return rewards.astype(np.float32)
