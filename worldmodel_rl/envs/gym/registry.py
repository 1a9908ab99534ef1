"""Looks up an env's id in the registries of Gymnasium, PettingZoo and the legacy `gym` package."""

import contextlib
import dataclasses
import functools
import importlib
import inspect
import pkgutil
import re
import sys
from collections.abc import Callable
from typing import Any

import ale_py
import gymnasium
from gymnasium.envs import registration

from worldmodel_rl.core.errors import UserError, make_unknown_name_error
from worldmodel_rl.core.stored_names import StoredText, import_stored_module, make_stored_name_error

# Creates an env of any supported API from keyword arguments.
type EnvCreator = Callable[..., Any]

# By package and name, because `gym` and PettingZoo are optional.
_ENV_BASE_CLASSES = {
    ("gymnasium", "Env"),
    ("gym", "Env"),
    ("pettingzoo", "ParallelEnv"),
    ("pettingzoo", "AECEnv"),
}
_GYMNASIUM_KEYWORDS_SUFFIX = " was raised from the environment creator"
_KEYWORD_ERROR_PATTERN = re.compile(
    r"got an unexpected keyword argument '\w+'|missing \d+ required [\w -]+: [\w', ]+'|takes no arguments"
)


def find_env_creator(name: str) -> EnvCreator:
    """Returns the creator of `name`: an id, `module:id` or `module:function`.

    It also works in a subprocess, which has not run the script that registered the id.
    """
    module_name, _, env_id = name.rpartition(":")
    if module_name:
        if isinstance(name, StoredText):
            _validate_stored_name(module_name, env_id)
        return functools.partial(_create_from_module, module_name, env_id)
    if creator := _find_registered_creator(env_id):
        return creator
    raise _make_unknown_id_error(env_id)


def create_env(creator: EnvCreator, env_kwargs: dict[str, Any]) -> Any:
    """Returns `creator(**env_kwargs)`, or raises `UserError` if it does not accept those keywords."""
    try:
        return creator(**env_kwargs)
    except TypeError as error:
        # Gymnasium appends the keywords' values to the message, and they may be confidential.
        if env_kwargs and (match := _KEYWORD_ERROR_PATTERN.search(str(error))):
            raise UserError(
                f"Cannot create the env with the env_kwargs {list(env_kwargs)}: {match[0]}."
            ) from None
        if env_kwargs and _GYMNASIUM_KEYWORDS_SUFFIX in str(error):
            error.args = (str(error).partition(_GYMNASIUM_KEYWORDS_SUFFIX)[0],)
        raise


def _validate_stored_name(module_name: str, env_id: str) -> None:
    """Raises `UserError` unless `env_id` is an env class in `module_name`, or is not a callable in it."""
    module = import_stored_module(module_name)
    creator = getattr(module, env_id, None)
    is_env_class = inspect.isclass(creator) and any(
        (base.__module__.partition(".")[0], base.__name__) in _ENV_BASE_CLASSES for base in creator.__mro__
    )
    if module is None or (callable(creator) and not is_env_class and env_id not in gymnasium.registry):
        raise make_stored_name_error("rl_env_name", f"{module_name}:{env_id}")


def _create_from_module(module_name: str, env_id: str, /, **env_kwargs: Any) -> Any:
    try:
        module = importlib.import_module(module_name)
    except ImportError as error:
        raise UserError(f"Cannot create the env '{module_name}:{env_id}': {error}") from None
    creator = getattr(module, env_id, None)
    if env_id in gymnasium.registry or not callable(creator):
        creator = _find_registered_creator(env_id)
    if creator is None:
        raise _make_unknown_id_error(env_id)
    return creator(**env_kwargs)


def _find_registered_creator(env_id: str) -> EnvCreator | None:
    """Searches the registries. An id without a version selects the highest one."""
    gymnasium.register_envs(ale_py)
    if env_id in gymnasium.registry:
        return functools.partial(_make_gymnasium_env, _load_script_entry_point(gymnasium.registry[env_id]))
    if "gym" in sys.modules and env_id in sys.modules["gym"].envs.registry:
        spec = _load_script_entry_point(sys.modules["gym"].envs.registry[env_id])
        return functools.partial(spec.make, disable_env_checker=True)
    with contextlib.suppress(gymnasium.error.Error):
        namespace, name, version = registration.parse_env_id(env_id)
        highest_version = registration.find_highest_version(namespace, name)
        if version is None and highest_version is not None:
            return _find_registered_creator(registration.get_env_id(namespace, name, highest_version))
    return _find_petting_zoo_creator(env_id)


def _find_petting_zoo_creator(env_id: str) -> EnvCreator | None:
    """Prefers the parallel API, in which one real step is an action of every agent."""
    try:
        from pettingzoo import spec
        from pettingzoo.env_registry.exceptions import PettingZooRegistryError
    except ImportError:  # PettingZoo is optional.
        return None
    for api in ("parallel", "aec"):
        with contextlib.suppress(PettingZooRegistryError):
            return functools.partial(_make_petting_zoo_env, api, _load_script_entry_point(spec(api, env_id)))
    return None


def _load_script_entry_point(spec: Any) -> Any:
    """Replaces an entry point in `__main__` with the object itself, which is then pickled by value."""
    if isinstance(spec.entry_point, str) and spec.entry_point.startswith("__main__:"):
        return dataclasses.replace(spec, entry_point=pkgutil.resolve_name(spec.entry_point))
    return spec


def _make_gymnasium_env(spec: registration.EnvSpec, /, **env_kwargs: Any) -> Any:
    ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
    try:
        return gymnasium.make(spec, **{"disable_env_checker": True, **env_kwargs})
    except (gymnasium.error.Error, ImportError) as error:
        raise UserError(f"Cannot create the env {spec.id!r}: {error}") from None


def _make_petting_zoo_env(api: Any, spec: Any, /, **env_kwargs: Any) -> Any:
    from pettingzoo import make
    from pettingzoo.env_registry.exceptions import PettingZooRegistryError

    try:
        return make(api, spec, **env_kwargs)
    except PettingZooRegistryError as error:
        raise UserError(f"Cannot create the env {spec.id!r}: {error}") from None


def _make_unknown_id_error(env_id: str) -> UserError:
    petting_zoo_ids = getattr(sys.modules.get("pettingzoo"), "aec_registry", ())
    return make_unknown_name_error("env", env_id, [*gymnasium.registry, *petting_zoo_ids])
