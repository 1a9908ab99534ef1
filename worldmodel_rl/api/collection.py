"""`collect`: records the steps of a policy as a dataset."""

import contextlib
import itertools
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import Space

from worldmodel_rl.api.episodes import HostPolicy, iterate_episode, make_agent_policy
from worldmodel_rl.config import specs
from worldmodel_rl.config.hparam_sets import SetSource, load_set
from worldmodel_rl.core import spaces
from worldmodel_rl.core.errors import UserError
from worldmodel_rl.core.files import PathLike
from worldmodel_rl.core.random import make_host_generator
from worldmodel_rl.datasets.recorder import Recorder
from worldmodel_rl.deploy.agent import Agent
from worldmodel_rl.envs.gym.identity import identify_env
from worldmodel_rl.envs.gym.types import Env
from worldmodel_rl.envs.gym.wrappers import get_max_episode_steps
from worldmodel_rl.runs import integrity
from worldmodel_rl.runs.bundles import PolicyBundle
from worldmodel_rl.runs.env_factory import NO_ENV_OVERRIDES, EnvFactory, EnvSource, make_env, to_env_factory
from worldmodel_rl.runs.resolve import apply_eval_overrides
from worldmodel_rl.runs.validation import validate_registry_names
from worldmodel_rl.stats.console import Console

# The settings that `dataset.json` stores, and that must match for a recording to be resumed.
_DATASET_SOURCE_SETTINGS = (
    "game",
    "rl_env_name",
    "seed",
    "action_repeat",
    "skipped_steps",
    "env_kwargs",
    "wrappers",
    "reset_options",
)


def collect(
    env: EnvSource,
    output_dir: PathLike,
    policy: Any = None,
    *,
    policy_dir: PathLike | None = None,
    deterministic: bool = False,
    **settings: Any,
) -> Path:
    """Records `num_real_env_frames` steps as a dataset. Repeating the call records only the missing steps.

    Args:
        env: A Gymnasium id, an env, or a function that returns a new env. None if the setting `game` or
            the run in `policy_dir` specifies the env.
        output_dir: A new or empty directory, or one that contains a dataset from the same source.
        policy: A function from an observation to an action, its import path, or an `Agent`. By default,
            actions are uniformly random.
        policy_dir: A run directory, or its `policy/`, whose last policy selects the actions.
        deterministic: Whether a trained policy takes its most probable action instead of sampling.
        **settings: Settings such as `num_real_env_frames`, `seed` and the env's options.

    Returns:
        The absolute path of the dataset directory.

    Raises:
        UserError: If both `policy` and `policy_dir` are given, a setting is invalid, an action or
            observation is outside its space, or `output_dir` is locked or has other content.
        MissingCheckpointError: If `policy_dir` contains no trained policy.
    """
    factory = to_env_factory(env, settings)
    return run_collection(factory, output_dir, None, settings, policy, policy_dir, deterministic)


