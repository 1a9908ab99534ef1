"""Runs a sweep's jobs on the workers of an existing Dask cluster."""

from collections.abc import Sequence

import distributed
from worldmodel_rl.core.errors import UserError
from worldmodel_rl.distributed.local_jobs import JobResults, SweepJob, run_job

_CONNECT_TIMEOUT_SECONDS = 15


def run_jobs(jobs: Sequence[SweepJob], scheduler: str) -> JobResults:
    """Submits `jobs` to the address `scheduler`, and yields each with an error message if it failed."""
    try:
        client = distributed.Client(scheduler, timeout=_CONNECT_TIMEOUT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot connect to the Dask scheduler {scheduler!r}: {error}") from None
    with client:
        futures = {client.submit(_run_on_worker, job, pure=False): job for job in jobs}
        for future in distributed.as_completed(futures, loop=client.loop):
            failure = future.exception()
            yield futures[future], repr(failure) if failure else future.result()


def _run_on_worker(job: SweepJob) -> str | None:
    """Terminates the job if the worker closes, which would otherwise block on it."""
    worker = distributed.get_worker()
    return run_job(job, lambda: worker.status in (distributed.Status.closing, distributed.Status.closed))
