"""Export a run's agent and simulator as SavedModels, and a vector policy also as TFLite and ONNX.

worldmodel-rl export --output_dir=runs/cartpole --export_dir=exports/cartpole
"""

from absl import flags

from worldmodel_rl.cli import common
from worldmodel_rl.config.overrides import parse_overrides
from worldmodel_rl.core.tf_import import import_tensorflow


def define_flags(flag_values: flags.FlagValues) -> None:
    """Defines this command's flags in `flag_values`."""
    flags.DEFINE_string("output_dir", None, "Run directory.", flag_values=flag_values)
    flags.DEFINE_string(
        "export_dir", None, "A new directory, or an earlier export to replace.", flag_values=flag_values
    )
    flags.DEFINE_string("policy", "last", "Policy checkpoint to use: last or best.", flag_values=flag_values)
    flags.DEFINE_integer("batch_size", 1, "Number of envs in the simulator.", flag_values=flag_values)
    common.define_overrides_flag(flag_values, "loop_hparams")


def run_command(flag_values: flags.FlagValues) -> None:
    """Runs the command with the parsed `flag_values`."""
    output_dir = common.get_required_flag(flag_values, "output_dir")
    export_dir = common.get_required_flag(flag_values, "export_dir")
    overrides = parse_overrides(flag_values.loop_hparams)
    import_tensorflow()
    from worldmodel_rl.deploy.export import export
    from worldmodel_rl.runs.run_spec import validate_component_keywords

    components = validate_component_keywords(overrides)
    paths = export(
        output_dir, export_dir, policy=flag_values.policy, batch_size=flag_values.batch_size, **components
    )
    for path in paths:
        print(f"Wrote {path}.")
