"""Creates Gymnasium envs from an Atari game name, a registered id or a user's function."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import gymnasium

from worldmodel_rl.config import specs
from worldmodel_rl.config.hparams import HParams
from worldmodel_rl.core import spaces, text
from worldmodel_rl.core.errors import UserError
from worldmodel_rl.envs.gym import action_masks, guards, registry, timeout, wrappers
from worldmodel_rl.envs.gym.atari import AtariEnv
from worldmodel_rl.envs.gym.legacy import FromLegacy, is_legacy_env
from worldmodel_rl.envs.gym.petting_zoo import FromPettingZoo, is_petting_zoo_env
from worldmodel_rl.envs.gym.subprocess_env import SubprocessEnv
from worldmodel_rl.envs.gym.types import Env

type EnvFactory = Callable[..., Any]
type EnvSource = str | EnvFactory | Env | None

# Overrides that remove the env that a set or a stored run names.
NO_ENV_OVERRIDES = {"game": "", "rl_env_name": ""}


class BorrowedEnv(gymnasium.Wrapper[Any, Any, Any, Any]):
    """An env instance that the caller owns and closes. As a factory, it always returns itself."""

    def __call__(self) -> BorrowedEnv:
        """Returns this instance."""
        return self

    def close(self) -> None:
        """Leaves the wrapped env open."""


def to_env_factory(env: EnvSource, settings: dict[str, Any]) -> EnvFactory | None:
    """Converts the API's `env` argument to a factory. An id is stored in `settings`, and gives None."""
    if isinstance(env, str):
        if settings.setdefault("rl_env_name", env) != env:
            raise UserError(
                f"The env is specified twice, as {env} and as rl_env_name={settings['rl_env_name']}."
            )
        return None
    if isinstance(env, gymnasium.Env) or is_legacy_env(env) or is_petting_zoo_env(env):
        return BorrowedEnv(_convert_to_gymnasium(env))
    if env is not None and not callable(env):
        raise UserError(f"env must be an id, an env or a function that returns a new env, got {env!r}.")
    return env


def has_env(hparams: HParams, factory: EnvFactory | None) -> bool:
    """Returns whether `hparams` or `factory` specifies a real env."""
    return bool(factory or hparams.game or hparams.rl_env_name)


def make_env(hparams: HParams, factory: EnvFactory | None = None, *, evaluation: bool = False) -> Env:
    """Creates one real env in this process, with complete episodes and unclipped rewards."""
    return _make_wrapped_env(_get_base_factory(hparams, factory, evaluation), hparams, evaluation)


def make_envs(
    hparams: HParams, factory: EnvFactory | None, env_count: int, *, evaluation: bool = False
) -> list[Env]:
    """Creates `env_count` real envs, each in a subprocess if `real_env_processes` is set."""
    # A subprocess does not need these components, and they may not be picklable.
    env_hparams = hparams.replace(dict.fromkeys(("network", "actor_critic", "world_model", "writers")))
    wrapped_factory = functools.partial(
        _make_wrapped_env, _get_base_factory(hparams, factory, evaluation), env_hparams, evaluation
    )
    with contextlib.ExitStack() as stack:
        envs = [
            stack.enter_context(
                SubprocessEnv(wrapped_factory) if hparams.real_env_processes else wrapped_factory()
            )
            for _ in range(env_count)
        ]
        for env in envs:
            if isinstance(env, SubprocessEnv):
                env.connect()
        stack.pop_all()
    return envs


def get_callback_shapes(hparams: HParams) -> dict[str, tuple[int, ...]]:
    """Returns the shape of each callback's result, by callback name."""
    callbacks = _load_callbacks(hparams)
    return {name: wrappers.get_callback_shape(callback) for name, callback in callbacks.items()}


def _load_callbacks(hparams: HParams) -> dict[str, wrappers.Callback]:
    callback_specs = specs.to_dict("callbacks", hparams.callbacks)
    return {name: specs.resolve_callable("callbacks", spec) for name, spec in callback_specs.items()}


