"""Timing utilities for the benchmarks and their baselines. This module must also run on Python 3.7."""

from __future__ import annotations

import time
from collections.abc import Callable

MEASUREMENT_SECONDS = 2.0
PIXEL_ROLLOUT_LENGTH = 20  # One minibatch of tensor2tensor's PPO.


def measure_calls_per_second(function: Callable[[], object]) -> float:
    """Returns the call rate of `function`, excluding one warm-up call for compilation."""
    function()
    call_count = 0
    start_time = time.perf_counter()
    while time.perf_counter() - start_time < MEASUREMENT_SECONDS:
        function()
        call_count += 1
    return call_count / (time.perf_counter() - start_time)
