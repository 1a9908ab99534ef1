"""Record the steps of a random, trained or custom policy as a dataset.

worldmodel-rl collect --output_dir=logs/a --loop_hparams=rl_env_name=Pendulum-v1,num_real_env_frames=5000
"""

from absl import flags

from worldmodel_rl.cli import common
from worldmodel_rl.config.overrides import parse_overrides
from worldmodel_rl.core.tf_import import import_tensorflow


def define_flags(flag_values: flags.FlagValues) -> None:
    """Defines this command's flags in `flag_values`."""
    for name, help_text in (
        ("output_dir", "Dataset directory. Rerunning the command collects only the missing steps."),
        ("policy", "module:function that maps an observation to an action. Default: random actions."),
        ("policy_dir", "Run or policy/ directory that supplies the policy and the env."),
        ("loop_hparams_set", "Named set or TOML file."),
    ):
        flags.DEFINE_string(name, None, help_text, flag_values=flag_values)
    flags.DEFINE_boolean(
        "deterministic", False, "Use the trained policy's most probable action.", flag_values=flag_values
    )
    common.define_overrides_flag(flag_values, "loop_hparams")


def run_command(flag_values: flags.FlagValues) -> None:
    """Runs the command with the parsed `flag_values`."""
    output_dir = common.get_required_flag(flag_values, "output_dir")
    overrides = parse_overrides(flag_values.loop_hparams)
    import_tensorflow()
    from worldmodel_rl.api.collection import run_collection

    run_collection(
        None,
        output_dir,
        flag_values.loop_hparams_set,
        overrides,
        flag_values.policy,
        flag_values.policy_dir,
        flag_values.deterministic,
    )
