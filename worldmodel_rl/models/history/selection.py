"""Chooses from held-out data how many past steps the vector model needs."""

import numpy as np
from scipy.spatial import distance

from worldmodel_rl.models import arx
from worldmodel_rl.models.arx import TimeSeries

_LENGTHS = (4, 8, 16, 32, 64)
_DEFAULT_LENGTH = 16
_MAX_HISTORY_FEATURES = 256
_MIN_STEP_COUNT = 64
_MAX_KERNEL_STEPS = 512
_FOLD_COUNT = 16
_TESTED_LENGTHS = (1, 4, 16, 32)
_KERNEL_SQUARED_LENGTH_SCALES = (2.0, 8.0, 32.0)
_KERNEL_VARIANCE = 10.0
_KERNEL_PENALTIES = (1e-4, 1e-2, 0.3, 10.0)
# Errors are fractions of a target's variance. The floor keeps a gain on an almost exact fit from counting.
_ERROR_FLOOR = 0.02
_MIN_T_STATISTIC = 2.5
_MAX_COLUMN_ERROR_RATIO = 0.55
_MIN_MEAN_ERROR_REDUCTION = 0.045
_SELECTION_HORIZON = 32
# The linear model's score is a noisy guide, and a longer history costs time. So another length
# than the default must reduce the forecast error to this fraction. Replacing trained networks needs more.
_OTHER_LENGTH_ERROR_RATIO = 0.85
_REBUILD_ERROR_RATIO = 0.7


def select_history_length(series: TimeSeries, steps: np.ndarray, current_length: int) -> int:
    """Returns the number of past steps that the state should hold. It is at least `current_length`.

    Args:
        series: The replay buffer's columns.
        steps: The replay indices of the steps to learn from.
        current_length: The history length of the current networks.
    """
    max_length = _MAX_HISTORY_FEATURES // (series.observations.shape[1] + series.actions.shape[1])
    if len(steps) < _MIN_STEP_COUNT or max_length <= current_length:
        return current_length
    if not current_length and not detect_hidden_state(series, steps, max_length):
        return 0

    def compute_score(length: int) -> float:
        return arx.cross_validate_arx(series, steps, length, _SELECTION_HORIZON).score

    best_length = current_length or min(_DEFAULT_LENGTH, max_length)
    threshold = compute_score(best_length) * (
        _REBUILD_ERROR_RATIO if current_length else _OTHER_LENGTH_ERROR_RATIO
    )
    for length in sorted(set(_LENGTHS) - {best_length}):
        if current_length < length <= max_length and (score := compute_score(length)) < threshold:
            best_length = length
            threshold = _OTHER_LENGTH_ERROR_RATIO * score
    return best_length


def detect_hidden_state(series: TimeSeries, steps: np.ndarray, max_length: int) -> bool:
    """Tests whether past steps predict what the latest observation and the action leave unexplained.

    A linear model cannot decide this, because past steps also stand in for a nonlinearity. So both sides are
    kernel ridge regressions on the latest observation, cross-validated on contiguous blocks, and one of them
    has linear terms for the past steps too. History counts if it significantly halves the error of one column
    or of the reward (hidden state, dead time), or reduces the mean error of all columns (sensor noise).
    """
    steps = arx.subsample_evenly(steps, _MAX_KERNEL_STEPS)
    previous = series.replay["previous"][steps]
    inputs = _standardize(series.make_regressors(series.get_windows(previous, 0), steps))
    changes = _standardize(series.get_changes(steps))
    targets = np.concatenate([changes, _standardize(series.replay["reward"][steps, None])], axis=1)
    if not (inputs.size and targets.size):
        return False
    squared_distances = distance.cdist(inputs, inputs, "sqeuclidean") / inputs.shape[1]
    kernels = [
        _KERNEL_VARIANCE * (1 + _compute_linear_kernel(inputs) + np.exp(-squared_distances / scale))
        for scale in _KERNEL_SQUARED_LENGTH_SCALES
    ]
    errors_by_kernel = np.stack([_cross_validate_kernel(kernel, targets) for kernel in kernels])
    kernel = kernels[np.argmin(errors_by_kernel.mean(axis=(1, 2)))]
    markov_errors = _select_lowest_errors(errors_by_kernel) + _ERROR_FLOOR
    for length in sorted({min(length, max_length) for length in _TESTED_LENGTHS}):
        observations, actions = series.get_windows(previous, length)
        history = np.concatenate([observations[:, 1:] - observations[:, :1], actions], axis=-1)
        history_kernel = _compute_linear_kernel(_standardize(history.reshape(len(steps), -1)))
        errors = _cross_validate_kernel(kernel + history_kernel, targets) + _ERROR_FLOOR
        log_ratios = np.log(markov_errors / errors)
        is_halved = errors.mean(axis=0) < _MAX_COLUMN_ERROR_RATIO * markov_errors.mean(axis=0)
        if (is_halved & _is_significantly_positive(log_ratios)).any():
            return True
        columns = slice(changes.shape[1] or None)
        is_reduced = (markov_errors - errors)[:, columns].mean() > _MIN_MEAN_ERROR_REDUCTION
        if is_reduced and _is_significantly_positive(log_ratios[:, columns].mean(axis=1)):
            return True
    return False


def _cross_validate_kernel(kernel: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Returns the held-out pseudo-Huber error [folds, columns], with the best penalty for each column."""
    eigenvalues, eigenvectors = np.linalg.eigh(kernel)
    folds = np.array_split(np.arange(len(targets)), _FOLD_COUNT)
    errors = np.empty([len(_KERNEL_PENALTIES), len(folds), targets.shape[1]])
    for penalty_index, penalty in enumerate(_KERNEL_PENALTIES):
        scaled = eigenvectors / (eigenvalues + penalty)
        coefficients = scaled @ (eigenvectors.T @ targets)
        for fold_index, fold in enumerate(folds):
            # The residuals of a fit without the fold follow from the full fit (An et al. 2007).
            residuals = np.linalg.solve(scaled[fold] @ eigenvectors[fold].T, coefficients[fold])
            errors[penalty_index, fold_index] = np.mean(2 * (np.hypot(1, residuals) - 1), axis=0)
    return _select_lowest_errors(errors)


def _select_lowest_errors(errors: np.ndarray) -> np.ndarray:
    """Reduces `errors` [candidates, folds, columns] to those of each column's best candidate."""
    best = errors.mean(axis=1, keepdims=True).argmin(axis=0, keepdims=True)
    return np.asarray(np.take_along_axis(errors, best, axis=0)[0])


def _is_significantly_positive(values: np.ndarray) -> np.ndarray:
    """Applies a one-sided t-test over the folds, which are the first axis of `values`."""
    standard_error = values.std(axis=0, ddof=1) / np.sqrt(len(values))
    return np.asarray(values.mean(axis=0) > _MIN_T_STATISTIC * standard_error)


def _compute_linear_kernel(inputs: np.ndarray) -> np.ndarray:
    return np.asarray(inputs @ inputs.T / max(1, inputs.shape[1]))


def _standardize(values: np.ndarray) -> np.ndarray:
    """Returns the columns of `values` that vary by more than float32 rounding, standardized."""
    values = values.astype(np.float64)
    values = values[:, values.std(axis=0) > 1e-5 * np.abs(values).max(axis=0, initial=0)]
    return np.asarray((values - values.mean(axis=0)) / values.std(axis=0))
