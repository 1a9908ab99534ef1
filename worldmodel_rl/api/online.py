"""`OnlineLearner`: learns while a plant calls the program for each action."""

import contextlib
import copy
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import Space

from worldmodel_rl.config import specs
from worldmodel_rl.config.hparam_sets import SetSource, load_set
from worldmodel_rl.config.reward_function import RewardFunction
from worldmodel_rl.core import nests, spaces
from worldmodel_rl.core.errors import UserError
from worldmodel_rl.core.files import PathLike
from worldmodel_rl.core.random import make_host_generator
from worldmodel_rl.datasets.labeling import label_rewards
from worldmodel_rl.datasets.sources import DataSource, load_dataset
from worldmodel_rl.deploy.agent_state import REWARD_SPACE, select_temperature
from worldmodel_rl.deploy.model_control import validate_future_exogenous
from worldmodel_rl.envs.gym import action_masks
from worldmodel_rl.policies.baseline_supervisor import BaselineSupervisor
from worldmodel_rl.runs import integrity
from worldmodel_rl.runs.directory import RunDirectory
from worldmodel_rl.stats.console import Console
from worldmodel_rl.stats.writers import Writer
from worldmodel_rl.training.epoch_logger import WRITERS_MODULE
from worldmodel_rl.training.online.live_policy import LivePolicy
from worldmodel_rl.training.online.policy_snapshot import PolicyInput, PolicyOutput, PolicySession
from worldmodel_rl.training.online.process import BackgroundTrainingError, TrainingProcess, serialize_run
from worldmodel_rl.training.online.settings import resolve_online_run
from worldmodel_rl.training.online.step_writer import StepWriter


