"""Forecasts of a saved world model: the mean and calibrated quantiles of Monte Carlo rollouts."""

import dataclasses
import logging
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from gymnasium import Space
from gymnasium.spaces import Box

from worldmodel_rl.core import nests, random, spaces
from worldmodel_rl.core.errors import UserError, make_unknown_name_error
from worldmodel_rl.core.files import PathLike
from worldmodel_rl.core.nests import Nest
from worldmodel_rl.deploy.rollout_sampler import RolloutSampler, ScalarColumns, has_scalar_columns
from worldmodel_rl.runs.bundles import ModelBundle
from worldmodel_rl.runs.spread_factors import load_spread_factors

DEFAULT_QUANTILES = (0.05, 0.95)
_HISTORY_KEYS = ("observations", "actions")
_LOGGER = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Forecast:
    """The predicted observations. Row `t` describes the observation that follows planned action `t`.

    Attributes:
        columns: The name of each observation column, including the exogenous ones. Images are omitted.
        mean: [horizon, columns].
        quantiles: [levels, horizon, columns].
        levels: The probability level of each quantile.
        rewards: [horizon]: the expected reward, in which a terminated rollout counts as 0. It is None if the
            run was trained without rewards.
        termination_probability: [horizon]: the probability that the episode has terminated by each step.
            `mean` and `quantiles` ignore termination.
    """

    columns: list[str]
    mean: np.ndarray
    quantiles: np.ndarray
    levels: tuple[float, ...]
    rewards: np.ndarray | None
    termination_probability: np.ndarray


