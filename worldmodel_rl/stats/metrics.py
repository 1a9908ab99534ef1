"""Operations on dicts of scalar metrics."""

import contextlib
import math
import statistics
import time
from collections.abc import Iterator, Sequence

Metrics = dict[str, float]


def add_prefix(prefix: str, metrics: Metrics) -> Metrics:
    """Returns `metrics` with keys of the form `prefix/name`."""
    return {f"{prefix}/{name}": value for name, value in metrics.items()}


def filter_finite(metrics: Metrics) -> Metrics:
    """Returns `metrics` without the non-finite values, which mark metrics that could not be measured."""
    return {name: value for name, value in metrics.items() if math.isfinite(value)}


def average_metrics(samples: Sequence[Metrics]) -> Metrics:
    """Returns the mean of each metric over the non-empty `samples`, or an empty dict if there are none."""
    samples = [sample for sample in samples if sample]
    if not samples:
        return {}
    return {name: statistics.fmean(sample[name] for sample in samples) for name in samples[0]}


@contextlib.contextmanager
def record_duration(metrics: Metrics, phase: str) -> Iterator[None]:
    """Stores the wall time of the block in `metrics` under the key `seconds/phase`."""
    start_time = time.perf_counter()
    yield
    metrics[f"seconds/{phase}"] = time.perf_counter() - start_time
