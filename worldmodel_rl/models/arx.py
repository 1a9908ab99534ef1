"""Linear autoregressive models with exogenous inputs (ARX; Ljung 1999), fitted by ridge regression in NumPy.

They select the history length and the ridge penalty of the history model, and are the linear baseline that a
world model is compared with.
"""

import dataclasses
from typing import NamedTuple

import numpy as np

from worldmodel_rl.replay.buffer import NO_INDEX, ReplayBuffer

RIDGE_PENALTIES = (1e-6, 1e-4, 1e-3, 1e-2, 1e-1)
MAX_FIT_STEPS = 16384
_FOLD_COUNT = 4
_MIN_BLOCK_COUNT = 8
_MAX_VALIDATION_STARTS = 128
_MAX_STANDARDIZED_REGRESSOR = 1e3  # Keeps the forecasts of an unstable fit finite.


class LinearMap(NamedTuple):
    """An affine function, `inputs @ weights + bias`."""

    weights: np.ndarray
    bias: np.ndarray


def fit_ridge(inputs: np.ndarray, targets: np.ndarray, penalties: tuple[float, ...]) -> list[LinearMap]:
    """Regresses `targets` [n, outputs] on `inputs` [n, features], once for each of `penalties`.

    A penalty is relative to the variance of each input, so the result does not depend on units.
    """
    mean = inputs.mean(axis=0, dtype=np.float64)
    std = inputs.std(axis=0, dtype=np.float64)
    scale = np.divide(1, std, out=np.zeros_like(std), where=std > 1e-6 * np.abs(mean))
    standardized = (inputs - mean) * scale
    target_mean = targets.mean(axis=0, dtype=np.float64)
    eigenvalues, eigenvectors = np.linalg.eigh(standardized.T @ standardized / len(inputs))
    projection = eigenvectors.T @ (standardized.T @ (targets - target_mean)) / len(inputs)
    maps = []
    for penalty in penalties:
        weights = scale[:, None] * (eigenvectors @ (projection / (eigenvalues + penalty)[:, None]))
        maps.append(LinearMap(weights, target_mean - mean @ weights))
    return maps


def subsample_evenly(indices: np.ndarray, max_count: int) -> np.ndarray:
    """Returns at most `max_count` of `indices`, in order, spread evenly and without a period."""
    if len(indices) <= max_count:
        return indices
    return indices[np.sort(np.random.default_rng(0).choice(len(indices), max_count, replace=False))]


@dataclasses.dataclass(frozen=True)
class TimeSeries:
    """The rows of a replay buffer as numeric columns.

    Attributes:
        replay: Links the rows into episodes.
        observations: [rows, width]: standardized continuous values, then one-hot discrete values.
        actions: [rows, action_width]: the centered features of the action that led to each row, 0 at a reset.
        is_exogenous: [width]: the columns that are inputs, and are not predicted.
    """

    replay: ReplayBuffer
    observations: np.ndarray
    actions: np.ndarray
    is_exogenous: np.ndarray

    def get_windows(self, indices: np.ndarray, history_length: int) -> tuple[np.ndarray, np.ndarray]:
        """Returns the history at each of `indices`, newest first.

        The observations are [n, history_length + 1, width] and the actions [n, history_length, action_width].
        Before the start of an episode, its first observation is repeated with the mean action.
        """
        rows = self.replay.get_sequence_indices(indices, history_length + 1, "previous").T
        first_rows = np.where(rows == NO_INDEX, indices[:, None], rows).min(axis=1, keepdims=True)
        rows = np.where(rows == NO_INDEX, first_rows, rows)
        return self.observations[rows], self.actions[rows[:, :-1]]

    def select_fit_steps(self, steps: np.ndarray, history_length: int) -> np.ndarray:
        """Returns at most `MAX_FIT_STEPS` of `steps`: those with a complete history, if most have one.

        A padded history is not what happened, and a few of them bias a regression on a short log.
        """
        steps = subsample_evenly(steps, MAX_FIT_STEPS)
        is_complete = self.replay.get_sequence_indices(steps, history_length + 2, "previous")[-1] != NO_INDEX
        return steps[is_complete] if is_complete.mean() > 0.5 else steps

    def make_regressors(self, windows: tuple[np.ndarray, np.ndarray], steps: np.ndarray) -> np.ndarray:
        """Returns the regressors [n, features] of the `steps` that follow `windows`."""
        observations, past_actions = windows
        latest = observations[:, 0]
        exogenous_change = (self.observations[steps] - latest)[:, self.is_exogenous]
        history = np.concatenate([observations[:, 1:] - observations[:, :1], past_actions], axis=-1)
        history = history.reshape(len(steps), history.shape[1] * history.shape[2])
        return np.concatenate([latest, self.actions[steps], exogenous_change, history], axis=1)

    def get_changes(self, steps: np.ndarray) -> np.ndarray:
        """Returns the change [n, endogenous columns] of the observation in each of `steps`."""
        changes: np.ndarray = self.observations[steps] - self.observations[self.replay["previous"][steps]]
        return changes[:, ~self.is_exogenous]


