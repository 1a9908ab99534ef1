"""Calls `Trainer.run_epoch` whenever the step log has enough new steps, and publishes each new policy."""

import contextlib
import threading
from collections.abc import Callable

from worldmodel_rl.distributed.cluster import Cluster
from worldmodel_rl.replay.reward_gaps import compute_max_reward_gap
from worldmodel_rl.replay.step_log import LOG_FILENAME
from worldmodel_rl.runs.directory import RunDirectory
from worldmodel_rl.runs.run_spec import RunSpec
from worldmodel_rl.runs.schedule import compute_epoch_end_steps
from worldmodel_rl.stats import run_files
from worldmodel_rl.stats.console import Console
from worldmodel_rl.training.coordinator import ChiefCoordinator
from worldmodel_rl.training.epoch_logger import EpochLogger
from worldmodel_rl.training.finalize import finalize_run
from worldmodel_rl.training.online import schedule
from worldmodel_rl.training.online.messages import Idle
from worldmodel_rl.training.online.policy_snapshot import PolicySnapshot, PolicyTracer
from worldmodel_rl.training.online.settings import OnlineRun
from worldmodel_rl.training.real_env_phase import compute_exploration_boost
from worldmodel_rl.training.sample_rollouts import SAMPLE_ROLLOUTS_FILENAME
from worldmodel_rl.training.trainer import Trainer

_POLL_INTERVAL_SECONDS = 0.1


def run_online_training(
    run: OnlineRun, finish_event: threading.Event, send_message: Callable[[object], None]
) -> None:
    """Trains until `finish_event` is set and every step has been trained on, and then finalizes the run.

    `send_message` receives a `PolicySnapshot` at the start and after each epoch, and `Idle` between epochs.
    """
    directory = RunDirectory(run.directory)
    run_spec = run.run_spec
    console = Console()
    coordinator = ChiefCoordinator(Cluster(run_spec.hparams))
    trainer = Trainer(directory, run_spec, [], None, None, coordinator, console, read_only_replay=True)
    with contextlib.closing(trainer):
        with contextlib.ExitStack() as stack:
            epoch_logger = EpochLogger(directory, run_spec.hparams, int(trainer.state.epochs), stack)
            tracer = PolicyTracer(trainer.policy_bundle)
            send_message(_take_snapshot(tracer, trainer, run))
            while next_spec := _wait_for_epoch(trainer, directory, run_spec, finish_event, send_message):
                run_spec = next_spec
                (directory.path / run_files.RESULTS_FILENAME).unlink(missing_ok=True)
                run_spec.save(directory.path / run_files.RUN_SPEC_FILENAME)
                trainer.set_schedule(run_spec)
                # Progress is that at the epoch's start, so the first epoch can always grow the encoder.
                trained_steps = _count_trained_real_steps(trainer, run_spec)
                progress = schedule.compute_progress(trained_steps, run.half_progress_steps)
                console.print_epoch_summary(trainer.run_epoch(epoch_logger, progress))
                if not finish_event.is_set():
                    if tracer.bundle.policy is not trainer.policy_bundle.policy:
                        tracer = PolicyTracer(trainer.policy_bundle)
                    send_message(_take_snapshot(tracer, trainer, run))
        has_report = (directory.path / "report.html").exists()
        sample_rollouts_path = directory.path / SAMPLE_ROLLOUTS_FILENAME
        is_finalized = directory.read_results() and has_report and not sample_rollouts_path.exists()
        if int(trainer.state.epochs) and not is_finalized:
            finalize_run(trainer, directory, None, console)
            sample_rollouts_path.unlink(missing_ok=True)


def _wait_for_epoch(
    trainer: Trainer,
    directory: RunDirectory,
    run_spec: RunSpec,
    finish_event: threading.Event,
    send_message: Callable[[object], None],
) -> RunSpec | None:
    """Returns `run_spec` with a schedule that includes the next epoch, or None if training is finished."""
    end_steps = compute_epoch_end_steps(run_spec)
    completed_epochs = int(trainer.state.epochs)
    if completed_epochs < len(end_steps) and run_spec.is_logged_step(end_steps[completed_epochs]):
        return run_spec
    trained_steps = _count_trained_real_steps(trainer, run_spec)
    interval = schedule.compute_epoch_interval(trained_steps, run_spec.hparams.epochs_scale)
    reported_size = None
    while True:
        # Both are read first, so that they describe no step that the replay buffer lacks.
        is_finishing = finish_event.is_set()
        log_size = (directory.data_directory / LOG_FILENAME).stat().st_size
        trainer.replay.index_external_rows()
        if trainer.real_steps - trained_steps >= (1 if is_finishing else interval):
            end_steps = [*end_steps[:completed_epochs], trainer.replay.num_steps]
            return schedule.replace_epoch_end_steps(run_spec, end_steps)
        if is_finishing:
            return None
        if log_size != reported_size:
            reported_size = log_size
            send_message(Idle(log_size))
        finish_event.wait(_POLL_INTERVAL_SECONDS)


def _count_trained_real_steps(trainer: Trainer, run_spec: RunSpec) -> int:
    committed_steps = [0, *compute_epoch_end_steps(run_spec)][int(trainer.state.epochs)]
    return committed_steps - run_spec.count_logged_steps(committed_steps)


def _take_snapshot(tracer: PolicyTracer, trainer: Trainer, run: OnlineRun) -> PolicySnapshot:
    replay = trainer.replay
    min_epsilon = 0.0
    if not (int(trainer.state.epochs) and replay.has_reward_signal()):
        min_epsilon = 1.0
    elif run.run_spec.hparams.exploration_share:
        min_epsilon = float(compute_exploration_boost(replay, 1, compute_max_reward_gap(replay))[0])
    progress = schedule.compute_progress(trainer.real_steps, run.half_progress_steps)
    return tracer.take_snapshot(progress, min_epsilon)
