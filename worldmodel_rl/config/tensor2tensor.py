"""Translation of tensor2tensor settings that have no equivalent of the same name in this package."""

from collections.abc import Callable, Mapping
from typing import Any

from worldmodel_rl.config.hparams import HParams
from worldmodel_rl.core.errors import UserError, make_unknown_name_error

# Settings that are ignored if they have a value from tensor2tensor 1.15.7's own sets, and rejected otherwise.
_UNSUPPORTED_SETTINGS: dict[str, tuple[Any, ...]] = {
    "aunused": (0,),
    "autoencoder_hparams_set": ("autoencoder_discrete_pong",),
    "autoencoder_train_steps": (0,),
    "autoencoder_train_steps_initial_multiplier": (10,),
    "distributional_size": (1,),
    "distributional_subscale": (0.04,),
    "distributional_threshold": (0,),
    "learning_rate_bump": (3, 1),
    "planner_batch_size": (64, 96, 1),
    "planner_env_type": ("simulated",),
    "planner_uct_const": (0,),
    "ppo_eval_every_epochs": (0, 100),
    "real_ppo_epochs_num": (0,),
    "real_ppo_eval_every_epochs": (0,),
    "rl_should_derive_observation_space": (True,),
    "stop_loop_early": (False,),
    "wm_policy_param_sharing": (False,),
}
# tensor2tensor has nested sets for the model and for PPO. Each maps to some prefixes of a named set.
_MODEL_SETS = {
    "next_frame_pixel_noise": "rlmb_base",
    "next_frame_basic_deterministic": "rlmb_base",
    "next_frame_basic_stochastic_discrete": "rlmb_base_stochastic_discrete",
    "next_frame_basic_stochastic_discrete_long": "rlmb_long_stochastic_discrete",
    "next_frame_basic_recurrent": "rlmb_base_recurrent",
    "next_frame_tiny": "rlmb_tiny",
}
_ALGORITHM_SETS = {"ppo_original_params": "rlmb_base", "ppo_original_tiny": "rlmb_tiny"}
_NESTED_SETS = {
    "generative_model_params": (_MODEL_SETS, ("model_",)),
    "base_algo_params": (_ALGORITHM_SETS, ("ppo_", "real_ppo_", "policy_")),
}
_LOOP_SETTINGS = ("model_train_steps", "model_free", "ppo_epochs_num")


def convert_to_set(values: Mapping[str, Any]) -> dict[str, Any]:
    """Converts the `values` of a tensor2tensor `HParams` to a set. A complete one extends a base set."""
    parent: dict[str, Any] = {}
    if "base_algo_params" in values:
        parent = {"extends": "rlmb_base" if "generative_model" in values else "rlmf_base"}
    if values.get("epochs") == 1:
        # stop_loop_early has no effect on a loop with one epoch.
        values = {name: value for name, value in values.items() if name != "stop_loop_early"}
    # In tensor2tensor, every set specifies a game, and rl_env_name takes precedence over it.
    return {**parent, **values, **({"game": ""} if values.get("rl_env_name") else {})}


def translate_settings(
    values: Mapping[str, Any], base: HParams, load_set_values: Callable[[str], dict[str, Any]]
) -> dict[str, Any]:
    """Translates `values`, which override `base`, to this package's setting names.

    `load_set_values` returns the values of a named set, and is used to expand nested sets.
    """
    explicit = {name: value for name, value in values.items() if not _is_ignored(name, value)}
    inherited: dict[str, Any] = {}
    for name, (named_sets, prefixes) in _NESTED_SETS.items():
        if (nested_set := explicit.pop(name, None)) is not None:
            if nested_set not in named_sets:
                raise make_unknown_name_error(name, str(nested_set), named_sets)
            inherited |= {
                key: value
                for key, value in load_set_values(named_sets[nested_set]).items()
                if key.startswith(prefixes) and key not in _LOOP_SETTINGS
            }
    if not base.replace({"model_free": explicit.get("model_free", base.model_free)}).model_free:
        return inherited | explicit
    translated = _add_real_prefix(inherited) | _add_real_prefix(explicit)
    if "ppo_epochs_num" in translated and "num_real_env_frames" not in translated:
        hparams = base.replace(translated)
        env_count = max(1, hparams.real_batch_size)
        step_count = hparams.ppo_epochs_num * hparams.real_ppo.epoch_length * env_count
        translated |= {"num_real_env_frames": step_count, "real_batch_size": env_count}
    return translated


def _add_real_prefix(values: Mapping[str, Any]) -> dict[str, Any]:
    """Adds `real_` to the names in `values` that tensor2tensor's model-free trainer uses without it."""
    renamed = {
        f"real_{name}": value
        for name, value in values.items()
        if name == "batch_size" or (name.startswith("ppo_") and name != "ppo_epochs_num")
    }
    return {name: value for name, value in values.items() if f"real_{name}" not in renamed} | renamed


def _is_ignored(name: str, value: Any) -> bool:
    """Returns whether `name` is unsupported, raising `UserError` if its `value` is not a default."""
    if name not in _UNSUPPORTED_SETTINGS:
        return False
    defaults = [str(default).lower() for default in _UNSUPPORTED_SETTINGS[name]]
    if str(value).lower().removesuffix(".0") not in defaults:
        raise UserError(
            f"The tensor2tensor setting {name} is not supported with the value {value!r}. Remove it."
        )
    return True
