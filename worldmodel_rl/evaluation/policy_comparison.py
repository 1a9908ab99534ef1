"""Estimates whether the learned policy is better than the baseline, without taking a real step."""

import dataclasses
import math
from typing import NamedTuple

import numpy as np
import tensorflow as tf
from scipy import stats

from worldmodel_rl.config.reward_function import RewardFunction
from worldmodel_rl.core import nests, random
from worldmodel_rl.core.nests import Nest
from worldmodel_rl.models.arx import subsample_evenly
from worldmodel_rl.models.experience import Experience
from worldmodel_rl.models.world_model import WorldModel
from worldmodel_rl.policies.host_controller import HostController
from worldmodel_rl.replay.buffer import NO_INDEX, ReplayBuffer
from worldmodel_rl.runs.bundles import PolicyBundle

_CONFIDENCE = 0.9
_WINDOW_COUNT = 32
_DEFAULT_HORIZON = 192
_MAX_HORIZON = 1000
_MIN_WINDOW_COUNT = 3
_MIN_WINDOW_FRACTION = 0.25


@dataclasses.dataclass(frozen=True)
class PolicyComparison:
    """The estimated returns over `horizon` steps, from the start states and exogenous values of real steps.

    Attributes:
        baseline_return: Of `baseline_policy` in the simulator, or else the logged return.
        policy_return: Of the learned policy in the simulator.
        difference_interval: A 90% interval of the real `policy_return - baseline_return`, or None
            if the data or the model cannot support one.
        horizon: The number of steps that the returns cover.
        verdict: "better" or "worse" if the interval excludes 0, and otherwise "inconclusive".
    """

    baseline_return: float
    policy_return: float
    difference_interval: tuple[float, float] | None
    horizon: int
    verdict: str


class Windows(NamedTuple):
    """Stretches of real episodes that do not overlap.

    Attributes:
        rows: [horizon + 1, windows]: replay indices, `NO_INDEX` after the end of the episode.
        lengths: [windows]: the steps to simulate. A window in which the episode terminates counts in full.
    """

    rows: np.ndarray
    lengths: np.ndarray


class PolicyComparator:
    """Simulates the policy and the baseline on the same real windows and the same noise, in every member.

    Args:
        policy_bundle: The learned policy, which has a baseline network.
        model: The world model.
    """

    def __init__(self, policy_bundle: PolicyBundle, model: WorldModel) -> None:
        hparams = policy_bundle.run_spec.hparams
        self._policy = policy_bundle.policy
        self._model = model
        self._controller = None
        if hparams.baseline_policy is not None:
            self._controller = HostController(
                "baseline_policy", hparams.baseline_policy, model.encoder.actions.space
            )
        self._reward_function = (
            None if hparams.reward_function is None else RewardFunction(hparams.reward_function)
        )
        self._compiled_act = nests.make_tf_function(self._act, xla=False)
        self._compiled_step = nests.make_tf_function(self._step, xla=False)

    def compare(
        self, experience: Experience, episode_limit: int | None, rng: np.random.Generator
    ) -> PolicyComparison:
        """Compares the current policy with the baseline, over `episode_limit` steps if that is known."""
        replay = experience.replay
        windows = find_windows(replay, episode_limit, logged_only=self._controller is None)
        horizon = len(windows.rows) - 1
        seed = random.sample_seed(rng)
        # Windows are repeated to fill a batch of a fixed size, so that the graphs are traced once.
        repeats = np.arange(_WINDOW_COUNT) % len(windows.lengths)
        columns = np.tile(repeats, self._model.members)
        batch = Windows(windows.rows[:, columns], windows.lengths[columns])

        def simulate(is_baseline: bool) -> np.ndarray:
            returns = self._simulate(experience, batch, is_baseline, seed).reshape(self._model.members, -1)
            return np.stack([np.bincount(repeats, member) / np.bincount(repeats) for member in returns])

        weights = windows.lengths / horizon
        policy_returns = simulate(is_baseline=False)
        baselines = [simulate(is_baseline=True)]
        if self._controller is None:
            # The clone is not the logged controller, and the model is not the plant. The interval covers the
            # comparison with both: against the clone, the model's bias cancels; the log has no cloning error.
            rewards = np.where(windows.rows[1:] == NO_INDEX, 0, replay["reward"][windows.rows[1:]])
            baselines.insert(0, rewards.sum(axis=0, dtype=np.float64)[None])
        interval = None
        if self._model.members > 1 and len(weights) >= _MIN_WINDOW_COUNT:
            bounds = [estimate_interval(policy_returns - baseline, weights) for baseline in baselines]
            interval = (min(low for low, _ in bounds), max(high for _, high in bounds))
        verdict = "inconclusive"
        if interval and (interval[0] > 0 or interval[1] < 0):
            verdict = "better" if interval[0] > 0 else "worse"
        baseline_return, policy_return = (
            float(returns.mean() / weights.mean()) for returns in (baselines[0], policy_returns)
        )
        return PolicyComparison(baseline_return, policy_return, interval, horizon, verdict)

    def _simulate(
        self, experience: Experience, windows: Windows, is_baseline: bool, seed: random.Seed
    ) -> np.ndarray:
        """Returns the return [batch] of each of `windows`."""
        batch_size = len(windows.lengths)
        state = experience.get_states(windows.rows[0])
        observations = nests.to_numpy(self._model.decode(state))
        policy_state = self._policy.initial_state(batch_size)
        is_running = np.ones(batch_size, bool)
        returns = np.zeros(batch_size)
        for t, rows in enumerate(windows.rows[1:]):
            if is_baseline and self._controller:
                actions = self._controller.select_actions(observations, np.full(batch_size, t == 0))
            else:
                policy_state, actions = self._compiled_act(policy_state, state, tf.constant(is_baseline))
            real_state = experience.get_states(np.maximum(rows, 0))
            state, policy_state, outputs = self._compiled_step(
                state, policy_state, actions, real_state, rows != NO_INDEX, seed, tf.constant(t)
            )
            next_observations, rewards, terminated = nests.to_numpy(outputs)
            if self._reward_function:
                rewards = self._reward_function.compute_rewards(
                    observations, nests.to_numpy(actions), nests.to_numpy(next_observations), batch_size
                )
            returns += np.where(is_running, rewards, 0)
            is_running &= ~terminated & (t + 1 < windows.lengths)
            observations = next_observations
            if not is_running.any():
                break
        return returns

    def _act(self, policy_state: Nest, state: Nest, is_baseline: tf.Tensor) -> tuple[Nest, Nest]:
        assert self._policy.baseline
        features = self._model.encoder.features(state)
        distribution, _, policy_state = self._policy(features, policy_state)
        baseline = self._policy.baseline.get_distribution(features)
        mask = tf.fill(features.shape[:1], is_baseline)
        raw_action = nests.where(mask, baseline.mode(), distribution.mode())
        return policy_state, self._model.encoder.actions.to_action(raw_action)

    def _step(
        self,
        state: Nest,
        policy_state: Nest,
        actions: Nest,
        real_state: Nest,
        has_real_state: tf.Tensor,
        seed: random.Seed,
        t: tf.Tensor,
    ) -> tuple[Nest, Nest, Nest]:
        state = nests.where(
            has_real_state, self._model.encoder.condition_on_exogenous(state, real_state), state
        )
        prediction = self._model.predict(state, actions, random.fold_in(seed, t))
        policy_state = self._policy.record_transition(policy_state, actions, prediction.reward)
        outputs = (self._model.decode(prediction.state), prediction.reward, prediction.terminated)
        return prediction.state, policy_state, outputs


