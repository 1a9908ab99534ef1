"""Rejects settings that are individually valid, but inconsistent with each other, the model or the env."""

from collections.abc import Iterable

from worldmodel_rl.config import specs
from worldmodel_rl.config.hparams import ACTION_NOISE_TYPES, HParams
from worldmodel_rl.core import multi_agent
from worldmodel_rl.core.coding import Coding
from worldmodel_rl.core.errors import UserError
from worldmodel_rl.learners.registry import get_learner_class, needs_replay
from worldmodel_rl.models.registry import get_ignored_settings, get_model_family
from worldmodel_rl.models.world_model import WorldModel
from worldmodel_rl.runs.builders import make_encoder, make_model, make_policy
from worldmodel_rl.runs.bundles import PolicyBundle
from worldmodel_rl.runs.constraint_settings import validate_constraints
from worldmodel_rl.runs.run_spec import NETWORK_COMPONENTS, RunSpec


def learns_in_real_env(hparams: HParams) -> bool:
    """Returns whether the policy is updated on real rollouts."""
    return hparams.model_free or hparams.learn_from_real_steps


def validate_registry_names(hparams: HParams) -> None:
    """Raises `UserError` if `base_algo` or `generative_model` is not registered."""
    get_learner_class(hparams.base_algo)
    get_model_family(hparams.generative_model)


def validate_hparams(hparams: HParams) -> None:
    """Raises `UserError` if the settings are inconsistent with each other."""
    if hparams.num_real_env_frames % hparams.real_batch_size:
        raise UserError(
            f"num_real_env_frames={hparams.num_real_env_frames} must be a multiple of "
            f"real_batch_size={hparams.real_batch_size}."
        )
    if hparams.learn_from_real_steps and not hparams.num_real_env_frames:
        raise UserError("learn_from_real_steps=true requires real steps, but num_real_env_frames=0.")
    get_model_family(hparams.generative_model).validate_hparams(hparams)
    policy = hparams.policy
    if not len(policy.conv_channels) == len(policy.conv_sides) == len(policy.conv_strides):
        raise UserError(
            "policy_conv_channels, policy_conv_sides and policy_conv_strides must have the same length, got "
            f"{len(policy.conv_channels)}, {len(policy.conv_sides)} and {len(policy.conv_strides)}."
        )
    if hparams.real_batch_size % max(1, hparams.num_actors):
        raise UserError(
            f"num_actors={hparams.num_actors} must divide real_batch_size={hparams.real_batch_size}."
        )
    if hparams.overlap_training and isinstance(hparams.world_model, WorldModel):
        raise UserError(
            "overlap_training=true requires a second world model. "
            "Pass world_model as a callable, not as an instance."
        )
    get_learner_class(hparams.base_algo).validate_hparams(hparams)
    if not hparams.model_free:
        _validate_rollout_shape(hparams, real=False)
    if learns_in_real_env(hparams):
        _validate_rollout_shape(hparams, real=True)


def reject_ignored_settings(hparams: HParams, set_hparams: HParams, override_names: Iterable[str]) -> None:
    """Raises `UserError` if the user changed a setting that the chosen model family ignores.

    A value is accepted if it is the default, the set's value, or the value that the family implements. Sets
    are not checked, because one set may configure several families.

    Args:
        hparams: The settings, with the user's overrides applied.
        set_hparams: The same settings without the overrides in `override_names`.
        override_names: The settings that the user passed explicitly.
    """
    # A custom world model receives all model settings, and may read any of them.
    if hparams.model_free or hparams.world_model is not None:
        return
    values = hparams.values()
    fixed_settings = get_model_family(hparams.generative_model).fixed_settings
    accepted = (HParams().values(), set_hparams.values(), fixed_settings)
    for name in sorted(get_ignored_settings(hparams.generative_model).intersection(override_names)):
        if values[name] not in [source[name] for source in accepted if name in source]:
            raise UserError(
                f"{name}={values[name]} has no effect with generative_model={hparams.generative_model}. "
                "Remove the setting, or choose a model that uses it."
            )


def validate_components(run_spec: RunSpec) -> None:
    """Raises `UserError` if the settings do not suit the env's spaces, or a custom component is invalid."""
    hparams = run_spec.hparams
    actions = Coding(run_spec.action_space)
    _ = run_spec.preprocessor  # Its constructor validates the frame settings.
    learner_class = get_learner_class(hparams.base_algo)
    learner_class.validate_actions(actions)
    if hparams.exploration in ACTION_NOISE_TYPES and not actions.num_reals:
        raise UserError(
            f"exploration={hparams.exploration} requires continuous actions, got {actions.space}."
        )
    is_single_discrete_action = actions.choice_sizes == [actions.width]
    if hparams.aux.pixel_control and not (run_spec.policy_reads_frames and is_single_discrete_action):
        raise UserError("aux_pixel_control requires a policy that reads frames and a single discrete action.")
    if hparams.model.memory and run_spec.uses_frames:
        raise UserError("model_memory=true requires generative_model=vector_ensemble.")
    _validate_multi_agent_settings(run_spec)
    validate_constraints(run_spec)
    specs.to_dict("test_reset_options", hparams.test_reset_options)
    if hparams.action_masks or any(getattr(hparams, name) is not None for name in NETWORK_COMPONENTS):
        # Building the networks now reports their errors before the run directory is written.
        encoder = make_encoder(run_spec)
        policy_bundle = PolicyBundle(run_spec, encoder, make_policy(run_spec, encoder))
        if hparams.world_model is not None:
            make_model(run_spec, encoder)
        if learner_class.uses_target_network or hparams.num_actors:
            policy_bundle.clone_architecture()


def _validate_multi_agent_settings(run_spec: RunSpec) -> None:
    values = run_spec.hparams.values()
    if multi_agent.is_multi_agent(run_spec.observation_space):
        multi_agent.get_policy_names(values["policies"], run_spec.observation_space, run_spec.action_space)
        for name in ("policy_memory_size", "model_memory", "model_history_length", "exogenous", "network"):
            if values[name]:
                raise UserError(f"A PettingZoo env does not work with {name}={values[name]}.")
    elif values["policies"] is not None:
        raise UserError("The setting policies requires a PettingZoo env.")


def _validate_rollout_shape(hparams: HParams, *, real: bool) -> None:
    env_count = hparams.real_batch_size if real else hparams.simulated_batch_size
    prefix = hparams.get_learner_prefix(real=real)
    settings = hparams.get_learner_settings(real=real)
    agent_count = max(settings.effective_num_agents, env_count)
    segments_per_env = agent_count // env_count
    if agent_count % env_count or settings.epoch_length % segments_per_env:
        raise UserError(
            f"{prefix}_effective_num_agents={agent_count} must be a multiple of the {env_count} envs, "
            f"and must split {prefix}_epoch_length={settings.epoch_length} into equal segments."
        )
    segment_length = min(settings.epoch_length // segments_per_env, hparams.simulated_rollout_length)
    if not real and needs_replay(hparams) and segment_length < 2:
        raise UserError(
            "Replaying simulated rollouts requires at least two steps in each. "
            f"Increase {prefix}_epoch_length or simulated_rollout_length."
        )
