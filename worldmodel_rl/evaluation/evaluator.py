"""Evaluates a policy on complete episodes, with the env's unmodified rewards. No learner sees these steps."""

import dataclasses
import math
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from worldmodel_rl.config.evaluation_request import EvaluationRequest
from worldmodel_rl.core.errors import UserError
from worldmodel_rl.core.formatting import format_count
from worldmodel_rl.core.random import sample_seed
from worldmodel_rl.envs.batched.batch_env import BatchEnv
from worldmodel_rl.envs.batched.host_actions import SelectActionOnHost
from worldmodel_rl.envs.batched.recording import RecordToReplay
from worldmodel_rl.envs.batched.wrappers import TimeLimit, TransformObservation
from worldmodel_rl.envs.gym.types import Env
from worldmodel_rl.evaluation.constraint_enforcement import EnforceConstraints
from worldmodel_rl.evaluation.real_env_stack import build_real_env_stack
from worldmodel_rl.evaluation.result import Evaluation
from worldmodel_rl.policies.actor import Actor
from worldmodel_rl.policies.exploration import EZGreedy
from worldmodel_rl.policies.host_controller import HostController
from worldmodel_rl.replay.buffer import ReplayBuffer
from worldmodel_rl.rollout.collector import Collector
from worldmodel_rl.rollout.episodes import split_episodes_across_envs
from worldmodel_rl.runs.bundles import ModelBundle, PolicyBundle
from worldmodel_rl.runs.env_factory import BorrowedEnv, EnvFactory, make_envs
from worldmodel_rl.runs.run_spec import RunSpec
from worldmodel_rl.runs.statistics import make_statistics
from worldmodel_rl.runs.time_limits import compute_default_limit
from worldmodel_rl.stats.event_log import EventLog
from worldmodel_rl.stats.step_statistics import CUT_EPISODES_KEY

_MAX_SIMULATED_ENVS = 256
_MAX_COMPUTE_HEAVY_ENVS = 16
_STEP_CHUNK_SIZE = 256


