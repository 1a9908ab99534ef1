"""Flags and logic shared by several commands."""

from absl import flags

from worldmodel_rl.config.hparam_sets import load_set
from worldmodel_rl.config.overrides import parse_overrides
from worldmodel_rl.core.errors import UserError
from worldmodel_rl.core.tf_import import import_tensorflow
from worldmodel_rl.datasets.dataset import Dataset


def define_overrides_flag(flag_values: flags.FlagValues, name: str) -> None:
    """Defines the repeatable flag `name`, which holds setting overrides."""
    flags.DEFINE_multi_string(name, [], "", flag_values=flag_values)
    flag_values[name].help = "Overrides, as name=value,name=value. The flag may be repeated."


def define_training_flags(flag_values: flags.FlagValues, settings_flag: str, default_set: str | None) -> None:
    """Defines `--output_dir`, `--further`, the overrides flag `settings_flag` and its `_set` flag."""
    flags.DEFINE_string(
        "output_dir", None, "Run directory. Rerunning the command resumes the run.", flag_values=flag_values
    )
    help_text = f"Named set or TOML file. Default: {default_set or 'selected by the observation space'}."
    flags.DEFINE_string(f"{settings_flag}_set", default_set, help_text, flag_values=flag_values)
    define_overrides_flag(flag_values, settings_flag)
    help_text = "Continue training with the stored settings, up to a larger num_real_env_frames."
    flags.DEFINE_boolean("further", False, help_text, flag_values=flag_values)


def define_run_flags(flag_values: flags.FlagValues, model_flag: str) -> None:
    """Defines the flags that select a finished run, its policy, and its model under the name `model_flag`."""
    for name, help_text in (
        ("output_dir", "Run directory. Its stored settings are used."),
        ("policy_dir", "A policy/ directory to use instead of the run's."),
        (model_flag, "A world_model/ directory to use instead of the run's."),
        (
            "loop_hparams_set",
            "Set whose eval_ settings override the run's. Without a run, all of it is used.",
        ),
    ):
        flags.DEFINE_string(name, None, help_text, flag_values=flag_values)
    define_overrides_flag(flag_values, "loop_hparams")


def get_required_flag(flag_values: flags.FlagValues, name: str) -> str:
    """Returns the value of the flag `name`, or raises `UserError` if it is not set."""
    if not flag_values[name].value:
        raise UserError(f"The flag --{name} is required.")
    return str(flag_values[name].value)


def launch_training(
    flag_values: flags.FlagValues, settings_flag: str, dataset: Dataset | None = None
) -> None:
    """Validates the settings in `settings_flag` before importing TensorFlow, and then trains."""
    output_dir = get_required_flag(flag_values, "output_dir")
    hparams_set = flag_values[f"{settings_flag}_set"].value
    overrides = parse_overrides(flag_values[settings_flag].value)
    load_set(hparams_set, overrides)
    import_tensorflow()
    from worldmodel_rl.training.launch import TrainingRequest, run_training

    run_training(TrainingRequest(output_dir, hparams_set, overrides, None, dataset, flag_values.further))
