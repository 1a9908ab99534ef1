"""Detection of faulty readings in one column: missing-value sentinels and spikes.

A rare value is often the most important one, as a goal reward or a crash penalty is. So rarity alone never
makes a value suspect: it must also be separated from all other values by a gap far wider than their range.
"""

import numpy as np

_NINES = [10.0**digits - offset for digits in range(3, 10) for offset in (1, 0.1, 0.01)]
_SENTINELS = np.array([*_NINES, *np.negative(_NINES), -999.25, -32768, -32767, 32767, 65535], np.float32)
_MIN_VALUE_COUNT = 8
_CENTRAL_QUANTILES = (0.2, 0.8)
# Gaps in multiples of the range of the other values, or of 1 if that range is smaller.
_MIN_SPIKE_GAP = 1e6
_MIN_ISOLATED_SPIKE_GAP = 1e3
_MAX_ISOLATED_COUNT = 3
_MAX_ISOLATED_FRACTION = 0.002
# A constant gives no scale, so a deviation from it is a spike only beyond this absolute gap.
_MIN_GAP_FROM_CONSTANT = 1e10
_MIN_TERMINAL_PENALTY_COUNT = 3

MIN_SUSPECT_RANGE = _MIN_ISOLATED_SPIKE_GAP
"""A column with a smaller range and without a sentinel has no suspect value."""


def is_sentinel(values: np.ndarray) -> np.ndarray:
    """Returns which `values` are conventional codes for a missing reading, such as -9999."""
    result = (np.abs(values) >= 999) & (np.abs(values) <= 1e9)
    result[result] = np.isin(values[result].astype(np.float32), _SENTINELS)
    return result


def find_suspect_rewards(rewards: np.ndarray, terminated: np.ndarray) -> np.ndarray:
    """Returns which of the float64 `rewards` [steps] are suspect. `terminated` is [steps]."""
    is_suspect = _find_sentinels(rewards, is_sentinel(rewards) & (rewards < 0), terminated)
    is_spike = _find_spikes(rewards, is_suspect, includes_isolated=False)
    # An extreme reward that repeatedly ends an episode is the task's penalty or goal.
    if np.count_nonzero(is_spike & terminated) >= max(_MIN_TERMINAL_PENALTY_COUNT, is_spike.sum() / 2):
        is_spike &= ~terminated
    return np.asarray(is_suspect | is_spike)


def find_suspect_observations(
    values: np.ndarray, terminated: np.ndarray, bounds: tuple[float, float]
) -> np.ndarray:
    """Returns which of the float64 `values` [rows] of one column are suspect.

    A sentinel that equals one of the declared `bounds` is a valid value, such as a sensor's maximum range.
    """
    is_suspect = _find_sentinels(values, is_sentinel(values) & ~np.isin(values, bounds), terminated)
    return np.asarray(is_suspect | _find_spikes(values, is_suspect, includes_isolated=True))


def _find_sentinels(values: np.ndarray, is_candidate: np.ndarray, terminated: np.ndarray) -> np.ndarray:
    """Returns the candidates that are farther from the other values than those are from each other."""
    is_suspect = np.zeros(len(values), bool)
    if is_candidate.all() or not is_candidate.any():
        return is_suspect
    others = values[~(is_candidate | _find_spikes(values, is_candidate, includes_isolated=True))]
    span = np.ptp(others)
    for code in np.unique(values[is_candidate]):
        is_code = values == code
        is_separated = not others.min() - span <= code <= others.max() + span
        if is_separated and not terminated[is_code].all():
            is_suspect |= is_code
    return is_suspect


def _find_spikes(values: np.ndarray, is_ignored: np.ndarray, *, includes_isolated: bool) -> np.ndarray:
    """Returns the `values` beyond the first wide gap, going outward from the central ones.

    With `includes_isolated`, a narrower gap suffices for a few values of a column that varies continuously.
    """
    remaining = values[~is_ignored]
    if len(remaining) < _MIN_VALUE_COUNT:
        return np.zeros(len(values), bool)
    low, high = np.quantile(remaining, _CENTRAL_QUANTILES, method="nearest")
    distances = np.maximum(low - values, values - high)
    outer = np.sort(distances[~is_ignored & (distances > 0)])
    inner = np.append(0, outer)[:-1]
    spans = high - low + inner
    min_gaps = np.full(len(outer), _MIN_SPIKE_GAP)
    if includes_isolated and high > low:
        isolated_count = max(_MAX_ISOLATED_COUNT, int(_MAX_ISOLATED_FRACTION * len(values)))
        min_gaps[-isolated_count:] = _MIN_ISOLATED_SPIKE_GAP
    is_wide = outer - inner > np.where(spans > 0, min_gaps * np.maximum(spans, 1), _MIN_GAP_FROM_CONSTANT)
    return np.asarray(~is_ignored & (distances >= outer[is_wide].min(initial=np.inf)))
