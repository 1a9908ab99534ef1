"""Measures a trained model on the run's steps. `report.verdict` turns the measurements into a verdict."""

from typing import Any

import numpy as np

from worldmodel_rl.core.random import make_host_generator
from worldmodel_rl.deploy.rollout_sampler import (
    CHUNK_LENGTH,
    RolloutSampler,
    ScalarColumns,
    has_scalar_columns,
)
from worldmodel_rl.evaluation.validation import baselines, calibration, held_out, step_responses
from worldmodel_rl.models.ensemble import Ensemble
from worldmodel_rl.models.experience import Experience
from worldmodel_rl.models.holdout import HoldoutSplit
from worldmodel_rl.models.world_model import WorldModel
from worldmodel_rl.replay.buffer import NO_INDEX
from worldmodel_rl.runs.run_spec import RunSpec

_HORIZONS = (8, 16, CHUNK_LENGTH)
_BOOTSTRAP_COUNT = 400
_CONFIDENCE_LEVELS = (0.05, 0.95)
_MAX_PLOTTED_COLUMNS = 12
_MAX_PLOTTED_BLOCKS = 2
_MAX_RESPONSE_COLUMNS = 3
_MAX_RATIO = 1e3
_ROW_CHUNK_SIZE = 4096


def can_validate(run_spec: RunSpec, model: WorldModel) -> bool:
    """Returns whether the model predicts numeric columns, and can run one member at a time."""
    has_separate_members = isinstance(model, Ensemble) or model.members == 1
    return has_scalar_columns(run_spec) and has_separate_members and not model.is_compute_heavy


def validate_model(
    run_spec: RunSpec, model: WorldModel, experience: Experience
) -> tuple[dict[str, Any] | None, np.ndarray | None]:
    """Tests `model` on the blocks of `experience` that its members have held out.

    Returns:
        The entry "validation" of `exhibits.json`, and the spread factors [horizon, columns] of forecasts.
        Both are None if the model cannot be tested in this way, or if no block is held out.
    """
    if not can_validate(run_spec, model):
        return None, None
    holdout = HoldoutSplit(run_spec.hparams.model, model.members)
    sequences = held_out.select_sequences(experience.replay, holdout, model.members)
    if not len(sequences.members):
        return None, None
    validator = _Validator(run_spec, model, experience, sequences)
    return validator.measure_model(), validator.spread_factors


