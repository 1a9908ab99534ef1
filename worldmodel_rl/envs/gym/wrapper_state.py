"""Reads and restores the statistics that wrappers such as `NormalizeObservation` accumulate over episodes.

A state maps names such as `NormalizeObservation/0/obs_rms/mean` to arrays. The number is the wrapper's index
among those of its class, from the innermost. A state contains:

- for any wrapper, each attribute that has a `mean`, a `var` and a `count`, as `RunningMeanStd` does;
- for a user's `ObservationWrapper`, `RewardWrapper` or `ActionWrapper`, also each number and numeric array.
"""

import collections
import functools
from collections.abc import Iterator, Mapping
from typing import Any

import gymnasium
import numpy as np

from worldmodel_rl.envs.gym.legacy import FromLegacy
from worldmodel_rl.envs.gym.subprocess_env import SubprocessEnv
from worldmodel_rl.envs.gym.types import Env

type WrapperState = Mapping[str, np.ndarray]

_MOMENT_NAMES = ("mean", "var", "count")
_TRANSFORM_CLASSES = (gymnasium.ObservationWrapper, gymnasium.RewardWrapper, gymnasium.ActionWrapper)
# The numeric attributes of these packages' wrappers are parameters, or last for only one episode.
_LIBRARY_PACKAGES = ("gymnasium", "worldmodel_rl")


class WrapperStateTracker:
    """Reads what the wrappers of `env` have accumulated since this object was created.

    Unchanged attributes are parameters. They are omitted, so that an evaluation can use other values.
    """

    def __init__(self, env: Env) -> None:
        self._env = env
        self._initial_state = read_wrapper_state(env)

    def read_changes(self) -> WrapperState:
        """Returns the changed attributes. No other thread may use the env during the call."""
        return {
            name: value
            for name, value in read_wrapper_state(self._env).items()
            if name not in self._initial_state or not np.array_equal(value, self._initial_state[name])
        }


def read_wrapper_state(env: Env) -> WrapperState:
    """Returns a copy of the state of the wrappers of `env`."""
    if isinstance(env.unwrapped, SubprocessEnv):
        return dict(env.unwrapped.apply_function(read_wrapper_state))
    values = {name: getattr(owner, attribute) for name, _, owner, attribute in _iterate_attributes(env)}
    return {name: np.array(value) for name, value in values.items() if value is not None}


def restore_wrapper_state(env: Env, state: WrapperState, *, freeze: bool = False) -> None:
    """Assigns `state` to the wrappers of `env`, and ignores the entries of wrappers that `env` lacks.

    With `freeze`, a restored wrapper that has the flag `update_running_mean` stops updating its statistics.
    """
    if not state:
        return
    if isinstance(env.unwrapped, SubprocessEnv):
        env.unwrapped.apply_function(functools.partial(restore_wrapper_state, state=state, freeze=freeze))
        return
    for name, wrapper, owner, attribute in list(_iterate_attributes(env)):
        if name not in state:
            continue
        value = state[name]
        is_array = value.ndim or isinstance(getattr(owner, attribute), np.ndarray)
        setattr(owner, attribute, value.copy() if is_array else value.item())
        if freeze and hasattr(type(wrapper), "update_running_mean"):
            wrapper.update_running_mean = False


def _iterate_attributes(env: Env) -> Iterator[tuple[str, Any, Any, str]]:
    """Yields the name, the wrapper, the owning object and the attribute name of each entry of a state."""
    class_counts: collections.Counter[str] = collections.Counter()
    for wrapper in reversed(list_wrappers(env)):
        class_name = type(wrapper).__name__
        prefix = f"{class_name}/{class_counts[class_name]}"
        class_counts[class_name] += 1
        package = type(wrapper).__module__.partition(".")[0]
        is_custom_transform = isinstance(wrapper, _TRANSFORM_CLASSES) and package not in _LIBRARY_PACKAGES
        for attribute, value in vars(wrapper).items():
            if all(_is_numeric(getattr(value, name, None)) for name in _MOMENT_NAMES):
                yield from ((f"{prefix}/{attribute}/{name}", wrapper, value, name) for name in _MOMENT_NAMES)
            elif is_custom_transform and (value is None or _is_numeric(value)):
                yield f"{prefix}/{attribute}", wrapper, wrapper, attribute


def list_wrappers(env: Any) -> list[Any]:
    """Returns the wrappers from the outermost to the innermost, including those of a legacy `gym` env."""
    wrappers = []
    while (inner_env := vars(env).get("_env" if isinstance(env, FromLegacy) else "env")) is not None:
        wrappers.append(env)
        env = inner_env
        if not hasattr(env, "unwrapped"):  # An env's attribute `env` may be any object.
            break
    return wrappers


def _is_numeric(value: Any) -> bool:
    return isinstance(value, int | float | np.number | np.ndarray) and np.asarray(value).dtype.kind in "iuf"
