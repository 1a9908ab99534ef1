"""Gymnasium wrappers that detect a real env's invalid results and report them."""

import logging
from collections.abc import Mapping
from typing import Any

import numpy as np

from worldmodel_rl.core import spaces
from worldmodel_rl.core.bounds import get_leaf_bounds
from worldmodel_rl.core.errors import EnvFaultError
from worldmodel_rl.envs.gym.types import Env, Wrapper

_logger = logging.getLogger(__name__)

_OBSERVATION_NAME = "The env's observation"


def normalize_reset_result(result: Any) -> tuple[Any, dict[str, Any]]:
    """Returns the `result` of an env's `reset` with a dict as its info, or raises `EnvFaultError`."""
    if not (isinstance(result, tuple) and len(result) == 2):
        raise EnvFaultError("The env's reset() must return (observation, info), as in the Gymnasium API.")
    return result[0], _normalize_info(result[1], "reset")


def normalize_step_result(result: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
    """Returns the `result` of an env's `step` with a dict as its info, or raises `EnvFaultError`."""
    if not (isinstance(result, tuple | list) and len(result) == 5):
        raise EnvFaultError(
            "The env's step() must return (observation, reward, terminated, truncated, info)."
        )
    observation, reward, terminated, truncated, info = result
    return observation, reward, terminated, truncated, _normalize_info(info, "step")


def _normalize_info(info: Any, method_name: str) -> Any:
    if not (info is None or isinstance(info, dict | Mapping)):
        raise EnvFaultError(
            f"The info of the env's {method_name}() must be a dict or None, got {type(info).__name__}."
        )
    return {} if info is None else info


class NormalizeResults(Wrapper):
    """Validates the structure of each result and replaces an info of None, for the wrappers around it."""

    def reset(self, **kwargs: Any) -> Any:
        return normalize_reset_result(self.env.reset(**kwargs))

    def step(self, action: Any) -> Any:
        return normalize_step_result(self.env.step(action))


class CheckObservationBounds(Wrapper):
    """Logs the first observation that exceeds the bounds of a `Box` by more than a tolerance.

    Args:
        env: The env to check.
        is_strict: Whether to raise `EnvFaultError` instead. With None, only an image that exceeds its bounds
            by more than their range raises, because its conversion to a frame would saturate.
    """

    def __init__(self, env: Env, is_strict: bool | None) -> None:
        super().__init__(env)
        self._bounds = get_leaf_bounds(env.observation_space, _OBSERVATION_NAME)
        self._is_strict = is_strict
        self._checks_saturation = is_strict is None and spaces.is_image(env.observation_space)
        self._has_warned = False

    def reset(self, **kwargs: Any) -> Any:
        return self._check_result(self.env.reset(**kwargs))

    def step(self, action: Any) -> Any:
        return self._check_result(self.env.step(action))

    def _check_result(self, result: Any) -> Any:
        """Checks the bounds and returns `result`. `RealBatchEnv` reports other faults, such as shapes."""
        if not self._bounds or (self._has_warned and not self._checks_saturation):
            return result
        leaves = spaces.flatten_value(self.observation_space, result[0], _OBSERVATION_NAME)
        for leaf_index, name, space, low, high in self._bounds:
            values = spaces.convert_to_array(leaves[leaf_index], name).ravel()
            if values.size != low.size or values.dtype.kind not in "biuf":
                continue
            if not np.count_nonzero((values < low) | (values > high)) or not np.isfinite(values).all():
                continue
            excess = np.maximum(low - values, values - high)
            index = int(excess.argmax())
            message = (
                f"{name} is outside its space: element {index} is {values[index]:g}, and its bounds are "
                f"{space.low.flat[index]:g} and {space.high.flat[index]:g}."
            )
            if self._is_strict:
                raise EnvFaultError(f"{message} If the bounds are only approximate, set check_bounds=false.")
            if self._checks_saturation and excess[index] > high[index] - low[index]:
                raise EnvFaultError(f"{message} Frames are scaled by these bounds, so correct them.")
            if not self._has_warned:
                self._has_warned = True
                _logger.warning("%s Set check_bounds=true to make this an error.", message)
        return result