class _Validator:
    """Holds the held-out forecasts of the model and of the baselines. The last column is the reward."""

    def __init__(
        self,
        run_spec: RunSpec,
        model: WorldModel,
        experience: Experience,
        sequences: held_out.HeldOutSequences,
    ) -> None:
        self._run_spec = run_spec
        self._experience = experience
        self._sequences = sequences
        self._rng = make_host_generator(run_spec.hparams.seed, "validation")
        self._sampler = sampler = RolloutSampler(run_spec, model)
        self._action_columns = ScalarColumns(run_spec.action_space, run_spec.action_column_names)
        replay = experience.replay
        chunks = np.split(np.arange(len(replay)), range(_ROW_CHUNK_SIZE, len(replay), _ROW_CHUNK_SIZE))
        observations = np.concatenate(
            [sampler.columns.flatten(replay.get_observations(rows)) for rows in chunks]
        )
        self._values = np.column_stack([observations, replay["reward"]])
        actions = self._action_columns.flatten(replay.get_actions(np.arange(len(replay)))).numpy()
        self._actions = actions[replay.get_step_indices()]
        self._names = [*sampler.columns.names, "reward"]
        self._is_discrete = np.append(sampler.columns.is_discrete, False)
        self._is_predicted = np.ptp(observations, axis=0) > 0
        self._is_predicted[sampler.exogenous_indices] = False
        self._linear = baselines.select_linear_baseline(
            replay, sampler.columns, observations, self._action_columns, actions, sampler.exogenous_indices
        )
        self._forecasts = held_out.forecast_sequences(sampler, experience, self._values, sequences, self._rng)
        self._calibrate_intervals()

    def measure_model(self) -> dict[str, Any]:
        """Returns the measurements as JSON data. Those of each horizon H pool the steps 1 to H."""
        sequences = self._sequences
        replay = self._experience.replay
        block_counts = np.array([len(np.unique(sequences.blocks[mask])) for mask in sequences.is_valid])
        # A horizon is tested if a third of the blocks reach it. It is required if half of the episodes do.
        tested_horizon = np.count_nonzero(3 * block_counts >= block_counts[0])
        episode_rows = replay.get_sequence_indices(np.flatnonzero(replay["first"]), _HORIZONS[0] + 1)[1:]
        required_horizon = np.count_nonzero(np.mean(episode_rows != NO_INDEX, axis=1) >= 0.5)
        horizons = sorted({min(horizon, int(tested_horizon)) for horizon in _HORIZONS})
        columns = self._measure_columns(horizons)
        actions, responses = self._measure_actions(horizons)
        return {
            "block_count": int(block_counts[0]),
            "required_horizon": int(required_horizon),
            "horizons": [
                {"horizon": horizon, "columns": columns[index], "actions": actions[index]}
                for index, horizon in enumerate(horizons)
            ],
            "bands": self._make_bands(),
            "step_responses": responses,
        }

    def _calibrate_intervals(self) -> None:
        """Fits `spread_factors`, and widens each block's intervals by factors fitted to the other blocks."""
        mean, low, high, _ = self._forecasts
        is_valid = self._sequences.is_valid
        scores = calibration.compute_scores(self._values[self._sequences.rows[1:]], mean, low, high)
        step_indices, sequence_indices = np.nonzero(is_valid)
        evidence = (scores[is_valid], step_indices + 1, self._sequences.blocks[sequence_indices])
        is_scaled = np.append(self._is_predicted & ~self._sampler.columns.is_integer, False)
        self.spread_factors = np.where(is_scaled, calibration.fit_spread_factors(*evidence, CHUNK_LENGTH), 1)[
            :, :-1
        ]
        factors = np.ones_like(scores)
        factors[is_valid] = np.where(is_scaled, calibration.cross_fit_spread_factors(*evidence), 1)
        self._is_covered = scores <= factors
        self._band = (mean + factors * (low - mean), mean + factors * (high - mean))

    def _measure_columns(self, horizons: list[int]) -> list[list[dict[str, Any]]]:
        """Returns a record of each judged column at each of `horizons`, with block-bootstrap intervals."""
        sequences = self._sequences
        no_change_errors, mean_errors = baselines.compute_naive_errors(
            self._values, self._is_discrete, sequences.rows
        )
        terms = {
            "count": np.ones_like(mean_errors),
            "covered": self._is_covered,
            "model": self._forecasts.squared_errors,
            "no_change": no_change_errors,
            "mean": mean_errors,
        }
        if self._linear:
            terms["linear"] = np.pad(self._linear.compute_squared_errors(sequences), [(0, 0), (0, 0), (0, 1)])
        _, blocks = np.unique(sequences.blocks, return_inverse=True)
        block_count = blocks.max() + 1
        resamples = self._rng.multinomial(
            block_count, np.full(block_count, 1 / block_count), _BOOTSTRAP_COUNT
        )
        weights = np.vstack([np.ones(block_count), resamples])[:, blocks]  # Row 0 is the sample itself.
        # With real steps, the return check tests the rewards.
        rewards = self._values[self._experience.replay.get_step_indices(), -1]
        is_reward_judged = not self._run_spec.hparams.num_real_env_frames and np.ptp(rewards) > 0
        records = []
        for horizon in horizons:
            mask = sequences.is_valid[:horizon, :, None]
            sums = {
                name: np.maximum(weights @ np.sum(term[:horizon] * mask, axis=0), 0)
                for name, term in terms.items()
            }
            columns = np.flatnonzero(np.append(self._is_predicted, is_reward_judged))
            records.append([self._make_column_record(column, sums) for column in columns.tolist()])
        return records

    def _make_column_record(self, column: int, all_sums: dict[str, np.ndarray]) -> dict[str, Any]:
        """Returns the record of `column`. A ratio or a coverage is [estimate, lower bound, upper bound]."""
        sums = {name: values[:, column] for name, values in all_sums.items()}

        def summarize(values: np.ndarray) -> list[float]:
            return [float(values[0]), *np.quantile(values[1:], _CONFIDENCE_LEVELS).tolist()]

        def compare_errors(baseline: str) -> list[float]:
            return summarize(_divide_bounded(np.sqrt(sums["model"]), np.sqrt(sums[baseline])))

        is_reward = column == len(self._names) - 1
        return {
            "name": self._names[column],
            "is_discrete": bool(self._is_discrete[column]),
            "has_changed": bool(sums["no_change"][0] > 0),
            "error": float(np.sqrt(sums["model"][0] / sums["count"][0])),
            "no_change_ratio": None if is_reward else compare_errors("no_change"),
            "mean_ratio": compare_errors("mean"),
            "linear_ratio": compare_errors("linear") if self._linear and not is_reward else None,
            "coverage": None if is_reward else summarize(sums["covered"] / sums["count"]),
        }

    def _measure_actions(
        self, horizons: list[int]
    ) -> tuple[list[list[dict[str, Any]]], list[dict[str, Any]]]:
        """Returns a record of each action at each of `horizons`, and the step responses to plot."""
        columns = self._action_columns
        changes = step_responses.select_action_changes(columns, self._actions)
        responses = np.zeros([0, 1, CHUNK_LENGTH, len(self._is_predicted)])
        linear_responses = None
        if changes:
            responses = step_responses.compute_step_responses(
                self._sampler, self._experience, self._run_spec.action_space, self._values, changes, self._rng
            )
            linear_responses = self._compute_linear_responses(changes)
        scales = baselines.compute_column_scales(self._values[:, :-1])[self._is_predicted]
        fractions = self._linear.compute_unpredicted_fractions().tolist() if self._linear else None
        mean_responses = responses.mean(axis=1, keepdims=True)
        member_count = responses.shape[1]

        def make_record(column: int, horizon: int) -> dict[str, Any]:
            is_own = np.array([change.column == column for change in changes], bool)

            def compute_size(values: np.ndarray) -> np.ndarray:
                squares = np.square(values[is_own, :, :horizon][..., self._is_predicted] / scales)
                return np.asarray(np.sqrt(squares.sum() / max(1, np.prod(squares.shape[:-1]))))

            effect = compute_size(mean_responses)
            record = {
                "name": columns.names[column],
                "range_fraction": self._compute_range_fraction(column),
                "unpredicted_fraction": fractions[column] if fractions else None,
                "effect": float(effect) if is_own.any() else None,
                "member_disagreement": None,
                "linear_disagreement": None,
            }
            if is_own.any() and member_count > 1:
                spread = compute_size(responses.std(axis=1, ddof=1, keepdims=True))
                record["member_disagreement"] = float(_divide_bounded(spread, effect))
            if is_own.any() and linear_responses is not None:
                record["linear_disagreement"] = float(
                    _divide_bounded(compute_size(linear_responses - mean_responses), effect)
                )
            return record

        records = [
            [make_record(column, horizon) for column in range(len(columns.names))] for horizon in horizons
        ]
        plots = [self._make_response_plot(*pair, scales) for pair in zip(changes, responses, strict=True)]
        return records, plots

    def _compute_linear_responses(self, changes: list[step_responses.ActionChange]) -> np.ndarray | None:
        """Returns the responses [changes, 2, time, columns] of linear fits to each half of the steps."""
        halves = np.array_split(self._experience.replay.get_step_indices(), 2)
        if not self._linear:
            return None
        low, high = np.tile(self._actions[0], [2, len(changes), 1])
        for index, change in enumerate(changes):
            low[index, change.column] = change.low
            high[index, change.column] = change.high
        return np.stack([self._linear.compute_step_responses(steps, low, high) for steps in halves], axis=1)

    def _compute_range_fraction(self, column: int) -> float:
        """Returns the fraction of an action's range or values that the data covers. It is 1 if unbounded."""
        values = self._actions[:, column]
        width = self._action_columns.high[column] - self._action_columns.low[column]
        if self._action_columns.is_discrete[column]:
            return float(len(np.unique(values)) / (width + 1))
        return float(np.ptp(values) / width) if 0 < width < np.inf else float(np.ptp(values) > 0)

    def _make_response_plot(
        self, change: step_responses.ActionChange, responses: np.ndarray, scales: np.ndarray
    ) -> dict[str, Any]:
        """Returns the members' mean and range of `responses` [members, time, columns], where largest."""
        predicted = np.flatnonzero(self._is_predicted)
        sizes = np.abs(responses.mean(axis=0)).mean(axis=0)[predicted] / scales
        curves = np.stack([responses.mean(axis=0), responses.min(axis=0), responses.max(axis=0)])
        return {
            "action": self._action_columns.names[change.column],
            "low": float(change.low),
            "high": float(change.high),
            "columns": [
                {"name": self._names[column], **_to_curves(("mean", "low", "high"), curves[..., column])}
                for column in np.sort(predicted[np.argsort(-sizes)[:_MAX_RESPONSE_COLUMNS]])
            ],
        }

    def _make_bands(self) -> list[list[dict[str, Any]]]:
        """Returns the curves of each column in the longest forecasts of the most recent blocks."""
        sequences = self._sequences
        lengths = sequences.is_valid.sum(axis=0)
        order = np.lexsort([-sequences.blocks, -lengths])
        order = order[np.sort(np.unique(sequences.blocks[order], return_index=True)[1])]
        curves = np.stack([self._values[sequences.rows[1:]], self._forecasts.mean, *self._band])
        return [
            [
                {
                    "name": self._names[column],
                    **_to_curves(("real", "mean", "low", "high"), curves[:, : lengths[index], index, column]),
                }
                for column in np.flatnonzero(self._is_predicted)[:_MAX_PLOTTED_COLUMNS]
            ]
            for index in order[:_MAX_PLOTTED_BLOCKS]
        ]


def _divide_bounded(numerator: np.ndarray, denominator: np.ndarray) -> np.ndarray:
    """Divides non-negative values. 0 / 0 is 1, and no result exceeds `_MAX_RATIO`."""
    with np.errstate(divide="ignore", invalid="ignore"):
        ratios = np.where(numerator == denominator, 1.0, numerator / denominator)
    return np.asarray(np.fmin(ratios, _MAX_RATIO))


def _to_curves(names: tuple[str, ...], curves: np.ndarray) -> dict[str, list[float | None]]:
    return dict(zip(names, np.where(np.isfinite(curves), curves, np.array(None)).tolist(), strict=True))