class Evaluator:
    """Runs a policy, a planner or random actions in envs that it creates and owns.

    Args:
        policy_bundle: The policy, which is also the planner's prior.
        env_factory: Creates the real env. It is None if the settings name the env.
        request: Selects the actor and the env. The default is the policy in the real env.
        model_bundle: The world model, required for the planner and for simulated episodes. It enforces
            the run's constraints on the policy and the planner.
        replay: Receives every step.
        event_log: Receives every event.
    """

    def __init__(
        self,
        policy_bundle: PolicyBundle,
        env_factory: EnvFactory | None,
        request: EvaluationRequest | None = None,
        model_bundle: ModelBundle | None = None,
        replay: ReplayBuffer | None = None,
        event_log: EventLog | None = None,
    ) -> None:
        run_spec = policy_bundle.run_spec
        self.policy_bundle = policy_bundle
        self.replay = replay
        self._request = request or EvaluationRequest()
        self._hparams = run_spec.hparams
        self._acting_bundle = policy_bundle
        if model_bundle and self._request.uses_policy:
            self._acting_bundle = dataclasses.replace(policy_bundle, model=model_bundle.model)
        self._episode_limit = get_eval_episode_limit(run_spec)
        self._statistics = make_statistics(run_spec, "eval", self._episode_limit, event_log)
        self._is_simulated = self._request.mode == "agent_simulated"
        self._uses_planner = self._request.agent == "planner"
        self._compile_actor = not (
            model_bundle and self._uses_planner and model_bundle.model.is_compute_heavy
        )
        self._gym_envs: list[Env] = []
        self._before_step: Callable[..., list[Any]] = lambda observation, policy_step: []
        self._collectors: dict[int, Collector] = {}  # By `max_episodes`.
        self._active_collector: Collector | None = None
        try:
            if model_bundle and self._is_simulated:
                self._env = self._build_simulated_env(model_bundle)
            else:
                self._env = self._build_real_env(env_factory)
            if self._request.agent_name == "controller":
                controller = HostController("agent", self._request.agent, run_spec.action_space)
                self._env = SelectActionOnHost(
                    self._env,
                    lambda observations, _, is_first: controller.select_actions(observations, is_first),
                )
            self._actor = self._build_actor(model_bundle)
        except BaseException:
            self.close()
            raise

    def run_episodes(
        self, temperature: float, rng: np.random.Generator, num_episodes: int | None = None
    ) -> Evaluation:
        """Runs `num_episodes` new episodes (default: `eval_batch_size`) at the sampling `temperature`."""
        num_episodes = num_episodes or self._hparams.eval_batch_size
        collector = self._activate_collector(num_episodes)
        start_time = time.perf_counter()
        self._statistics.remaining_episodes = split_episodes_across_envs(
            num_episodes, self._env.batch_size
        ).tolist()
        returns, step_count = collector.evaluate(sample_seed(rng), num_episodes, temperature)
        self._active_collector = None
        self._statistics.remaining_episodes = None
        return self._make_evaluation(temperature, returns, step_count, start_time)

    def run_steps(self, temperature: float, rng: np.random.Generator, num_steps: int) -> Evaluation:
        """Takes `num_steps` steps over all envs, continuing the episodes of a preceding `run_steps` call.

        The result holds the returns of the episodes that end during this call.
        """
        env_count = self._env.batch_size
        if num_steps % env_count:
            raise UserError(f"steps={num_steps} must be a multiple of the number of envs, {env_count}.")
        collector = self._activate_collector(_STEP_CHUNK_SIZE * env_count)
        start_time = time.perf_counter()
        returns = []
        for remaining_length in range(num_steps // env_count, 0, -_STEP_CHUNK_SIZE):
            collector.collect(sample_seed(rng), min(remaining_length, _STEP_CHUNK_SIZE), temperature)
            returns += collector.get_episode_returns()
        return self._make_evaluation(temperature, returns, num_steps, start_time)

    def close(self) -> None:
        """Closes the real envs."""
        for env in self._gym_envs:
            env.close()

    def _make_evaluation(
        self, temperature: float, returns: list[float], step_count: int, start_time: float
    ) -> Evaluation:
        seconds = time.perf_counter() - start_time
        statistics = {} if self._is_simulated else self._statistics.pop_metrics()
        return Evaluation(
            temperature,
            returns,
            step_count,
            seconds,
            self._is_simulated,
            statistics=statistics,
            step_limit=self._episode_limit,
            cut_episodes=int(statistics.get(CUT_EPISODES_KEY, 0)),
        )

    def _activate_collector(self, max_episodes: int) -> Collector:
        """Returns the collector for `max_episodes`, and resets it unless it can continue its episodes."""
        if max_episodes not in self._collectors:
            self._collectors[max_episodes] = Collector(
                self._env,
                self._actor,
                max_episodes=max_episodes,
                compile_actor=self._compile_actor,
                before_step=self._before_step,
            )
        collector = self._collectors[max_episodes]
        if collector is not self._active_collector:
            collector.reset_episodes()
        self._active_collector = collector
        return collector

    def _build_actor(self, model_bundle: ModelBundle | None) -> Actor:
        encoder = self.policy_bundle.encoder
        policy = self.policy_bundle.policy
        if model_bundle and self._uses_planner:
            return self.policy_bundle.make_planner(model_bundle, self._env.batch_size)
        if self._request.agent == "random":
            return EZGreedy(policy, encoder.actions, 1, self._env.batch_size)
        return policy

    def _build_real_env(self, env_factory: EnvFactory | None) -> BatchEnv:
        hparams = self._hparams
        env_count = min(hparams.real_batch_size or 1, hparams.eval_batch_size)
        if isinstance(env_factory, BorrowedEnv):
            env_count = 1
        self._gym_envs = make_envs(hparams, env_factory, env_count, evaluation=True)
        env_stack = build_real_env_stack(
            [self.policy_bundle.prepare_env(env) for env in self._gym_envs],
            self._acting_bundle,
            self._statistics,
            max_episode_steps=self._episode_limit,
            replay=self.replay,
            observe_states=self._uses_planner,
        )
        if self._request.agent == "policy":
            self._before_step = env_stack.emit_policy_events
        return env_stack.env

    def _build_simulated_env(self, model_bundle: ModelBundle) -> BatchEnv:
        model = model_bundle.model
        max_env_count = _MAX_COMPUTE_HEAVY_ENVS if model.is_compute_heavy else _MAX_SIMULATED_ENVS
        simulator = model_bundle.make_simulator(min(self._hparams.eval_batch_size, max_env_count))
        # The model does not predict truncation, so a simulated episode might never end without a limit.
        limits = (self._episode_limit, self.policy_bundle.run_spec.episode_limit)
        self._episode_limit = min(filter(None, limits), default=compute_default_limit(0))
        env: BatchEnv = TimeLimit(simulator, self._episode_limit)
        if self.replay is not None:
            env = RecordToReplay(env, self.replay, preprocess=model.decode)
        if self.policy_bundle.run_spec.constraints:
            env = EnforceConstraints(env, self._acting_bundle, env.observe)
        return env if self._uses_planner else TransformObservation(env, self.policy_bundle.encoder.features)


def get_eval_episode_limit(run_spec: RunSpec) -> int | None:
    """Returns the number of steps at which an evaluation episode is truncated, or None for no limit."""
    requested_limit = run_spec.hparams.eval_rl_env_max_episode_steps
    if requested_limit is not None:
        return requested_limit if requested_limit > 0 else None
    # An env applies its own time limit, so an inferred one could only cut episodes that the env continues.
    # The episodes of a log, however, may have been truncated by the program that recorded it.
    if run_spec.episode_limit and (run_spec.logged_steps or not run_spec.is_limit_inferred):
        return run_spec.episode_limit
    return compute_default_limit(run_spec.longest_episode)


def count_final_episodes(run_spec: RunSpec) -> int:
    """Returns `eval_batch_size`, reduced to fit `eval_budget_share` with episodes like the longest so far."""
    hparams = run_spec.hparams
    if not (hparams.eval_budget_share and run_spec.longest_episode):
        return hparams.eval_batch_size
    step_budget = hparams.eval_budget_share * (hparams.num_real_env_frames or run_spec.logged_steps)
    length = min(run_spec.longest_episode, get_eval_episode_limit(run_spec) or math.inf)
    return min(hparams.eval_batch_size, max(1, int(step_budget / length / len(hparams.eval_sampling_temps))))


def describe_evaluation_cost(run_spec: RunSpec) -> str:
    """Returns a sentence that states how many real steps evaluation will take outside the budget."""
    hparams = run_spec.hparams
    if not hparams.eval_batch_size:
        return "Evaluation is disabled, so it takes no real steps outside the budget."
    interim_count = (hparams.epochs or 0) // hparams.eval_every_epochs if hparams.eval_every_epochs else 0
    episode_count = count_final_episodes(run_spec) * len(hparams.eval_sampling_temps)
    episode_count += hparams.eval_batch_size * interim_count
    limit = get_eval_episode_limit(run_spec)
    length = f"at most {limit:,} steps each" if limit else "unlimited length"
    if hparams.eval_rl_env_max_episode_steps is None and not run_spec.episode_limit:
        length += " (or twice the longest training episode)"
    episodes = format_count(episode_count, "episode")
    if hparams.eval_budget_share:
        episodes = f"at most {episodes}"
    return f"Evaluation takes real steps outside the budget: {episodes} of {length}."