class OnlineLearner:
    """Selects actions and stores every step, while a subprocess trains on the stored steps.

    It needs no budget and no resets. Creating it again on the same directory resumes the run, also after a
    crash. As a context manager, it calls `close` on exit. Call its methods from one thread at a time.

    Args:
        output_dir: A new or empty directory, or one that contains a run with the same settings.
        observation_space: The space of the observations that `act` accepts.
        action_space: The space of the actions that `act` returns.
        hparams_set: As for `train`.
        data: Logged steps to train on first, as for `train`.
        columns: The roles of the columns of `data`, as for `train`.
        **hparams: The settings of `train`, except those of the budget, the real env and its evaluation.

    Attributes:
        directory: The absolute path of the run directory.
        observation_space: The space of the observations that `act` accepts.
        action_space: The space of the actions that `act` returns.
        intervened: Whether the last call of `act` replaced an action that could violate the constraints.

    Raises:
        UserError: If a space or a setting is invalid, unsupported or differs from the stored run's; if
            `output_dir` is locked or has other content; or if the subprocess cannot restore the run.
    """

    def __init__(
        self,
        output_dir: PathLike,
        observation_space: Space[Any],
        action_space: Space[Any],
        hparams_set: SetSource = None,
        *,
        data: DataSource | None = None,
        columns: Mapping[str, Any] | None = None,
        **hparams: Any,
    ) -> None:
        directory = RunDirectory(output_dir)
        dataset = load_dataset(data, columns)
        reward_spec = load_set(hparams_set, hparams).reward_function
        self._reward_function = None if reward_spec is None else RewardFunction(reward_spec)
        if dataset and self._reward_function:
            dataset = label_rewards(dataset, self._reward_function)
        run = resolve_online_run(directory, observation_space, action_space, hparams_set, hparams, dataset)
        run_spec = run.run_spec
        self.directory = directory.path
        self.observation_space = run_spec.observation_space
        self.action_space = run_spec.action_space
        self.intervened = False
        self._run_spec = run_spec
        self._hparams = settings = run_spec.hparams
        for spec in specs.to_list(settings.writers):
            specs.validate_spec("writers", spec, Writer, WRITERS_MODULE)
        for note in dataset.notes if dataset else ():
            Console().print_line(note)
        pickled_run = serialize_run(run)
        self._is_episode_start = True
        self._last_observation: Any = None
        self._last_action = spaces.map_leaves(
            lambda leaf: np.zeros(leaf.shape, leaf.dtype), self.action_space
        )
        self._lives: Any = None
        self._is_failure_reported = False
        self._is_closed = False
        integrity.check_step_log_exists(directory.data_directory)
        with contextlib.ExitStack() as stack:
            stack.enter_context(directory.acquire(run_spec, further=True))
            self._writer = stack.enter_context(contextlib.closing(StepWriter(directory, run_spec, dataset)))
            # The log's size in the seed prevents a resumed run from repeating its random numbers.
            self._rng = make_host_generator(settings.seed, "online", self._writer.log_size)
            self._supervisor = None
            if settings.baseline_policy is not None:
                self._supervisor = BaselineSupervisor(settings, self.action_space, self._rng)
            self._policy = stack.enter_context(contextlib.closing(LivePolicy()))
            self._training = TrainingProcess(pickled_run, self._policy.load_policy)
            stack.callback(self._training.close)
            self._training.wait_for_policy()
            self._raise_new_failure()
            self._resources = stack.pop_all()

    @property
    def real_steps(self) -> int:
        """The number of real steps that the run has stored, including those before a restart."""
        return self._writer.real_steps

    def reset(self) -> None:
        """Makes the next call of `act` start a new episode, such as after a gap in the observations."""
        self._is_episode_start = True

    def act(
        self,
        observation: Any,
        reward: float | None = None,
        deterministic: bool | None = None,
        *,
        temperature: float | None = None,
        terminated: bool = False,
        truncated: bool = False,
        info: Mapping[str, Any] | None = None,
        last_action: Any = None,
        actor: str | None = None,
        exogenous: Any = None,
    ) -> Any:
        """Stores the step that led to `observation`, and returns the next action at once.

        Args:
            observation: The latest observation.
            reward: The reward of the step that led to `observation`. It is required, except at the start of
                an episode or with a `reward_function`.
            deterministic: True for the most likely action, and False for a sample at temperature 1.
            temperature: The sampling temperature. With this or `deterministic`, no exploration is added.
            terminated: Whether `observation` is a terminal state. If so, the next call starts an episode.
            truncated: Whether the episode is cut off at `observation`. If so, the next call starts one.
            info: A dict that may supply an "action_mask" and the number of "lives".
            last_action: The action that led to `observation`, if it differs from the one returned last.
            actor: Must be None, because PettingZoo envs are not supported.
            exogenous: [steps, exogenous columns]: known values of the next observations, for the constraints.

        Returns:
            An action in `action_space`.

        Raises:
            UserError: If an argument is invalid, in which case nothing is stored. Also once if training has
                failed: the step is then stored, and later calls start a new episode with the last policy.
        """
        self._check_is_open()
        if actor is not None:
            raise UserError(f"OnlineLearner does not support PettingZoo envs, got actor={actor!r}.")
        info = info or {}
        if spaces.ACTION_MASK in info:
            observation = action_masks.add_action_mask(info, observation, self.observation_space)
        observation = _copy_value(self.observation_space, observation, "The observation")
        if last_action is None:
            last_action = self._last_action
        else:
            last_action = _copy_value(self.action_space, last_action, "The last action")
        if exogenous is not None:
            exogenous = validate_future_exogenous(self._run_spec, exogenous)
        step = PolicyInput(
            spaces.flatten_value(self.observation_space, observation),
            spaces.flatten_value(self.action_space, last_action),
            self._resolve_reward(reward, last_action, observation),
            self._is_episode_start,
            self._select_temperature(deterministic, temperature),
            int(self._rng.integers(2**53)),
        )
        # If the rest raises, the action that the plant takes next is unknown, so the episode cannot continue.
        self._is_episode_start = True
        explores = deterministic is None and temperature is None
        with self._policy.run_step(step) as (session, output):
            self._store_step(step, output, terminated, truncated, info.get("lives"))
            self._raise_new_failure()
            action = self._select_action(session, output, observation, step.is_first, explores)
            action = self._enforce_constraints(session, action, exogenous)
        action = self._enforce_info_mask(action, info)
        self._last_observation = observation
        self._last_action = copy.deepcopy(action)
        self._is_episode_start = bool(terminated or truncated)
        return action

    def wait_for_training(self, timeout: float | None = None) -> bool:
        """Waits until no epoch is running or due. A simulated plant can use it to avoid outpacing training.

        Args:
            timeout: The maximum wait in seconds, or None for no limit.

        Returns:
            False if `timeout` expired, and otherwise True.

        Raises:
            UserError: If training has failed and no earlier call has reported it.
        """
        self._check_is_open()
        is_idle = self._training.wait_until_idle(self._writer.log_size, timeout)
        self._raise_new_failure()
        return is_idle

    def close(self) -> None:
        """Trains on the remaining steps, and writes the results and the report. It takes no real steps.

        Raises:
            UserError: If training has failed and no earlier call has reported it.
        """
        if self._is_closed:
            return
        self._is_closed = True
        with self._resources:
            self._training.finish()
        self._raise_new_failure()

    def __enter__(self) -> OnlineLearner:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _check_is_open(self) -> None:
        if self._is_closed:
            raise UserError(f"This OnlineLearner is closed. To resume, create another on {self.directory}.")

    def _raise_new_failure(self) -> None:
        failure = self._training.failure
        if failure and not self._is_failure_reported:
            self._is_failure_reported = True
            error = BackgroundTrainingError(
                f"Background training failed: {failure.description.rstrip('.')}. All {self.real_steps:,} "
                f"real steps are stored. To resume, create another OnlineLearner on {self.directory}."
            )
            if failure.traceback:
                error.add_note(f"In the background:\n{failure.traceback}")
            raise error

    def _resolve_reward(self, reward: float | None, last_action: Any, observation: Any) -> float:
        if reward is not None:
            return float(spaces.validate_value(REWARD_SPACE, reward, "The reward"))
        if self._is_episode_start:
            return 0.0
        if not self._reward_function:
            raise UserError(
                "The step cannot be stored without its reward. Call act(observation, reward), pass a "
                "reward_function, or call reset() first if this observation starts an episode."
            )
        batches = [nests.stack([value]) for value in (self._last_observation, last_action, observation)]
        return float(self._reward_function.compute_rewards(batches[0], batches[1], batches[2], 1)[0])

    def _select_temperature(self, deterministic: bool | None, temperature: float | None) -> float:
        # As in `train`, the excitation is the only exploration of a run with a baseline.
        default = 0.0 if self._supervisor else self._hparams.real_sampling_temp
        return select_temperature(deterministic, temperature, default)

    def _store_step(
        self, step: PolicyInput, output: PolicyOutput, terminated: bool, truncated: bool, lives: Any
    ) -> None:
        if step.is_first:
            self._writer.append_row(output.stored_observation, None)
        else:
            self._writer.append_row(
                output.stored_observation,
                step.last_action,
                intervened=self.intervened,
                reward=step.reward,
                terminated=bool(terminated),
                truncated=bool(truncated),
                life_lost=self._lives is not None and lives is not None and lives < self._lives,
            )
        self._lives = lives

    def _select_action(
        self, session: PolicySession, output: PolicyOutput, observation: Any, is_first: bool, explores: bool
    ) -> Any:
        space = self.action_space
        if not (supervisor := self._supervisor):
            return spaces.unflatten_value(
                space, output.exploratory_action if explores else output.policy_action
            )
        supervisor.is_policy_in_control = session.snapshot.is_policy_in_control
        supervisor.excitation = session.snapshot.excitation if explores else 0.0
        policy_action = spaces.unflatten_value(space, output.policy_action)
        action = supervisor.select_action(0, copy.deepcopy(observation), policy_action, is_first)
        return nests.index(action, ())

    def _enforce_constraints(self, session: PolicySession, action: Any, exogenous: np.ndarray | None) -> Any:
        space = self.action_space
        baseline = nests.index(self._supervisor.get_baseline_actions(), 0) if self._supervisor else action
        leaves, self.intervened = session.filter_action(
            spaces.flatten_value(space, action),
            spaces.flatten_value(space, baseline),
            exogenous,
            int(self._rng.integers(2**63)),
        )
        return spaces.unflatten_value(space, leaves)

    def _enforce_info_mask(self, action: Any, info: Mapping[str, Any]) -> Any:
        if self._hparams.action_masks is None and spaces.ACTION_MASK in info:
            mask = action_masks.parse_action_mask(info[spaces.ACTION_MASK], self.action_space)
            if mask is not None:
                return action_masks.replace_masked_action(self.action_space, action, mask, self._rng)
        return action


def _copy_value(space: Space[Any], value: Any, name: str) -> Any:
    """Validates `value` and copies it, because a plant may reuse its arrays. Scalars become NumPy scalars."""
    return nests.index(nests.to_numpy(spaces.validate_value(space, value, name)), ())
