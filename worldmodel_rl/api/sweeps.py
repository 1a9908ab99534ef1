"""`sweep`: trains one run for each combination in a grid of settings, and writes one report on all."""

import contextlib
import hashlib
import itertools
import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from worldmodel_rl.config import specs
from worldmodel_rl.config.confidential import digest_settings
from worldmodel_rl.config.hparam_sets import get_named_sets, load_set
from worldmodel_rl.config.hparams import RESUME_MUTABLE_SETTINGS, SETTINGS, HParams
from worldmodel_rl.config.overrides import format_override
from worldmodel_rl.core.errors import UserError
from worldmodel_rl.core.files import (
    PathLike,
    check_directory_is_unused,
    lock_directory,
    read_json,
    write_json,
)
from worldmodel_rl.core.formatting import format_count
from worldmodel_rl.core.tf_import import import_tensorflow
from worldmodel_rl.distributed import local_jobs
from worldmodel_rl.report.page import write_report
from worldmodel_rl.runs.migrations.settings import fill_missing_settings
from worldmodel_rl.stats.console import Console
from worldmodel_rl.stats.run_files import SWEEP_FILENAME, read_results

_MAX_RUNS = 10_000
_MAX_WORKERS = 1024
_MAX_RUN_NAME_LENGTH = 120


def sweep(
    output_dir: PathLike,
    grid: Mapping[str, Any],
    hparams_set: PathLike | None = None,
    *,
    workers: int = 1,
    scheduler: str | None = None,
    **hparams: Any,
) -> list[Path]:
    """Trains one run for each combination of the values in `grid`. Repeating the call skips finished runs.

    Args:
        output_dir: A new or empty directory, or one that contains this sweep, whose grid may be extended.
        grid: A list of values for each swept setting, such as `{"seed": [1, 2, 3]}`.
        hparams_set: The name of a set, or a TOML file.
        workers: The number of concurrent runs on this machine, which divide its cores among them.
        scheduler: The address of a Dask scheduler to use instead. Its workers must share the file system.
        **hparams: The settings that all runs share, including `game` or `rl_env_name`.

    Returns:
        The directory of each run in the grid.

    Raises:
        UserError: Before any run starts, if the grid or a setting is invalid, the scheduler is unreachable,
            or `output_dir` is locked or has other content. After all runs have ended, if any failed: a
            failure does not stop the other runs.
    """
    return run_sweep(output_dir, grid, hparams_set, hparams, workers, scheduler)


def run_sweep(
    output_dir: PathLike,
    grid: Mapping[str, Any],
    hparams_set: PathLike | None,
    overrides: Mapping[str, Any],
    workers: int,
    scheduler: str | None,
) -> list[Path]:
    """Implements `sweep`. `overrides` is a mapping, so its keys cannot collide with parameter names."""
    if not isinstance(workers, int) or not 1 <= workers <= _MAX_WORKERS:
        raise UserError(f"workers must be an integer from 1 to {_MAX_WORKERS:,}, got {workers!r}.")
    root = Path(output_dir).expanduser().absolute()
    console = Console()
    if hparams_set and str(hparams_set) not in get_named_sets():
        hparams_set = Path(hparams_set).expanduser().absolute()
    jobs = _make_jobs(root, grid, hparams_set, overrides)
    if not (root / SWEEP_FILENAME).exists():
        check_directory_is_unused(root, "sweep")
    failed_logs = []
    with lock_directory(root, "sweeping"):
        shared_overrides = {name: value for name, value in overrides.items() if name not in grid}
        _update_sweep_file(root, load_set(hparams_set, shared_overrides), list(jobs))
        pending = [job for run_name, job in jobs.items() if read_results(root / run_name) is None]
        console.print_line(f"Sweeping in {root}: {format_count(len(pending), 'run')} of {len(jobs)} pending.")
        if pending:
            with contextlib.closing(_run_jobs(pending, workers, scheduler)) as results:
                for job, error_message in results:
                    if error_message:
                        console.print_line(f"{job.log_path.stem} failed: {error_message}")
                        failed_logs.append(job.log_path.name)
                    else:
                        console.print_line(f"{job.log_path.stem} finished.")
        console.print_line(f"Wrote the report to {write_report(root)}.")
    if failed_logs:
        raise UserError(
            f"{len(failed_logs)} of {len(jobs)} runs failed. See {', '.join(sorted(failed_logs))} in {root}."
        )
    return [root / run_name for run_name in jobs]


