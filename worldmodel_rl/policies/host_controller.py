"""A user's controller, such as `baseline_policy`, which runs in Python on one observation at a time."""

import copy
import inspect
from typing import Any

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box

from worldmodel_rl.config import specs
from worldmodel_rl.core import nests, spaces
from worldmodel_rl.core.errors import UserError
from worldmodel_rl.core.nests import Nest


class HostController:
    """Runs independent copies of a controller for a batch of episodes. The user's object is never modified.

    Args:
        setting_name: The name of the argument that holds `spec`, for error messages.
        spec: A function of an observation, an object with `act(observation)` and optionally `reset()`, a
            class of such objects, or the dotted path of one of these.
        action_space: The space of its actions. Continuous actions are clipped to their bounds.

    Raises:
        UserError: If `spec` is none of these, or cannot be copied.
    """

    def __init__(self, setting_name: str, spec: specs.Spec, action_space: Space[Any]) -> None:
        self._setting_name = setting_name
        self._action_space = action_space
        controller = spec if hasattr(spec, "act") else specs.resolve_callable(setting_name, spec)
        if inspect.isclass(controller):
            controller = specs.build_component(setting_name, controller, controller)
        elif inspect.ismethod(controller) and controller.__name__ == "act":
            controller = controller.__self__
        self._prototype = controller
        self._copies: dict[int, Any] = {}
        self._make_copy()

    def select_action(self, index: int, observation: Any, is_first: bool) -> Any:
        """Returns the action of copy `index`. If `is_first`, the observation starts a new episode."""
        controller = self._copies.get(index)
        if controller is None or (is_first and not hasattr(controller, "reset")):
            controller = self._copies[index] = self._make_copy()
        if is_first and hasattr(controller, "reset"):
            controller.reset()
        action = getattr(controller, "act", controller)(observation)
        name = f"The action of {self._setting_name}"
        action = spaces.validate_value(self._action_space, action, name)
        return spaces.map_leaves(_clip_to_bounds, self._action_space, action)

    def select_actions(self, observations: Nest, is_first: np.ndarray) -> Nest:
        """Returns the actions [batch, ...] of copies 0, 1, ... for `observations` [batch, ...]."""
        return nests.stack(
            [
                self.select_action(index, observation, bool(is_first[index]))
                for index, observation in enumerate(nests.unstack(observations))
            ]
        )

    def _make_copy(self) -> Any:
        try:
            return copy.deepcopy(self._prototype)
        except (TypeError, copy.Error) as error:
            raise UserError(
                f"{self._setting_name} also runs in the simulator, so copy.deepcopy must accept it: {error}"
            ) from None


def _clip_to_bounds(space: Space[Any], value: np.ndarray) -> np.ndarray:
    return np.clip(value, space.low, space.high) if isinstance(space, Box) else value