def find_windows(replay: ReplayBuffer, episode_limit: int | None, *, logged_only: bool) -> Windows:
    """Cuts the episodes of `replay` into at most `_WINDOW_COUNT` windows of one episode's length."""
    starts = np.flatnonzero(
        replay["first"] & (replay["next"] != NO_INDEX) & ((replay["env"] < 0) | (not logged_only))
    )
    default_horizon = _MAX_HORIZON if replay["terminated"].any() else _DEFAULT_HORIZON
    horizon = min(episode_limit or default_horizon, _MAX_HORIZON)
    starts = subsample_evenly(starts, _MAX_HORIZON)
    all_starts = []
    while len(starts):
        all_starts.append(starts)
        ends = replay.get_sequence_indices(starts, horizon + 2)
        starts = ends[-2][ends[-1] != NO_INDEX]
    rows = replay.get_sequence_indices(
        subsample_evenly(np.sort(np.concatenate(all_starts)), _MAX_HORIZON), horizon + 1
    )
    lengths = np.count_nonzero(rows[1:] != NO_INDEX, axis=0)
    lengths[replay["terminated"][rows.max(axis=0)]] = horizon
    kept = subsample_evenly(np.flatnonzero(lengths >= _MIN_WINDOW_FRACTION * lengths.max()), _WINDOW_COUNT)
    return Windows(rows[: lengths.max() + 1, kept], lengths[kept])


def estimate_interval(differences: np.ndarray, weights: np.ndarray) -> tuple[float, float]:
    """Returns an interval of the mean difference per unit of weight, from `differences` [members, windows].

    The real system counts as one more member, so the members' disagreement does not average out. The sampling
    error of the windows does.
    """
    member_count, window_count = differences.shape
    by_member = differences.sum(axis=1) / weights.sum()
    mean = float(by_member.mean())
    residuals = (differences.mean(axis=0) - mean * weights) / weights.mean()
    probability = (1 + _CONFIDENCE) / 2
    model_error = stats.t.ppf(probability, member_count - 1) * by_member.std(ddof=1)
    sampling_error = stats.t.ppf(probability, window_count - 1) * residuals.std(ddof=1)
    radius = math.hypot(
        model_error * math.sqrt(1 + 1 / member_count), sampling_error / math.sqrt(window_count)
    )
    return mean - radius, mean + radius