class Forecaster:
    """Computes forecasts with the model in `model_dir`. The first call compiles the rollouts.

    Attributes:
        run_spec: The spec of the run that trained the model.
    """

    def __init__(self, model_dir: PathLike, components: Mapping[str, Any]) -> None:
        bundle = ModelBundle.load(model_dir, components)
        self.run_spec = run_spec = bundle.run_spec
        if not has_scalar_columns(run_spec):
            raise UserError(
                "forecast requires numeric columns, but the run observes images. Use its simulator."
            )
        self._sampler = RolloutSampler(run_spec, bundle.model)
        self._action_columns = ScalarColumns(run_spec.action_space, run_spec.action_column_names)
        self._spread_factors = load_spread_factors(ModelBundle.locate(model_dir, components)[1])
        encoder = bundle.model.encoder
        self._compiled_encode = nests.make_tf_function(encoder.encode_initial_state, xla=False)
        self._compiled_observe = nests.make_tf_function(encoder.observe, xla=False)

    def compute_forecast(
        self,
        history: Mapping[str, Any],
        actions: Any,
        exogenous: Any = None,
        quantiles: Sequence[float] = DEFAULT_QUANTILES,
        seed: int = 0,
    ) -> Forecast:
        """Implements `Run.forecast`, which describes the arguments."""
        sampler = self._sampler
        levels = _validate_levels(quantiles)
        if not isinstance(seed, int | np.integer) or seed < 0:
            raise UserError(f"seed must be a non-negative integer, got {seed!r}.")
        states = nests.gather(self._encode_history(history), np.zeros(sampler.batch_size, np.int32))
        planned = validate_sequence(
            self.run_spec.action_space, actions, "actions", self._action_columns.names
        )
        if not planned:
            raise UserError("actions must contain at least one planned action.")
        horizon = len(planned)

        def broadcast(values: np.ndarray) -> np.ndarray:
            return np.broadcast_to(values[:, None], [horizon, sampler.batch_size, *values.shape[1:]])

        action_batch = tf.nest.map_structure(broadcast, self._limit_actions(nests.stack(planned)))
        if exogenous is not None:
            exogenous = broadcast(self._validate_exogenous(exogenous, horizon))
        rollout_seed = random.sample_seed(random.make_host_generator(seed, "forecast"))
        summaries: list[tuple[np.ndarray, np.ndarray]] = []
        rewards = []
        terminated = []
        start_step = 0
        for samples in sampler.iterate_chunks(states, action_batch, exogenous, rollout_seed):
            summaries.append(self._summarize_samples(samples.columns, start_step, levels))
            rewards.append(samples.rewards)
            terminated.append(samples.terminated)
            start_step += len(samples.rewards)
        has_ended = np.logical_or.accumulate(np.concatenate(terminated))
        is_running = np.concatenate([np.ones_like(has_ended[:1]), ~has_ended[:-1]])
        mean_rewards = np.mean(np.concatenate(rewards) * is_running, axis=1, dtype=np.float64)
        return Forecast(
            columns=list(sampler.columns.names),
            mean=np.concatenate([mean for mean, _ in summaries]),
            quantiles=np.concatenate([values for _, values in summaries], axis=1),
            levels=levels,
            rewards=mean_rewards if self.run_spec.has_rewards else None,
            termination_probability=has_ended.mean(axis=1),
        )

    def _summarize_samples(
        self, samples: np.ndarray, start_step: int, levels: tuple[float, ...]
    ) -> tuple[np.ndarray, np.ndarray]:
        """Returns the mean and the quantiles of `samples` [time, batch, columns] from `start_step` on."""
        columns = self._sampler.columns
        calibrated = samples
        if self._spread_factors is not None:
            # The factors were measured for single members, so the members' disagreement is left unscaled.
            steps = np.minimum(start_step + np.arange(len(samples)), len(self._spread_factors) - 1)
            by_member = samples.reshape(len(samples), self._sampler.member_count, -1, samples.shape[-1])
            deviations = by_member - by_member.mean(axis=2, keepdims=True)
            scaled = by_member + (self._spread_factors[steps, None, None] - 1) * deviations
            calibrated = np.clip(scaled.reshape(samples.shape), columns.low, columns.high)
        ranks = (np.array(levels) * samples.shape[1]).astype(int)
        return samples.mean(axis=1), np.sort(calibrated, axis=1)[:, ranks].swapaxes(0, 1)

    def _encode_history(self, history: Mapping[str, Any]) -> Nest:
        """Returns the encoder state [1, ...] at the last observation of `history`."""
        if not isinstance(history, Mapping) or "observations" not in history:
            raise UserError("history must be a dict with the keys 'observations' and 'actions'.")
        if unknown_keys := history.keys() - set(_HISTORY_KEYS):
            raise make_unknown_name_error("history key", min(map(str, unknown_keys)), _HISTORY_KEYS)
        run_spec = self.run_spec
        observations = validate_sequence(
            run_spec.observation_space,
            history["observations"],
            "history observations",
            self._sampler.columns.names,
        )
        actions = validate_sequence(
            run_spec.action_space, history.get("actions", []), "history actions", self._action_columns.names
        )
        if len(actions) != len(observations) - 1:
            raise UserError(
                "history must have n >= 1 observations and the n - 1 actions between them, "
                f"got {len(observations)} observations and {len(actions)} actions."
            )
        state = self._compiled_encode(nests.stack(observations[:1]))
        for action, observation in zip(actions, observations[1:], strict=True):
            state = self._compiled_observe(state, nests.stack([action]), nests.stack([observation]))
        return state

    def _limit_actions(self, actions: Nest) -> Nest:
        """Clips `actions` to an env's bounds. Bounds that were inferred from a log are not enforced."""
        columns = self._action_columns
        values = columns.flatten(actions).numpy()
        is_inferred = self.run_spec.inferred_spaces
        for index in np.flatnonzero(((values < columns.low) | (values > columns.high)).any(axis=0)):
            _LOGGER.warning(
                "Planned values of action %r are outside its range, %g to %g, so %s.",
                *(columns.names[index], columns.low[index], columns.high[index]),
                "the forecast extrapolates" if is_inferred else "they are clipped",
            )

        def clip_leaf(leaf: Space[Any], batch: np.ndarray) -> np.ndarray:
            return np.clip(batch, leaf.low, leaf.high) if isinstance(leaf, Box) else batch

        return actions if is_inferred else spaces.map_leaves(clip_leaf, self.run_spec.action_space, actions)

    def _validate_exogenous(self, exogenous: Any, horizon: int) -> np.ndarray:
        """Returns `exogenous` as [horizon, exogenous columns]."""
        columns = self._sampler.columns
        indices = self._sampler.exogenous_indices
        names = [columns.names[index] for index in indices]
        if not names:
            raise UserError("exogenous was given, but the run was trained without exogenous columns.")
        space = Box(-np.inf, np.inf, (len(names),), np.float64)
        values = np.array(validate_sequence(space, exogenous, "exogenous", names))
        if len(values) != horizon:
            raise UserError(
                f"exogenous must have one row for each of the {horizon} actions, got {len(values)}."
            )
        is_category = (values % 1 == 0) & (values >= columns.low[indices]) & (values <= columns.high[indices])
        for step, index in np.argwhere(columns.is_discrete[indices] & ~is_category):
            raise UserError(
                f"exogenous[{step}] has {values[step, index]:g} in the discrete column {names[index]!r}, "
                f"whose values are {columns.low[indices[index]]:g} to {columns.high[indices[index]]:g}."
            )
        return values


def validate_sequence(space: Space[Any], values: Any, label: str, column_names: list[str]) -> list[Nest]:
    """Returns the validated values of `space` in the sequence `values`. A DataFrame is read by header."""
    if hasattr(values, "columns"):
        has_names = set(column_names) <= set(values.columns)
        if not has_names and not column_names[0].isdecimal():
            raise UserError(f"{label} must have the columns {column_names}, got {list(values.columns)}.")
        values = np.asarray(values[column_names] if has_names else values)
    if isinstance(values, Mapping | str) or not np.iterable(values):
        raise UserError(
            f"{label} must be a sequence with one value for each step, got {type(values).__name__}."
        )
    return [spaces.validate_value(space, value, f"{label}[{step}]") for step, value in enumerate(values)]


def _validate_levels(quantiles: Any) -> tuple[float, ...]:
    levels = np.ravel(quantiles)
    if levels.dtype.kind != "f" or not np.all((levels > 0) & (levels < 1)):
        raise UserError(f"quantiles must be numbers between 0 and 1, exclusive, got {quantiles!r}.")
    return tuple(levels.tolist())
