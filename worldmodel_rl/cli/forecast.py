"""Forecast a run's observations under planned actions, from a table to CSV.

worldmodel-rl forecast --output_dir=runs/boiler --data=plan.csv --forecast_path=forecast.csv
"""

from pathlib import Path

from absl import flags

from worldmodel_rl.cli import common
from worldmodel_rl.config.overrides import parse_overrides
from worldmodel_rl.core.errors import UserError
from worldmodel_rl.core.files import atomic_write
from worldmodel_rl.core.tf_import import import_tensorflow

_OUTPUT_PREFIX = b"step,"


def define_flags(flag_values: flags.FlagValues) -> None:
    """Defines this command's flags in `flag_values`."""
    flags.DEFINE_string("output_dir", None, "Run directory, or its world_model/.", flag_values=flag_values)
    help_text = (
        "A table with the log's columns: the latest rows, and then a row for each step to predict, with only "
        "its action and exogenous values."
    )
    flags.DEFINE_string("data", None, help_text, flag_values=flag_values)
    help_text = (
        "Column mapping of the table, if it differs from the log's, as observation=[x,y],action=force."
    )
    flags.DEFINE_multi_string("columns", [], help_text, flag_values=flag_values)
    flags.DEFINE_list("quantiles", "0.05,0.95", "Levels of the quantiles.", flag_values=flag_values)
    flags.DEFINE_string("forecast_path", None, "The CSV file to write.", flag_values=flag_values)
    flags.DEFINE_integer("seed", 0, "Seed of the rollouts.", flag_values=flag_values)
    common.define_overrides_flag(flag_values, "loop_hparams")


def run_command(flag_values: flags.FlagValues) -> None:
    """Runs the command with the parsed `flag_values`."""
    output_dir = common.get_required_flag(flag_values, "output_dir")
    data_path = Path(common.get_required_flag(flag_values, "data")).expanduser()
    forecast_path = Path(common.get_required_flag(flag_values, "forecast_path")).expanduser()
    if forecast_path.exists() and not _is_forecast_file(forecast_path):
        raise UserError(f"{forecast_path} exists and is not a forecast. Choose another --forecast_path.")
    try:
        quantiles = [float(level) for level in flag_values.quantiles]
    except ValueError:
        raise UserError(
            f"--quantiles must be numbers such as 0.05,0.95, got {flag_values.quantiles}."
        ) from None
    columns = parse_overrides(flag_values.columns)
    overrides = parse_overrides(flag_values.loop_hparams)
    import_tensorflow()
    from worldmodel_rl.deploy.forecast import Forecaster
    from worldmodel_rl.deploy.forecast_tables import forecast_table
    from worldmodel_rl.runs.run_spec import validate_component_keywords

    forecaster = Forecaster(output_dir, validate_component_keywords(overrides))
    text = forecast_table(forecaster, data_path, columns, quantiles, flag_values.seed)
    with atomic_write(forecast_path) as file:
        file.write(text.encode())
    print(f"Wrote {forecast_path}.")


def _is_forecast_file(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        header = file.readline()
    return header.startswith(_OUTPUT_PREFIX) and b"_mean" in header
