"""The forecasts that a world model must beat: no change, the mean, and a linear model with history."""

import dataclasses

import numpy as np

from worldmodel_rl.deploy.rollout_sampler import CHUNK_LENGTH, ScalarColumns
from worldmodel_rl.evaluation.validation.held_out import HeldOutSequences
from worldmodel_rl.models import arx
from worldmodel_rl.replay.buffer import ReplayBuffer

_HISTORY_LENGTHS = (4, 16, 32)
_MAX_REGRESSOR_COUNT = 320


class LinearCoding:
    """Converts columns to the inputs of a linear model: standardized values, or one-hot vectors if discrete.

    Args:
        columns: The columns.
        values: [rows, columns]: the data that determines the scales.

    Attributes:
        sources: [width]: the column from which each feature derives.
    """

    def __init__(self, columns: ScalarColumns, values: np.ndarray) -> None:
        categories = [
            np.arange(low, high + 1) if is_discrete else np.zeros(1)
            for low, high, is_discrete in zip(columns.low, columns.high, columns.is_discrete, strict=True)
        ]
        self.sources = np.repeat(np.arange(len(categories)), [*map(len, categories)])
        self._categories = np.concatenate(categories)
        self._is_one_hot = columns.is_discrete[self.sources]
        self._mean = values.mean(axis=0)[self.sources]
        self._std = compute_column_scales(values)[self.sources]

    def encode(self, values: np.ndarray) -> np.ndarray:
        """Converts `values` [..., columns] to features [..., width]."""
        values = values[..., self.sources]
        return np.where(self._is_one_hot, values == self._categories, (values - self._mean) / self._std)

    def compute_squared_errors(self, feature_errors: np.ndarray) -> np.ndarray:
        """Converts `feature_errors` [..., width] to squared errors or half Brier scores [..., columns]."""
        squared = np.square(feature_errors) * np.where(self._is_one_hot, 0.5, np.square(self._std))
        return np.add.reduceat(squared, np.unique(self.sources, return_index=True)[1], axis=-1)

    def decode_changes(self, feature_changes: np.ndarray) -> np.ndarray:
        """Converts `feature_changes` [..., width] to changes of each column's mean [..., columns]."""
        changes = feature_changes * np.where(self._is_one_hot, self._categories, self._std)
        return np.add.reduceat(changes, np.unique(self.sources, return_index=True)[1], axis=-1)


@dataclasses.dataclass(frozen=True)
class LinearBaseline:
    """ARX models of a replay buffer, with the history length and ridge penalty that cross-validate best."""

    series: arx.TimeSeries
    observation_coding: LinearCoding
    action_coding: LinearCoding
    history_length: int
    penalty: float

    def compute_squared_errors(self, sequences: HeldOutSequences) -> np.ndarray:
        """Forecasts `sequences`, each from its member's training steps: [time, sequences, columns]."""
        errors = -self.series.observations[sequences.rows[1:]]
        for member in np.unique(sequences.members):
            steps = sequences.training_steps[member]
            [model] = arx.fit_arx(self.series, steps, self.history_length, (self.penalty,))
            is_member = sequences.members == member
            errors[:, is_member] += model.forecast(self.series, sequences.rows[:, is_member])
        return self.observation_coding.compute_squared_errors(errors)

    def compute_step_responses(self, steps: np.ndarray, low: np.ndarray, high: np.ndarray) -> np.ndarray:
        """Returns the responses [changes, time, columns] to holding the actions `high` instead of `low`.

        Both are [changes, action columns]. The fit to `steps` has almost no ridge penalty, which would give
        a plausible value to an effect that the data does not determine.
        """
        series = self.series
        [model] = arx.fit_arx(series, steps, self.history_length, arx.RIDGE_PENALTIES[:1])
        model = dataclasses.replace(model, linear_map=model.linear_map._replace(bias=np.zeros(1)))
        # A reset row supplies a history at rest, and one step row supplies the action of every step.
        is_first = series.replay["first"]
        rows = np.array([np.argmax(is_first), *[steps[0]] * CHUNK_LENGTH])[:, None]
        at_rest = dataclasses.replace(series, observations=np.zeros_like(series.observations))
        responses = [
            model.forecast(dataclasses.replace(at_rest, actions=np.outer(~is_first, change)), rows)[:, 0]
            for change in self.action_coding.encode(high) - self.action_coding.encode(low)
        ]
        return self.observation_coding.decode_changes(np.stack(responses))

    def compute_unpredicted_fractions(self) -> np.ndarray:
        """Returns the fraction [action columns] of each action's standard deviation that is not predictable.

        The predictors are the history, the exogenous values and the other actions. Under a fixed linear
        controller the fraction is 0, and the action's effect is confounded with theirs.
        """
        series = self.series
        steps = arx.subsample_evenly(series.replay.get_step_indices(), arx.MAX_FIT_STEPS)
        windows = series.get_windows(series.replay["previous"][steps], self.history_length)
        actions = series.actions[steps]
        history = dataclasses.replace(series, actions=np.zeros_like(series.actions)).make_regressors(
            windows, steps
        )
        residuals = _compute_residuals(history, actions)
        fractions = []
        for column in np.unique(self.action_coding.sources):
            is_own = self.action_coding.sources == column
            unpredicted = _compute_residuals(residuals[:, ~is_own], residuals[:, is_own]).std(axis=0)
            fractions.append(np.min(unpredicted / compute_column_scales(actions[:, is_own])))
        return np.array(fractions)