def _get_base_factory(hparams: HParams, factory: EnvFactory | None, evaluation: bool) -> EnvFactory:
    """Returns a function that creates the unwrapped env, and that also works in a subprocess."""
    sources = [f"{name}={value}" for name in NO_ENV_OVERRIDES if (value := getattr(hparams, name))]
    if factory:
        sources.append("a function")
    if len(sources) > 1:
        raise UserError(f"The env is specified twice, as {sources[0]} and as {sources[1]}. Remove one.")
    env_kwargs = (
        {} if isinstance(factory, BorrowedEnv) else specs.to_keywords("env_kwargs", hparams.env_kwargs)
    )
    if hparams.game:
        if env_kwargs:
            raise UserError("env_kwargs cannot be combined with game. Use an id such as ALE/Pong-v5.")
        max_noops = hparams.eval_max_num_noops if evaluation else hparams.max_num_noops
        return functools.partial(AtariEnv, hparams.game, max_noops, hparams.sticky_actions)
    if hparams.rl_env_name:
        factory = registry.find_env_creator(hparams.rl_env_name)
    if factory is None:
        raise UserError(
            "No env is specified. Set game or rl_env_name, as in rl_env_name=CartPole-v1, "
            "or from Python pass a function that returns the env."
        )
    return functools.partial(registry.create_env, factory, env_kwargs)


def _make_wrapped_env(base_factory: EnvFactory, hparams: HParams, evaluation: bool) -> Env:
    env_factory = functools.partial(_apply_wrappers, base_factory, hparams, evaluation)
    timeout_seconds = hparams.env_timeout
    if timeout_seconds is None and (timeout.is_main_thread() or hparams.num_actors):
        # On any other thread, a timeout moves the env to a dedicated thread, so it is not the default.
        timeout_seconds = timeout.DEFAULT_TIMEOUT_SECONDS
    if timeout_seconds and not hparams.game:
        return timeout.CallTimeout(env_factory, timeout_seconds)
    return env_factory()


def _apply_wrappers(base_factory: EnvFactory, hparams: HParams, evaluation: bool) -> Env:
    base_env = _convert_to_gymnasium(base_factory())
    with contextlib.ExitStack() as stack:
        stack.callback(base_env.close)
        env = base_env if hparams.game else guards.NormalizeResults(base_env)
        unmodified_env = env
        if hparams.wrappers:
            env = wrappers.RecordUnwrapped(env)
        for wrapper in specs.to_list(hparams.wrappers):
            env = specs.build_component(
                "wrappers", wrapper, gymnasium.Env, env, default_module="gymnasium.wrappers"
            )
        if hparams.reset_options:
            env = wrappers.ResetOptions(env, specs.to_keywords("reset_options", hparams.reset_options))
        enforces_mask = (
            hparams.action_masks is None
            and not (hparams.game or spaces.has_action_mask(env.observation_space))
            and spaces.count_logits(env.action_space) > 0
        )
        if hparams.action_repeat > 1 or hparams.skipped_steps:
            if enforces_mask:  # An action can become masked while it is repeated.
                env = action_masks.EnforceActionMask(env)
            env = wrappers.ActionRepeat(env, hparams.action_repeat, hparams.skipped_steps)
        if hparams.callbacks and not evaluation:
            user_env = base_env if env is unmodified_env else env
            env = wrappers.StepCallbacks(env, _load_callbacks(hparams), user_env)
        if any(map(text.is_text_space, spaces.get_leaves(env.observation_space).values())):
            env = wrappers.EncodeText(env)
        if enforces_mask:
            env = action_masks.EnforceActionMask(env)
        if hparams.action_masks and not spaces.has_action_mask(env.observation_space):
            env = action_masks.MaskInObservation(env)
        if hparams.check_bounds is not False and not hparams.game:
            env = guards.CheckObservationBounds(env, hparams.check_bounds)
        stack.pop_all()
    return env


def _convert_to_gymnasium(env: object) -> Env:
    if is_legacy_env(env):
        return FromLegacy(env)
    if is_petting_zoo_env(env):
        return FromPettingZoo(env)
    if not isinstance(env, gymnasium.Env):
        raise UserError(f"The env function returned {env!r}, which is not a Gymnasium or PettingZoo env.")
    return env