@dataclasses.dataclass(frozen=True)
class ARXModel:
    """Predicts the change of the endogenous columns from `history_length` past observations and actions."""

    history_length: int
    penalty: float
    linear_map: LinearMap

    def forecast(self, series: TimeSeries, rows: np.ndarray) -> np.ndarray:
        """Simulates the real actions and exogenous values of `rows` [horizon + 1, n], from the first row.

        Returns:
            The observations [horizon, n, width]. They are meaningless where `rows` is `NO_INDEX`.
        """
        observations, actions = series.get_windows(rows[0], self.history_length)
        predictions = []
        for steps in rows[1:]:
            regressors = series.make_regressors((observations, actions), steps)
            change = regressors @ self.linear_map.weights + self.linear_map.bias
            prediction = series.observations[steps]
            endogenous = observations[:, 0, ~series.is_exogenous] + change
            bound = _MAX_STANDARDIZED_REGRESSOR
            prediction[:, ~series.is_exogenous] = np.clip(endogenous, -bound, bound)
            predictions.append(prediction)
            observations = np.concatenate([prediction[:, None], observations[:, :-1]], axis=1)
            actions = np.concatenate([series.actions[steps][:, None], actions], axis=1)[:, :-1]
        return np.stack(predictions)


def fit_arx(
    series: TimeSeries, steps: np.ndarray, history_length: int, penalties: tuple[float, ...]
) -> list[ARXModel]:
    """Fits one model to the replay indices `steps` for each of `penalties`."""
    steps = series.select_fit_steps(steps, history_length)
    windows = series.get_windows(series.replay["previous"][steps], history_length)
    maps = fit_ridge(series.make_regressors(windows, steps), series.get_changes(steps), penalties)
    return [ARXModel(history_length, *fit) for fit in zip(penalties, maps, strict=True)]


class CrossValidation(NamedTuple):
    """The result of `cross_validate_arx`.

    Attributes:
        penalty: The ridge penalty with the lowest `score`.
        errors: [horizon, endogenous columns]: its root mean square forecast error, in standard deviations.
        score: The geometric mean of `errors`.
    """

    penalty: float
    errors: np.ndarray
    score: float


def cross_validate_arx(
    series: TimeSeries, steps: np.ndarray, history_length: int, horizon: int
) -> CrossValidation:
    """Selects the ridge penalty by the forecast error over held-out blocks of `horizon` of the `steps`."""
    if len(steps) <= MAX_FIT_STEPS:  # A sample of more steps would have no contiguous blocks.
        steps = series.select_fit_steps(steps, history_length)
    block_length = max(1, min(horizon, len(steps) // _MIN_BLOCK_COUNT))
    folds = np.arange(len(steps)) // block_length % _FOLD_COUNT
    squared_errors = np.zeros([len(RIDGE_PENALTIES), horizon, np.count_nonzero(~series.is_exogenous)])
    counts = np.zeros(horizon)
    for fold in np.unique(folds):
        held_out = steps[folds == fold]
        training = steps[folds != fold] if len(steps) > 1 else steps
        starts = series.replay["previous"][subsample_evenly(held_out, _MAX_VALIDATION_STARTS)]
        rows = series.replay.get_sequence_indices(starts, horizon + 1)
        is_valid = np.logical_and.accumulate(np.isin(rows[1:], held_out))
        counts += is_valid.sum(axis=1)
        for index, model in enumerate(fit_arx(series, training, history_length, RIDGE_PENALTIES)):
            errors = (model.forecast(series, rows) - series.observations[rows[1:]])[..., ~series.is_exogenous]
            squared_errors[index] += np.sum(np.square(errors) * is_valid[..., None], axis=1)
    # A horizon that no block reaches takes the error of the last one that some block does.
    horizons = np.minimum(np.arange(horizon), np.count_nonzero(counts) - 1)
    errors = np.sqrt(squared_errors[:, horizons] / counts[horizons, None])
    scores = np.exp(np.log(errors + 1e-6).sum(axis=(1, 2)) / max(1, errors[0].size))
    best = int(np.argmin(scores))
    return CrossValidation(RIDGE_PENALTIES[best], errors[best], float(scores[best]))
