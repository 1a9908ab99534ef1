"""Write an HTML report with a run's results and model diagnostics, or a comparison of runs.

worldmodel-rl report --output_dir=runs/cartpole
worldmodel-rl report runs/a runs/b --report_path=comparison.html
"""

import sys

from absl import flags

from worldmodel_rl.core.errors import UserError

MAX_ARGUMENTS = sys.maxsize


def define_flags(flag_values: flags.FlagValues) -> None:
    """Defines this command's flags in `flag_values`."""
    flags.DEFINE_multi_string("output_dir", [], "", flag_values=flag_values)
    flag_values[
        "output_dir"
    ].help = "Run or sweep directory. Repeat it, or list directories, to compare runs."
    help_text = "Default: report.html in the run directory, or in the working directory for several runs."
    flags.DEFINE_string("report_path", None, help_text, flag_values=flag_values)
    flags.DEFINE_boolean(
        "mermaid", False, "Only print the pipeline as Mermaid text.", flag_values=flag_values
    )


def run_command(flag_values: flags.FlagValues, *directories: str) -> None:
    """Runs the command with the parsed `flag_values` and the positional run `directories`."""
    if not (runs := [*flag_values.output_dir, *directories]):
        raise UserError("The flag --output_dir is required.")
    from worldmodel_rl.report import flowchart, page, stored_run

    if flag_values.mermaid:
        print(
            "\n".join(
                flowchart.format_mermaid(flowchart.build_nodes(run)) for run in stored_run.read_runs(runs)
            )
        )
    else:
        print(f"Wrote {page.write_report(runs, flag_values.report_path)}.")
