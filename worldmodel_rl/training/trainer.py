"""The training loop: collect steps, fit the encoder, train the model and the policy, evaluate, commit."""

import contextlib
import dataclasses
import math
import time
from collections.abc import Sequence
from typing import Any

import numpy as np

from worldmodel_rl.core.errors import DivergedError, UserError
from worldmodel_rl.core.formatting import format_count
from worldmodel_rl.core.random import make_host_generator
from worldmodel_rl.datasets.dataset import Dataset
from worldmodel_rl.envs.gym.types import Env
from worldmodel_rl.envs.gym.wrapper_state import WrapperStateTracker, restore_wrapper_state
from worldmodel_rl.evaluation.evaluator import Evaluator
from worldmodel_rl.models.encoder import Encoder
from worldmodel_rl.replay.buffer import ReplayBuffer
from worldmodel_rl.replay.screening import ReadingScreen
from worldmodel_rl.report.env_diagnostics import diagnose_suspect_steps
from worldmodel_rl.runs.builders import make_encoder, make_larger_encoder, make_policy
from worldmodel_rl.runs.bundles import ModelBundle, PolicyBundle
from worldmodel_rl.runs.checkpoints import CheckpointManager
from worldmodel_rl.runs.directory import RunDirectory
from worldmodel_rl.runs.env_factory import EnvFactory, get_callback_shapes
from worldmodel_rl.runs.integrity import account_for_lost_steps
from worldmodel_rl.runs.run_spec import RunSpec
from worldmodel_rl.runs.schedule import compute_epoch_end_steps
from worldmodel_rl.runs.weights import load_weights
from worldmodel_rl.runs.wrapper_states import load_latest_wrapper_state, save_wrapper_state
from worldmodel_rl.stats.console import Console
from worldmodel_rl.stats.metrics import Metrics, add_prefix, record_duration
from worldmodel_rl.training.coordinator import ChiefCoordinator
from worldmodel_rl.training.dataset_loader import DatasetLoader
from worldmodel_rl.training.episode_metrics import compute_callback_metrics, compute_episode_metrics
from worldmodel_rl.training.epoch_logger import EpochLogger
from worldmodel_rl.training.model_based_phase import EpochContext, ModelBasedPhase
from worldmodel_rl.training.observation_limits import RangeTracker
from worldmodel_rl.training.online.step_metrics import compute_stored_step_metrics
from worldmodel_rl.training.real_env_phase import RealEnvPhase
from worldmodel_rl.training.sample_rollouts import load_sample_rollouts, save_sample_rollouts
from worldmodel_rl.training.state import TrainingState
from worldmodel_rl.training.suspect_steps import summarize_suspect_steps

# The encoder is frozen after this fraction of the epochs, so that the policy converges on fixed features.
_MAX_ENCODER_FIT_PROGRESS = 0.7
# A larger encoder requires new networks, which could not converge if created after this fraction.
_MAX_ENCODER_GROWTH_PROGRESS = 0.3


