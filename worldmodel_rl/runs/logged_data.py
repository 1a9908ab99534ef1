"""Records logged data in a run's spec: the log that starts the run, and logs that are added later."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

from worldmodel_rl.core.errors import UserError
from worldmodel_rl.datasets.dataset import Dataset
from worldmodel_rl.runs.builders import adapt_dataset
from worldmodel_rl.runs.run_spec import AddedLog, RunSpec, StageBoundary
from worldmodel_rl.runs.schedule import add_log_stage

_PERIOD_TOLERANCE = 0.1  # Relative.


def attach_first_log(run_spec: RunSpec, dataset: Dataset) -> RunSpec:
    """Returns the spec of a new run with the size, names, roles and notes of `dataset`."""
    adapted_dataset = adapt_dataset(run_spec, dataset)
    run_spec = dataclasses.replace(
        run_spec,
        logged_steps=adapted_dataset.num_steps,
        logged_digest=adapted_dataset.digest,
        observation_names=dataset.observation_names,
        action_names=dataset.action_names,
        has_rewards=dataset.has_rewards,
        data_notes=dataset.notes,
        table_schema=dataset.table_schema,
    )
    if not dataset.exogenous_columns:
        return run_spec
    indices = dict.fromkeys([*dataset.exogenous_columns, *run_spec.exogenous_columns])
    names = run_spec.observation_column_names
    references = [names[index] if names.count(names[index]) == 1 else index for index in indices]
    return dataclasses.replace(run_spec, hparams=run_spec.hparams.replace({"exogenous": references}))


def validate_reward_source(run_spec: RunSpec) -> None:
    """Raises `UserError` if real rewards would be mixed with the zeros of a log that has none."""
    if run_spec.hparams.num_real_env_frames and not run_spec.has_rewards:
        raise UserError(
            "The data has no reward, so the run cannot also take real steps. Give the data a reward, "
            "or start a run with reward_function."
        )


def attach_later_log(run_spec: RunSpec, dataset: Dataset, results: Mapping[str, Any] | None) -> RunSpec:
    """Returns the spec of a stored run with a stage for `dataset`, or `run_spec` if it already has that log.

    `results` is the content of `results.json`, or None if the run is not finished.
    """
    adapted_dataset = adapt_dataset(run_spec, dataset)
    digests = [run_spec.logged_digest, *(log.digest for log in run_spec.added_logs)]
    if adapted_dataset.digest in (digests if results else digests[-1:]):
        return run_spec
    if not results:
        raise UserError("The run must be finished before other data can be added. Resume it first.")
    _validate_later_log(run_spec, dataset)
    completed = StageBoundary(run_spec.logged_steps + results["real_steps"], results["epochs"])
    added_log = AddedLog(completed.steps, adapted_dataset.num_steps, adapted_dataset.digest)
    run_spec = dataclasses.replace(
        run_spec,
        # A run that stopped early does not take the rest of its budget.
        hparams=run_spec.hparams.replace({"num_real_env_frames": results["real_steps"]}),
        logged_steps=run_spec.logged_steps + added_log.step_count,
        added_logs=(*run_spec.added_logs, added_log),
        data_notes=(*run_spec.data_notes, *dataset.notes),
        table_schema=run_spec.table_schema or dataset.table_schema,
    )
    return add_log_stage(run_spec, completed)


def _validate_later_log(run_spec: RunSpec, dataset: Dataset) -> None:
    if run_spec.hparams.model_free:
        raise UserError("A model-free run cannot train on logged data.")
    if dataset.has_rewards != run_spec.has_rewards:
        raise UserError(
            "The data has a reward, but the run has none. Set reward to '' in columns, or start a new run."
            if dataset.has_rewards
            else "The run has rewards, but the data has none. Give the data a reward."
        )
    run_period = run_spec.table_schema and run_spec.table_schema["period_seconds"]
    period = dataset.table_schema and dataset.table_schema["period_seconds"]
    if run_period and period and not math.isclose(period, run_period, rel_tol=_PERIOD_TOLERANCE):
        raise UserError(f"The data's sampling period is {period:g} s, but the run's is {run_period:g} s.")