def _run_jobs(jobs: list[local_jobs.SweepJob], workers: int, scheduler: str | None) -> local_jobs.JobResults:
    if not scheduler:
        return local_jobs.run_jobs(jobs, min(workers, len(jobs)))
    from worldmodel_rl.distributed import dask_jobs

    return dask_jobs.run_jobs(jobs, scheduler)


def _make_jobs(
    root: Path, grid: Mapping[str, Any], hparams_set: PathLike | None, overrides: Mapping[str, Any]
) -> dict[str, local_jobs.SweepJob]:
    """Returns the jobs by run directory name, after validating each one's settings."""
    axes = {
        name: list(values) if isinstance(values, list | tuple | range) else [values]
        for name, values in sorted(grid.items())
    }
    run_count = math.prod(map(len, axes.values()))
    if not (axes and run_count):
        raise UserError("grid must have a setting, and at least one value for each, as in seed=[1,2,3].")
    if run_count > _MAX_RUNS:
        raise UserError(f"grid has {run_count:,} combinations. The maximum is {_MAX_RUNS:,}.")
    jobs = {}
    for combination in itertools.product(*axes.values()):
        grid_overrides = dict(zip(axes, combination, strict=True))
        run_overrides = {**overrides, **grid_overrides}
        hparams = load_set(hparams_set, run_overrides)
        _validate_registry_names(hparams)
        # Parsed values give 1e-2 and 0.01 the same run name.
        parsed_values = hparams.values()
        name_values = {
            name: parsed_values[name] if name in SETTINGS else value for name, value in grid_overrides.items()
        }
        run_name = _format_run_name(specs.to_json(name_values))
        if not (root / run_name).exists():  # A format-1 sweep has confidential values in its run names.
            run_name = _format_run_name(digest_settings(name_values))
        arguments = ["train", f"--output_dir={root / run_name}", f"--loop_hparams_set={hparams_set or ''}"]
        arguments += [f"--loop_hparams={format_override(*override)}" for override in run_overrides.items()]
        jobs[run_name] = local_jobs.SweepJob(arguments, root / f"{run_name}.log", Path.cwd())
    return jobs


def _validate_registry_names(hparams: HParams) -> None:
    """Validates a non-default learner or model. Otherwise the sweep's process does not import TensorFlow."""
    if (hparams.base_algo, hparams.generative_model) != (HParams.base_algo, HParams.generative_model):
        import_tensorflow()
        from worldmodel_rl.runs.validation import validate_registry_names

        validate_registry_names(hparams)


def _format_run_name(values: Mapping[str, Any]) -> str:
    """Returns a name such as `game=pong,seed=1`. A name that had to be sanitized ends in a checksum."""
    name = ",".join(f"{key}={value}" for key, value in values.items())
    safe_name = re.sub(r"[^\w=,.+-]", "_", name, flags=re.ASCII)[:_MAX_RUN_NAME_LENGTH]
    if safe_name == name:
        return name
    return f"{safe_name}-{hashlib.sha256(ascii(name).encode()).hexdigest()[:8]}"


def _update_sweep_file(root: Path, shared_hparams: HParams, run_names: list[str]) -> None:
    """Adds `run_names` to `sweep.json`. Shared settings must not change: finished runs would lack them."""
    path = root / SWEEP_FILENAME
    settings = digest_settings(shared_hparams.values())
    if path.exists():
        stored = read_json(path)
        for name, value in digest_settings(fill_missing_settings(stored["settings"])).items():
            if settings[name] != value and name not in RESUME_MUTABLE_SETTINGS:
                raise UserError(
                    f"{root} contains a sweep with {name}={value}, "
                    f"but this sweep has {name}={settings[name]}."
                )
        run_names = stored["cells"] + run_names
    write_json(path, {"settings": settings, "cells": list(dict.fromkeys(run_names))})
