"""Resolves a set and overrides to a run's settings, reporting errors before any file is written."""

import contextlib
import dataclasses
import math
from collections.abc import Iterator, Mapping
from typing import Any

from worldmodel_rl.config.hparam_sets import SetSource, apply_overrides, load_set
from worldmodel_rl.config.hparams import EVAL_OVERRIDABLE_SETTINGS, HParams, get_setting_names
from worldmodel_rl.config.setting import Group
from worldmodel_rl.core import spaces
from worldmodel_rl.core.constraints import normalize_constraints
from worldmodel_rl.core.errors import UserError
from worldmodel_rl.datasets.dataset import Dataset
from worldmodel_rl.envs.gym.atari import get_game_id
from worldmodel_rl.envs.gym.types import Env
from worldmodel_rl.envs.gym.wrappers import get_max_episode_steps
from worldmodel_rl.models.registry import get_ignored_settings
from worldmodel_rl.runs.baseline_settings import resolve_baseline_settings, validate_baseline_settings
from worldmodel_rl.runs.builders import adapt_env, make_encoder
from worldmodel_rl.runs.differences import find_differences, format_differences
from worldmodel_rl.runs.directory import RunDirectory
from worldmodel_rl.runs.env_factory import NO_ENV_OVERRIDES, BorrowedEnv, EnvFactory, has_env, make_envs
from worldmodel_rl.runs.logged_data import attach_first_log, attach_later_log, validate_reward_source
from worldmodel_rl.runs.memory_check import check_memory
from worldmodel_rl.runs.run_spec import RunSpec, StageBoundary
from worldmodel_rl.runs.schedule import extend_schedule, make_schedule
from worldmodel_rl.runs.validation import (
    reject_ignored_settings,
    validate_components,
    validate_hparams,
    validate_registry_names,
)

_MAX_DEFAULT_ATARI_ENVS = 4  # Emulators are cheap to copy, and frames are encoded faster in a batch.
_DEFAULT_LOSS_CUTOFFS = {"softmax": 0.03, "l2": 10.0}  # From Kaiser et al. 2020.


def resolve_new_run(
    hparams_set: SetSource,
    overrides: Mapping[str, Any],
    factory: EnvFactory | None,
    dataset: Dataset | None = None,
    *,
    allow_ignored_settings: bool = False,
) -> tuple[RunSpec, Env | None]:
    """Returns the run spec, and the real env that was created to read the spaces, which the caller closes.

    Args:
        hparams_set: The set of settings, or None to select one by the observation space.
        overrides: The settings that the user passed explicitly.
        factory: Creates the env, unless the settings name one.
        dataset: Logged steps. Without an env, they determine the spaces, and the returned env is None.
        allow_ignored_settings: Whether to accept overrides that have no effect on the chosen model, so that
            a stored run that has such settings can be resumed with its original arguments.
    """
    if factory or dataset:
        # A factory or a dataset replaces the set's env, but not an env that the user also names.
        overrides = {**NO_ENV_OVERRIDES, **overrides}

    def load_hparams(source: Env | Dataset) -> HParams:
        images = spaces.is_image(source.observation_space)
        hparams = load_set(hparams_set, overrides, images=images)
        ignored_names = get_ignored_settings(hparams.generative_model) & overrides.keys()
        if ignored_names and not allow_ignored_settings:
            other_overrides = {name: value for name, value in overrides.items() if name not in ignored_names}
            set_hparams = load_set(hparams_set, other_overrides, images=images)
            reject_ignored_settings(hparams, set_hparams, ignored_names)
        return _apply_explicit_eval_size(hparams, overrides)

    if isinstance(factory, BorrowedEnv) and overrides.get("env_kwargs"):
        raise UserError("env_kwargs requires an id, a class or a function as env, not an env instance.")
    # The default set depends on the observation space, but the settings that create the env do not.
    env_hparams = load_set(hparams_set, overrides, images=False)
    validate_registry_names(env_hparams)
    if dataset and not has_env(env_hparams, factory):
        hparams = load_hparams(dataset)
        if "num_real_env_frames" in overrides and hparams.num_real_env_frames:
            raise UserError("num_real_env_frames requires an env. Without one, the run trains only on data.")
        return _make_run_spec(hparams.replace({"num_real_env_frames": 0}), dataset, dataset), None
    with _open_first_env(env_hparams, factory) as env:
        return _make_run_spec(load_hparams(env), env, dataset), env