class Trainer:
    """Owns a run's networks and counters, and restores them from its checkpoint if there is one.

    Each step is written to disk when it is taken, so the replay buffer is always complete. After a crash,
    the interrupted epoch resumes from its last checkpoint and takes only its remaining real steps.

    With `read_only_replay`, there are no envs: another process takes the real steps and writes the log.

    Attributes:
        replay: All real and logged steps of the run.
        state: The counters.
        model_based_phase: The world model and its training, or None in a model-free run.
    """

    def __init__(
        self,
        directory: RunDirectory,
        run_spec: RunSpec,
        envs: Sequence[Env],
        env_factory: EnvFactory | None,
        dataset: Dataset | None,
        coordinator: ChiefCoordinator,
        console: Console,
        *,
        read_only_replay: bool = False,
    ) -> None:
        start_times = _read_clocks()
        self._directory = directory
        self._run_spec = run_spec
        self._hparams = hparams = run_spec.hparams
        self._envs = envs
        self._env_factory = env_factory
        self._coordinator = coordinator
        self._console = console
        self._epoch_end_steps = compute_epoch_end_steps(run_spec)
        self._evaluator: Evaluator | None = None
        self._wrapper_tracker = WrapperStateTracker(envs[0]) if envs else None
        self._wrapper_state = load_latest_wrapper_state(directory.path)
        for env in envs:
            restore_wrapper_state(env, self._wrapper_state)
        self.state = TrainingState()
        self.replay = ReplayBuffer(
            directory.data_directory,
            run_spec.preprocessor.space,
            run_spec.action_space,
            get_callback_shapes(hparams),
            writable=not read_only_replay,
        )
        self._checkpoints = CheckpointManager(directory.path, hparams.checkpoint_seconds)
        # The encoder is part of the world model, so freezing the model also freezes the encoder.
        self._is_model_frozen = not (hparams.model_free or hparams.model.train_steps)
        self._range_tracker = RangeTracker(self.replay, run_spec)
        self._restore_networks()
        self._dataset_loader: DatasetLoader | None = None
        self._reconcile_replay(dataset)
        self._screen = ReadingScreen(self.replay)
        self._reported_columns: set[int | None] = set()
        self._screen_readings()
        self._needs_time_estimate = (
            self.model_based_phase is not None
            and self.model_based_phase.model.is_compute_heavy
            and coordinator.replicas.process_count == 1
        )
        self._clock_origin = start_times - self.state.seconds.numpy()

    @property
    def policy_bundle(self) -> PolicyBundle:
        """The current policy and encoder, with the world model if it has constraints to enforce."""
        replay = self.replay
        run_spec = self._run_spec.with_episode_lengths(replay.episodes, replay.max_current_episode_length)
        bundle = PolicyBundle(
            run_spec, self._encoder, self._policy, self._wrapper_state, self._range_tracker.ranges
        )
        if (phase := self.model_based_phase) and self._run_spec.constraints:
            return dataclasses.replace(bundle, model=phase.model, is_model_trained=phase.is_model_trained)
        return bundle

    @property
    def real_steps(self) -> int:
        """The number of real steps taken from the budget."""
        return self.replay.num_steps - self._run_spec.count_logged_steps(self.replay.num_steps)

    @property
    def can_evaluate(self) -> bool:
        """Whether there is a real env and `eval_batch_size` allows episodes outside the budget."""
        return bool(self._envs and self._hparams.eval_batch_size)

    @property
    def elapsed_seconds(self) -> tuple[float, float]:
        """The wall time and the CPU time of the run, including the processes that it was resumed from."""
        wall_seconds, cpu_seconds = (_read_clocks() - self._clock_origin).tolist()
        return wall_seconds, cpu_seconds

    @property
    def should_stop_early(self) -> bool:
        """Whether the real return has not improved for `patience` epochs of the current stage."""
        stages = self._run_spec.stages
        stage_epochs = int(self.state.epochs) - (stages[-1].epochs if stages else 0)
        return 0 < self._hparams.patience <= min(int(self.state.epochs_without_improvement), stage_epochs)

    def run_remaining_epochs(self) -> None:
        """Trains until the schedule ends or early stopping applies."""
        hparams = self._hparams
        assert hparams.epochs
        completed_epochs = int(self.state.epochs)
        if self.replay.num_steps:
            self._console.print_line(
                f"Resuming after epoch {completed_epochs} with {self.real_steps:,} stored real steps."
            )
        with contextlib.ExitStack() as stack:
            epoch_logger = EpochLogger(self._directory, hparams, completed_epochs, stack)
            total_steps = self._run_spec.logged_steps + hparams.num_real_env_frames
            self._console.start_progress(self.replay.num_steps, total_steps)
            stack.callback(self._console.stop_progress)
            stack.callback(self._close_evaluator)
            for _ in range(completed_epochs, hparams.epochs):
                if self.should_stop_early:
                    epoch_count = format_count(hparams.patience, "epoch")
                    self._console.print_line(
                        f"Stopping early: the real return has not improved for {epoch_count}."
                    )
                    break
                self._console.print_epoch_summary(self.run_epoch(epoch_logger), hparams.epochs)

    def set_schedule(self, run_spec: RunSpec) -> None:
        """Adopts `run_spec`, which differs only in the budget and in the epochs that are not completed."""
        self._run_spec = run_spec
        self._hparams = run_spec.hparams
        self._epoch_end_steps = compute_epoch_end_steps(run_spec)

    def run_epoch(self, epoch_logger: EpochLogger, progress: float | None = None) -> Metrics:
        """Runs and commits the next epoch, and returns its metrics.

        `progress` drives the schedules. By default it is the completed fraction of the epochs.
        """
        hparams = self._hparams
        epoch_index = int(self.state.epochs)
        epoch = epoch_index + 1
        if progress is None:
            progress = epoch_index / len(self._epoch_end_steps)
        # The step count in the seed prevents a resumed epoch from repeating its earlier episodes.
        rng = make_host_generator(hparams.seed, "epoch", epoch_index, self.replay.num_steps)

        with epoch_logger.profile_epoch(epoch):
            # 1. Collect real or logged steps. A model-free learner trains on them as they arrive.
            metrics = self._collect_epoch_steps(epoch_index, rng)
            self._save_wrapper_state(epoch)

            # 2. Fit the encoder.
            with record_duration(metrics, "encoder"):
                encoder_changed = not self._is_model_frozen and self._fit_encoder(progress)
            if encoder_changed and self._real_env_phase:
                self._real_env_phase.reencode_replay()

            # 3 and 4. Train the model, then the policy in it (concurrently, with `overlap_training`).
            if phase := self.model_based_phase:
                self._start_next_collection(epoch_index, metrics)
                self._print_time_estimate(phase, epoch_index)
                context = EpochContext(int(self.state.replay_size), encoder_changed, progress)
                bundle = PolicyBundle(self._run_spec, self._encoder, self._policy)
                with self._coordinator.distribute_epoch(bundle, phase, context, rng) as shared_rng:
                    metrics |= phase.train_epoch(
                        context, shared_rng, self._save_checkpoint_if_due, lambda: self._checkpoints.is_due
                    )
            _check_losses_are_finite(metrics)
            metrics = self._compute_totals(epoch, metrics) | metrics

        # 5. Evaluate.
        if self.can_evaluate and hparams.eval_every_epochs and epoch % hparams.eval_every_epochs == 0:
            metrics |= self._evaluate_policy(epoch)

        # 6. Commit. The checkpoint is the commit point: a resumed run overwrites what was written before
        # it, and never repeats what follows it, so a user's writer receives an epoch at most once.
        self.state.record_epoch(metrics, self.replay)
        epoch_logger.append_metrics(metrics)
        self._range_tracker.update_ranges()
        if self._run_spec.has_rewards:
            self.policy_bundle.save(self._directory.path, epoch)
        if not self._is_model_frozen and (model_bundle := self.make_model_bundle()):
            model_bundle.save(self._directory.path)
        self._save_checkpoint()
        epoch_logger.update_best_epoch()
        epoch_logger.save_video_if_due(epoch, self._run_spec, self.replay)
        epoch_logger.call_writers(metrics)
        return metrics

    def make_model_bundle(self) -> ModelBundle | None:
        """Returns the current world model with newly sampled start states, or None in a model-free run."""
        if not self.model_based_phase:
            return None
        rng = make_host_generator(self._hparams.seed, "starts")
        start_states = self.model_based_phase.sample_start_states(rng)
        return ModelBundle(self.policy_bundle.run_spec, self.model_based_phase.model, start_states)

    def stop_actors(self) -> None:
        """Stops the actor threads, if there are any."""
        if self._real_env_phase:
            self._real_env_phase.close()

    def close(self) -> None:
        """Stops the actor threads, and then closes the step log that they write to."""
        self.stop_actors()
        self.replay.close()

    def _restore_networks(self) -> None:
        """Builds the networks, and loads the checkpoint or else a `world_model/` copied into the run."""
        checkpoint_path = self._checkpoints.find_latest()
        model_path = None
        if not checkpoint_path:
            model_path = self._directory.find_model_weights(required=self._is_model_frozen)
        self._build_networks(make_encoder(self._run_spec, checkpoint_path or model_path))
        if checkpoint_path:
            load_weights(checkpoint_path, self._checkpoint_modules)
        elif model_path and self.model_based_phase:
            load_weights(model_path, {"model": self.model_based_phase.model})
            self.model_based_phase.is_model_trained.assign(True)

    def _reconcile_replay(self, dataset: Dataset | None) -> None:
        """Accounts for steps that the checkpoint has and the log lacks, and prepares to load `dataset`."""
        replay = self.replay
        state = self.state
        logged_steps = self._run_spec.logged_steps
        committed_steps = [0, *self._epoch_end_steps][int(state.epochs)]
        added_logs = self._run_spec.added_logs
        if added_logs or committed_steps >= logged_steps:
            account_for_lost_steps(replay, self._directory.data_directory, committed_steps)
        if (loaded_steps := self._run_spec.count_logged_steps(replay.num_steps)) < logged_steps:
            if dataset is None:
                raise UserError(
                    f"The run has loaded only {loaded_steps:,} of its {logged_steps:,} "
                    "logged steps. Repeat its original command, with the same data."
                )
            if replay.was_repaired and not added_logs:
                replay.clear()  # The loader continues at a row index, which a lost row would shift.
            self._dataset_loader = DatasetLoader(dataset, self._run_spec, replay)
            self._dataset_loader.load_steps(committed_steps)
        state.replay_size.assign(min(int(state.replay_size), len(replay)))
        state.episodes.assign(min(int(state.episodes), len(replay.episodes)))
        if (phase := self.model_based_phase) and not replay.was_repaired:
            rollouts = load_sample_rollouts(self._directory.path, self._encoder, len(replay))
            phase.model_evaluator.sample_rollouts = rollouts

    def _build_networks(self, encoder: Encoder) -> None:
        """Creates new networks for the states of `encoder`. Real episodes in progress are abandoned."""
        self._encoder = encoder
        self._policy = make_policy(self._run_spec, encoder)
        self._real_env_phase: RealEnvPhase | None = None
        self.model_based_phase: ModelBasedPhase | None = None
        if not self._hparams.model_free:
            self.model_based_phase = ModelBasedPhase(
                self.policy_bundle, self.replay, self._coordinator.replicas
            )
        if self._envs and self._hparams.num_real_env_frames:
            self._real_env_phase = RealEnvPhase(
                self.policy_bundle, self._envs, self.replay, self._directory.events, self._update_progress
            )
        self._checkpoint_modules: dict[str, Any] = {
            "training_state": self.state,
            "encoder": encoder,
            "policy": self._policy,
            "real_env_phase": self._real_env_phase,
            "model_based_phase": self.model_based_phase,
        }

    def _collect_epoch_steps(self, epoch_index: int, rng: np.random.Generator) -> Metrics:
        """Fills the replay buffer to the epoch's last step, and returns the metrics of the new steps."""
        target_step_count = self._epoch_end_steps[epoch_index]
        if self._run_spec.is_logged_step(target_step_count):
            if self._dataset_loader:
                self._dataset_loader.load_steps(target_step_count)
                self._update_progress()
            self._screen_readings()
            episode_metrics = self._compute_episode_metrics()
            return add_prefix("logged", episode_metrics) if episode_metrics["steps"] else {}
        if not self._real_env_phase:  # Another process has taken the steps.
            self.replay.sync()
            self._screen_readings()
            step_metrics = compute_stored_step_metrics(
                self.replay, int(self.state.replay_size), self._run_spec, self._directory.data_directory
            )
            return add_prefix("real", self._compute_episode_metrics() | step_metrics)
        warm_up = epoch_index == 0 and (len(self._epoch_end_steps) > 1 or not self._hparams.model_free)
        metrics = self._real_env_phase.collect_steps(
            target_step_count, rng, self._save_checkpoint_if_due, warm_up=warm_up
        )
        self._screen_readings()
        callback_metrics = compute_callback_metrics(self.replay, int(self.state.replay_size))
        return add_prefix("real", self._compute_episode_metrics()) | metrics | callback_metrics

    def _save_wrapper_state(self, epoch: int) -> None:
        """Stores the statistics of the first env's wrappers. No actor thread may be running."""
        if self._wrapper_tracker:
            self._wrapper_state = {**self._wrapper_state, **self._wrapper_tracker.read_changes()}
        save_wrapper_state(self._directory.path, epoch, self._wrapper_state)

    def _screen_readings(self) -> None:
        """Repairs the suspect readings among the new steps, and reports the first ones of each column."""
        if not self._hparams.screen_readings:
            return
        self._screen.update_repairs()
        columns = {repair.column for repair in self.replay.repairs}
        if columns - self._reported_columns:
            self._reported_columns |= columns
            summary = summarize_suspect_steps(self.replay, self._run_spec.observation_column_names)
            if diagnostic := diagnose_suspect_steps({"suspect_steps": summary}):
                self._console.print_line(f"{diagnostic.headline} {diagnostic.detail}")

    def _compute_episode_metrics(self) -> Metrics:
        return compute_episode_metrics(
            self.replay,
            int(self.state.replay_size),
            int(self.state.episodes),
            clip_rewards=bool(self._hparams.clip_rewards),
        )

    def _fit_encoder(self, progress: float) -> bool:
        """Fits the encoder to the replay buffer. Returns whether previously encoded states are stale."""
        changed = progress <= _MAX_ENCODER_FIT_PROGRESS and self._encoder.fit(self.replay)
        if progress > _MAX_ENCODER_GROWTH_PROGRESS:
            return changed
        larger = make_larger_encoder(self._run_spec, self._encoder, self.replay, int(self.state.replay_size))
        if larger is None:
            return changed
        larger.fit(self.replay)
        self.stop_actors()
        self._build_networks(larger)
        return True

    def _start_next_collection(self, epoch_index: int, metrics: Metrics) -> None:
        """Starts the actor threads on the next epoch's real steps, unless this epoch is the last."""
        will_stop_early = 0 < self._hparams.patience <= self.state.count_epochs_without_improvement(metrics)
        if not self._real_env_phase or will_stop_early or epoch_index + 1 == len(self._epoch_end_steps):
            return
        target_step_count = self._epoch_end_steps[epoch_index + 1]
        if not self._run_spec.is_logged_step(target_step_count):
            rng = make_host_generator(self._hparams.seed, "ahead", self.replay.num_steps)
            self._real_env_phase.start_async_collection(target_step_count, rng)

    def _print_time_estimate(self, phase: ModelBasedPhase, epoch_index: int) -> None:
        if self._needs_time_estimate:
            self._needs_time_estimate = False
            remaining_epochs = len(self._epoch_end_steps) - epoch_index
            self._console.print_time_estimate(phase.estimate_training_seconds(remaining_epochs))

    def _compute_totals(self, epoch: int, metrics: Metrics) -> Metrics:
        """Returns the cumulative metrics of the run, including the uncommitted epoch of `metrics`."""
        totals: Metrics = {"epoch": epoch, "real_steps": self.real_steps}
        if self._run_spec.logged_steps:
            totals["logged_steps"] = self.replay.num_steps - self.real_steps
        totals["simulated_steps"] = int(self.state.simulated_steps) + int(metrics.get("imagined/steps", 0))
        totals["wall_seconds"] = self.elapsed_seconds[0]
        return totals

    def _evaluate_policy(self, epoch: int) -> Metrics:
        # An evaluator's envs receive the wrappers' statistics when they are created.
        if (
            self._evaluator is None
            or self._evaluator.policy_bundle.policy is not self._policy
            or self._wrapper_state
        ):
            self._close_evaluator()
            self._evaluator = Evaluator(
                self.policy_bundle, self._env_factory, event_log=self._directory.events
            )
        rng = make_host_generator(self._hparams.seed, "interim", epoch)
        evaluation = self._evaluator.run_episodes(self._hparams.eval_sampling_temps[0], rng)
        return add_prefix("eval", evaluation.get_epoch_metrics())

    def _close_evaluator(self) -> None:
        if self._evaluator:
            self._evaluator.close()
            self._evaluator = None

    def _update_progress(self) -> None:
        self._console.update_progress(self.replay.num_steps)

    def _save_checkpoint_if_due(self) -> None:
        if self._checkpoints.is_due:
            self.replay.sync()
            self._save_checkpoint()

    def _save_checkpoint(self) -> None:
        self.state.seconds.assign(self.elapsed_seconds)
        if phase := self.model_based_phase:
            save_sample_rollouts(
                self._directory.path, phase.model_evaluator.sample_rollouts, len(self.replay)
            )
        self._checkpoints.save(self._checkpoint_modules)


def _read_clocks() -> np.ndarray:
    """Returns the wall clock and the process CPU clock, in seconds."""
    return np.array([time.monotonic(), time.process_time()])


def _check_losses_are_finite(metrics: Metrics) -> None:
    for name, value in metrics.items():
        if name.endswith("loss") and "/events/" not in name and not math.isfinite(value):
            raise DivergedError(name)
