"""Flags the observations of a deployed agent that are far outside its training data."""

import logging
import math
import time
from typing import Any

from worldmodel_rl.core.observation_ranges import RangeChecker
from worldmodel_rl.runs.bundles import PolicyBundle

_LOGGER = logging.getLogger(__name__)
_WARNING_INTERVAL_SECONDS = 600.0


class RangeMonitor:
    """Checks observations against the ranges of `policy_bundle`, and logs a rate-limited warning."""

    def __init__(self, policy_bundle: PolicyBundle) -> None:
        self._run_spec = policy_bundle.run_spec
        self._checker = RangeChecker(self._run_spec.observation_space, policy_bundle.observation_ranges)
        self._last_warning_time = -math.inf
        self._outlier_count = 0

    def check_observation(self, observation: Any) -> bool:
        """Returns whether any column of the validated `observation` is far outside its range."""
        outliers = self._checker.find_outliers(observation)
        if not outliers:
            return False
        self._outlier_count += 1
        if (now := time.monotonic()) - self._last_warning_time >= _WARNING_INTERVAL_SECONDS:
            self._last_warning_time = now
            column, (value, low, high) = next(iter(outliers.items()))
            _LOGGER.warning(
                "Observation column %r is %g, far outside the training data's range of %g to %g, so the "
                "agent's actions are unreliable. Such observations so far: %d.",
                *(self._run_spec.observation_column_names[column], value, low, high, self._outlier_count),
            )
        return True