def resolve_continued_run(
    directory: RunDirectory,
    overrides: Mapping[str, Any],
    factory: EnvFactory | None,
    dataset: Dataset | None = None,
) -> tuple[RunSpec, Env | None]:
    """Like `resolve_new_run`, for the run in `directory`.

    Once it is finished, `dataset` may add a log, and its budget may increase, in this order.
    """
    stored = directory.load_run_spec()
    hparams = stored.with_custom_components(overrides).hparams
    hparams = apply_overrides(hparams.replace(NO_ENV_OVERRIDES if factory else {}), overrides)
    hparams = _apply_explicit_eval_size(hparams, overrides)
    run_spec = dataclasses.replace(stored, hparams=_resolve_auto_values(hparams))
    validate_baseline_settings(run_spec)
    validate_components(run_spec)
    mutable_names = {"num_real_env_frames", *get_setting_names(Group.EVALUATION)}
    if not stored.hparams.num_real_env_frames:
        mutable_names.update(NO_ENV_OVERRIDES)  # A run that was trained only on data may be given an env.
    conflicts = [
        difference
        for difference in find_differences(stored, run_spec)
        if difference.name not in mutable_names
    ]
    if conflicts:
        raise UserError(
            f"Settings cannot change when a run is trained further: {format_differences(conflicts)}."
        )
    budget = hparams.num_real_env_frames
    is_budget_changed = budget != stored.hparams.num_real_env_frames
    if dataset:
        run_spec = attach_later_log(run_spec, dataset, directory.read_results())
    if is_budget_changed:
        results = directory.read_results()
        if not results:
            raise UserError(
                f"The run in {directory.path} must be finished before num_real_env_frames can change."
            )
        if budget <= results["real_steps"]:
            raise UserError(
                f"num_real_env_frames={budget} must exceed the {results['real_steps']:,} steps already taken."
            )
        completed = StageBoundary(stored.logged_steps + results["real_steps"], results["epochs"])
        if run_spec.added_logs != stored.added_logs:
            completed = run_spec.stages[-1]
        extended_hparams = run_spec.hparams.replace({"num_real_env_frames": budget})
        run_spec = extend_schedule(dataclasses.replace(run_spec, hparams=extended_hparams), completed)
    validate_reward_source(run_spec)
    validate_hparams(hparams)
    check_memory(run_spec, make_encoder(run_spec))
    # Only logged steps remain if the last stage is a log, as when one is added to an `OnlineLearner`'s run.
    ends_with_log = run_spec.added_logs and run_spec.stages[-1].epochs == run_spec.hparams.epochs
    if (ends_with_log or not budget) and not has_env(hparams, factory):
        return run_spec, None
    with _open_first_env(hparams, factory) as env:
        return run_spec, adapt_env(run_spec, env)


def apply_eval_overrides(
    stored: HParams, hparams_set: SetSource, overrides: Mapping[str, Any], *, has_factory: bool = False
) -> HParams:
    """Returns the settings with which to evaluate or deploy a trained run.

    Args:
        stored: The run's settings.
        hparams_set: A set, of which only the `eval_` and `wm_eval_` settings apply.
        overrides: Explicit settings. Only those in `EVAL_OVERRIDABLE_SETTINGS` may differ from `stored`.
        has_factory: Whether a factory replaces the env that `stored` names.
    """
    set_values = load_set(hparams_set, overrides).values() if hparams_set else {}
    eval_names = get_setting_names(Group.EVALUATION, Group.MODEL_EVALUATION)
    hparams = stored.replace({name: value for name, value in set_values.items() if name in eval_names})
    hparams = apply_overrides(hparams.replace(NO_ENV_OVERRIDES if has_factory else {}), overrides)
    stored_values = stored.values()
    for name, value in _resolve_auto_values(hparams).values().items():
        if value != stored_values[name] and name not in EVAL_OVERRIDABLE_SETTINGS:
            raise UserError(
                f"The run was trained with {name}={stored_values[name]}, "
                "which cannot be changed after training."
            )
    return hparams