def run_collection(
    factory: EnvFactory | None,
    output_dir: PathLike,
    hparams_set: SetSource,
    overrides: Mapping[str, Any],
    policy: Any,
    policy_dir: PathLike | None,
    deterministic: bool,
) -> Path:
    """Implements `collect`. `overrides` is a mapping, so its keys cannot collide with parameter names."""
    if policy_dir and policy is not None:
        raise UserError("Pass either policy or policy_dir, not both.")
    hparams = load_set(hparams_set, {**NO_ENV_OVERRIDES, **overrides} if factory else overrides)
    validate_registry_names(hparams)
    target_step_count = hparams.num_real_env_frames
    policy_name = specs.to_json(policy) or "random"
    if policy_dir:
        policy_bundle = PolicyBundle.load(policy_dir, overrides)
        eval_overrides = {name: value for name, value in overrides.items() if name != "num_real_env_frames"}
        hparams = apply_eval_overrides(
            policy_bundle.run_spec.hparams, None, eval_overrides, has_factory=bool(factory)
        )
        policy = Agent(policy_bundle.with_constraint_model(policy_dir, overrides), hparams.seed)
        policy_name = Path(os.path.abspath(policy_dir)).name  # noqa: PTH100
    host_policy = _make_host_policy(policy, deterministic)
    with make_env(hparams, factory) as base_env:
        env = policy.prepare_env(base_env) if isinstance(policy, Agent) else base_env
        spaces.validate_space(env.observation_space, "observation")
        spaces.validate_space(env.action_space, "action")
        max_episode_steps = hparams.rl_env_max_episode_steps if hparams.rl_env_max_episode_steps > 0 else None
        episode_limit = min(filter(None, (max_episode_steps, get_max_episode_steps(env))), default=None)
        source_settings = {name: getattr(hparams, name) for name in _DATASET_SOURCE_SETTINGS}
        source = {"policy": policy_name, **specs.to_json(source_settings)}
        recorder = Recorder(output_dir, env.observation_space, env.action_space, episode_limit, source)
        with contextlib.closing(recorder):
            env_identity = identify_env(env)
            integrity.check_env_identity(recorder.path, env_identity)
            integrity.save_env_identity(recorder.path, env_identity)
            _record_steps(env, host_policy, recorder, target_step_count, hparams.seed, max_episode_steps)
    Console().print_line(f"{recorder.path} contains {recorder.num_steps:,} steps.")
    return recorder.path


def _record_steps(
    env: Env,
    policy: HostPolicy | None,
    recorder: Recorder,
    target_step_count: int,
    seed: int,
    max_episode_steps: int | None,
) -> None:
    # Seeding with the step count keeps a resumed recording from repeating its earlier episodes.
    rng = make_host_generator(seed, "collect", recorder.num_steps)
    policy = policy or _make_random_policy(
        env.action_space, rng, spaces.has_action_mask(env.observation_space)
    )
    reset_seeds = itertools.chain([int(rng.integers(2**31))], itertools.repeat(None))
    steps = itertools.chain.from_iterable(
        iterate_episode(env, policy, reset_seed, max_episode_steps) for reset_seed in reset_seeds
    )
    console = Console()
    console.start_progress(recorder.num_steps, target_step_count, "collecting")
    try:
        while recorder.num_steps < target_step_count:
            step = next(steps)
            if step.action is None:
                recorder.record_reset(step.observation, step.info)
            else:
                recorder.record_step(
                    step.action, step.observation, step.reward, step.terminated, step.truncated, step.info
                )
            console.update_progress(recorder.num_steps)
    finally:
        console.stop_progress()


def _make_host_policy(policy: Any, deterministic: bool) -> HostPolicy | None:
    """Converts the `policy` argument of `collect`. Returns None for random actions."""
    if isinstance(policy, Agent):
        return make_agent_policy(policy, deterministic)
    if policy is None or policy == "random":
        return None
    function = specs.resolve_callable("policy", policy)
    return lambda observation, reward, is_first: function(observation)


def _make_random_policy(action_space: Space[Any], rng: np.random.Generator, use_mask: bool) -> HostPolicy:
    """Returns a policy that samples each action independently, among the allowed ones if `use_mask`."""
    action_space.seed(int(rng.integers(2**31)))

    def sample_action(observation: Any, reward: float, is_first: bool) -> Any:
        if not use_mask:
            return action_space.sample()
        mask_flags = iter(np.ravel(observation[spaces.ACTION_MASK]) != 0)

        def sample_leaf(leaf: Any) -> Any:
            starts, sizes = spaces.get_discrete_ranges(leaf)
            # An allowed action scores in [1, 2), and a masked action in [0, 1).
            indices = [np.argmax(rng.random(size) + np.fromiter(mask_flags, bool, size)) for size in sizes]
            return (starts + indices).reshape(leaf.shape) if indices else leaf.sample()

        return spaces.map_leaves(sample_leaf, action_space)

    return sample_action
