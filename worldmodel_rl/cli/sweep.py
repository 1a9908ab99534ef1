"""Train a grid of settings, and compare the runs in one report.

worldmodel-rl sweep --output_dir=runs/s --loop_hparams=game=pong --grid=seed=[1,2,3] --workers=2
"""

from absl import flags

from worldmodel_rl.cli import common
from worldmodel_rl.config.overrides import parse_overrides


def define_flags(flag_values: flags.FlagValues) -> None:
    """Defines this command's flags in `flag_values`."""
    for name, help_text in (
        ("output_dir", "Directory with one run per grid point. Rerunning completes the unfinished runs."),
        ("loop_hparams_set", "Named set or TOML file."),
        ("scheduler", "Address of a Dask scheduler to use instead of local workers."),
    ):
        flags.DEFINE_string(name, None, help_text, flag_values=flag_values)
    flags.DEFINE_integer("workers", 1, "Number of concurrent local runs.", flag_values=flag_values)
    common.define_overrides_flag(flag_values, "loop_hparams")
    common.define_overrides_flag(flag_values, "grid")
    flag_values["grid"].help = "Grid values, as name=[value,value]. The flag may be repeated."


def run_command(flag_values: flags.FlagValues) -> None:
    """Runs the command with the parsed `flag_values`."""
    output_dir = common.get_required_flag(flag_values, "output_dir")
    grid = parse_overrides(flag_values.grid)
    overrides = parse_overrides(flag_values.loop_hparams)
    from worldmodel_rl.api.sweeps import run_sweep

    run_sweep(
        output_dir, grid, flag_values.loop_hparams_set, overrides, flag_values.workers, flag_values.scheduler
    )