@contextlib.contextmanager
def _open_first_env(hparams: HParams, factory: EnvFactory | None) -> Iterator[Env]:
    """Creates one real env, and closes it only if the block raises."""
    needs_copies = max(hparams.real_batch_size, hparams.num_actors) > 1 or hparams.eval_every_epochs
    if isinstance(factory, BorrowedEnv) and (needs_copies or hparams.real_env_processes):
        raise UserError(
            "real_batch_size or num_actors above 1, real_env_processes and eval_every_epochs require "
            "a function that creates envs, not an env instance."
        )
    with contextlib.ExitStack() as stack:
        yield stack.enter_context(make_envs(hparams, factory, 1)[0])
        stack.pop_all()


def _make_run_spec(hparams: HParams, source: Env | Dataset, dataset: Dataset | None) -> RunSpec:
    """Builds, validates and schedules the spec of a new run in the spaces of `source`."""
    if not (hparams.num_real_env_frames or dataset):
        raise UserError("num_real_env_frames must be at least 1, unless data is given.")
    if dataset and hparams.model_free:
        raise UserError("A model-free set cannot train on logged data. Use a model-based set.")
    default_env_count = math.gcd(hparams.num_real_env_frames, _MAX_DEFAULT_ATARI_ENVS) if hparams.game else 1
    uses_masks = hparams.action_masks
    if uses_masks is not False:
        uses_masks = spaces.has_action_mask(source.observation_space) or None
    env_count = hparams.real_batch_size or hparams.num_actors or default_env_count
    hparams = hparams.replace({"real_batch_size": env_count, "action_masks": uses_masks})
    validate_hparams(hparams)
    source_limit = source.episode_limit if isinstance(source, Dataset) else get_max_episode_steps(source)
    limits = [limit for limit in (source_limit or 0, hparams.rl_env_max_episode_steps) if limit > 0]
    run_spec = RunSpec(
        _resolve_auto_values(hparams),
        source.observation_space,
        source.action_space,
        min(limits, default=None),
        is_limit_inferred=isinstance(source, Dataset) and hparams.rl_env_max_episode_steps <= 0,
    )
    if dataset:
        inferred_spaces = source is dataset and dataset.inferred_spaces
        run_spec = attach_first_log(dataclasses.replace(run_spec, inferred_spaces=inferred_spaces), dataset)
        validate_reward_source(run_spec)
    check_memory(run_spec, make_encoder(run_spec))
    run_spec = resolve_baseline_settings(run_spec)
    validate_components(run_spec)
    return make_schedule(run_spec)


def _apply_explicit_eval_size(hparams: HParams, overrides: Mapping[str, Any]) -> HParams:
    """Disables `eval_budget_share` if the user, a set or the Atari protocol fixes the number of episodes."""
    is_fixed = "eval_batch_size" in overrides or hparams.eval_batch_size != HParams().eval_batch_size
    if (is_fixed or hparams.game) and "eval_budget_share" not in overrides:
        return hparams.replace({"eval_budget_share": 0})
    return hparams


def _resolve_auto_values(hparams: HParams) -> HParams:
    """Replaces each "auto" that depends on other settings, so that the stored values are those in effect."""
    loss_cutoff = hparams.model.loss_cutoff
    if loss_cutoff is None:
        loss_cutoff = _DEFAULT_LOSS_CUTOFFS[hparams.model.pixel_loss]
    return hparams.replace(
        {
            "game": hparams.game and get_game_id(hparams.game),
            "model_loss_cutoff": loss_cutoff,
            "constraints": normalize_constraints(hparams.constraints),
            "clip_rewards": bool(hparams.game) if hparams.clip_rewards is None else hparams.clip_rewards,
        }
    )
