"""Train a world model on real steps, and a policy in that model.

worldmodel-rl train --output_dir=runs/cartpole --loop_hparams=rl_env_name=CartPole-v1,num_real_env_frames=2000
"""

from pathlib import Path

from absl import flags

from worldmodel_rl.cli import common
from worldmodel_rl.config.overrides import parse_overrides
from worldmodel_rl.core.files import read_json
from worldmodel_rl.datasets.sources import load_dataset
from worldmodel_rl.stats.run_files import find_run_spec_file


def define_flags(flag_values: flags.FlagValues) -> None:
    """Defines this command's flags in `flag_values`."""
    common.define_training_flags(flag_values, "loop_hparams", default_set=None)
    help_text = "Logged steps: a table, arrays, a dataset or a run. With --further, a log to add to the run."
    flags.DEFINE_string("data", None, help_text, flag_values=flag_values)
    help_text = "Column mapping of a table, as observation=[x,y],action=force,reward=r,terminated=done."
    flags.DEFINE_multi_string("columns", [], help_text, flag_values=flag_values)


def run_command(flag_values: flags.FlagValues) -> None:
    """Runs the command with the parsed `flag_values`."""
    output_directory = Path(common.get_required_flag(flag_values, "output_dir")).expanduser()
    schema = None
    if flag_values.further and flag_values.data:
        schema = read_json(find_run_spec_file(output_directory)).get("table_schema")
    common.launch_training(
        flag_values,
        "loop_hparams",
        load_dataset(flag_values.data, parse_overrides(flag_values.columns), schema),
    )