def select_linear_baseline(
    replay: ReplayBuffer,
    observation_columns: ScalarColumns,
    observations: np.ndarray,
    action_columns: ScalarColumns,
    actions: np.ndarray,
    exogenous_indices: np.ndarray,
) -> LinearBaseline | None:
    """Returns the baseline for the rows of `replay`, or None if they have too many columns for one."""
    steps = replay.get_step_indices()
    observation_coding = LinearCoding(observation_columns, observations)
    action_coding = LinearCoding(action_columns, actions[steps])
    max_length = _MAX_REGRESSOR_COUNT // (len(observation_coding.sources) + len(action_coding.sources))
    if not max_length:
        return None
    action_features = action_coding.encode(actions)
    action_features = (action_features - action_features[steps].mean(axis=0)) * ~replay["first"][:, None]
    is_exogenous = np.isin(observation_coding.sources, exogenous_indices)
    series = arx.TimeSeries(replay, observation_coding.encode(observations), action_features, is_exogenous)
    validations = {
        length: arx.cross_validate_arx(series, steps, length, CHUNK_LENGTH)
        for length in sorted({min(length, max_length) for length in _HISTORY_LENGTHS})
    }
    length = min(validations, key=lambda length: validations[length].score)
    return LinearBaseline(series, observation_coding, action_coding, length, validations[length].penalty)


def compute_naive_errors(
    values: np.ndarray, is_discrete: np.ndarray, rows: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the squared errors [time, sequences, columns] of predicting no change, and the mean.

    `values` is [replay rows, columns], and `rows` [1 + time, sequences] indexes it. A discrete column's mean
    is its distribution, and its error is half the Brier score.
    """
    real = values[rows[1:]]
    no_change_errors = np.where(is_discrete, real != values[rows[0]], np.square(real - values[rows[0]]))
    mean_errors = np.square(real - values.mean(axis=0))
    for column in np.flatnonzero(is_discrete):
        categories, counts = np.unique(values[:, column], return_counts=True)
        frequencies = counts / len(values)
        real_frequencies = frequencies[np.searchsorted(categories, real[..., column])]
        mean_errors[..., column] = (1 + np.square(frequencies).sum()) / 2 - real_frequencies
    return no_change_errors, mean_errors


def compute_column_scales(values: np.ndarray) -> np.ndarray:
    """Returns the standard deviation of each column of `values` [rows, columns], or 1 if it is constant."""
    return np.where(np.ptp(values, axis=0) > 0, values.std(axis=0), 1.0)


def _compute_residuals(inputs: np.ndarray, targets: np.ndarray) -> np.ndarray:
    [linear_map] = arx.fit_ridge(inputs, targets, arx.RIDGE_PENALTIES[:1])
    return np.asarray(targets - inputs @ linear_map.weights - linear_map.bias)
