"""Forecasts from a table of history and planned actions to CSV text."""

import csv
import io
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import Space

from worldmodel_rl.core import spaces
from worldmodel_rl.core.errors import UserError
from worldmodel_rl.core.nests import Nest
from worldmodel_rl.datasets.tables.plans import PlanLayout, read_plan
from worldmodel_rl.deploy.forecast import Forecaster
from worldmodel_rl.stats.event_log import escape_formula


def forecast_table(
    forecaster: Forecaster, path: Path, columns: Mapping[str, Any], quantiles: Sequence[float], seed: int
) -> str:
    """Returns CSV text with a row for each step that the table at `path` plans. See `read_plan`."""
    run_spec = forecaster.run_spec
    if run_spec.image_encodings:
        raise UserError("A table cannot hold the run's image observations. Use Run.forecast in Python.")
    observation_names = run_spec.observation_names or _add_prefix(
        "observation", run_spec.observation_column_names
    )
    action_names = run_spec.action_names or _add_prefix("action", run_spec.action_column_names)
    layout = PlanLayout(observation_names, action_names, run_spec.exogenous_columns, run_spec.table_schema)
    plan = read_plan(path, columns, layout)
    history = {
        "observations": _split_rows(run_spec.observation_space, plan.past_observations),
        "actions": _split_rows(run_spec.action_space, plan.past_actions),
    }
    actions = _split_rows(run_spec.action_space, plan.actions)
    forecast = forecaster.compute_forecast(history, actions, plan.exogenous, quantiles, seed)

    outputs: list[tuple[str, Any]] = [("step", range(1, len(actions) + 1)), *plan.times.items()]
    for column, name in enumerate(observation_names):
        if plan.exogenous is None or column not in layout.exogenous_columns:
            outputs.append((f"{name}_mean", forecast.mean[:, column]))
            outputs += zip(
                [f"{name}_q{level:g}" for level in forecast.levels],
                forecast.quantiles[..., column],
                strict=True,
            )
    if forecast.rewards is not None:
        outputs.append(("reward", forecast.rewards))
    if forecast.termination_probability.any():
        outputs.append(("termination_probability", forecast.termination_probability))
    rows = zip(*([name, *values] for name, values in outputs), strict=True)
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(map(escape_formula, row) for row in rows)
    return text.getvalue()


def _add_prefix(prefix: str, names: list[str]) -> tuple[str, ...]:
    return tuple(f"{prefix}/{name}" for name in names)


def _split_rows(space: Space[Any], rows: np.ndarray) -> list[Nest]:
    """Converts `rows` [steps, columns] to one value of `space` for each step."""
    shapes = [leaf.shape or () for leaf in spaces.get_leaves(space).values()]
    offsets = np.cumsum([*map(math.prod, shapes)])[:-1]
    return [
        spaces.unflatten_value(space, map(np.reshape, np.split(row, offsets), shapes, strict=True))
        for row in rows
    ]
