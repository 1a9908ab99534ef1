"""Sets up a run from a user's request: the settings, the cluster, the envs and the run directory."""

import contextlib
import dataclasses
from collections.abc import Mapping
from typing import Any

from worldmodel_rl.config import specs
from worldmodel_rl.config.hparam_sets import SetSource, apply_overrides, load_set
from worldmodel_rl.config.hparams import HParams
from worldmodel_rl.config.reward_function import RewardFunction
from worldmodel_rl.core.errors import UserError
from worldmodel_rl.core.files import PathLike
from worldmodel_rl.core.formatting import format_count
from worldmodel_rl.datasets.dataset import Dataset
from worldmodel_rl.datasets.labeling import label_rewards
from worldmodel_rl.distributed.cluster import Cluster, is_chief
from worldmodel_rl.envs.gym.identity import identify_env
from worldmodel_rl.evaluation.evaluator import describe_evaluation_cost
from worldmodel_rl.report.page import write_report
from worldmodel_rl.runs import integrity
from worldmodel_rl.runs.builders import adapt_env
from worldmodel_rl.runs.directory import RunDirectory
from worldmodel_rl.runs.env_factory import EnvFactory, make_envs
from worldmodel_rl.runs.resolve import resolve_continued_run, resolve_new_run
from worldmodel_rl.runs.run_spec import RunSpec
from worldmodel_rl.stats.console import Console
from worldmodel_rl.stats.writers import Writer
from worldmodel_rl.training import threads
from worldmodel_rl.training.coordinator import ChiefCoordinator, run_worker
from worldmodel_rl.training.epoch_logger import WRITERS_MODULE
from worldmodel_rl.training.finalize import finalize_run
from worldmodel_rl.training.sample_rollouts import SAMPLE_ROLLOUTS_FILENAME
from worldmodel_rl.training.trainer import Trainer


@dataclasses.dataclass(frozen=True)
class TrainingRequest:
    """The arguments of a `train` call or command.

    Attributes:
        output_dir: The run directory.
        hparams_set: The set of settings, or None for the default.
        overrides: Settings that replace those of the set.
        env_factory: Creates the real env. It is None if the settings name the env, or if there is none.
        dataset: Logged steps to train on before any real steps. With `extend`, a log to add to the run.
        extend: Whether to train a finished run further, with its stored settings and the budget in
            `overrides`.
    """

    output_dir: PathLike
    hparams_set: SetSource = None
    overrides: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    env_factory: EnvFactory | None = None
    dataset: Dataset | None = None
    extend: bool = False


def run_training(request: TrainingRequest) -> None:
    """Starts or resumes the run of `request`, and returns when it is finished."""
    directory = RunDirectory(request.output_dir)
    if request.extend and is_chief():
        hparams = apply_overrides(directory.load_run_spec().hparams, request.overrides)
    else:
        hparams = load_set(request.hparams_set, request.overrides)
    if request.dataset and hparams.reward_function is not None:
        labeled_dataset = label_rewards(request.dataset, RewardFunction(hparams.reward_function))
        request = dataclasses.replace(request, dataset=labeled_dataset)
    _configure_threads(hparams)
    cluster = Cluster(hparams)
    with cluster.translate_peer_errors():
        if not is_chief():
            run_worker(cluster, hparams.values())
            return
        coordinator = ChiefCoordinator(cluster)
        try:
            _run_chief(request, directory, coordinator)
        except (UserError, OSError) as error:
            coordinator.stop_workers(f"The chief process stopped: {error}")
            raise
        coordinator.stop_workers()


def _run_chief(request: TrainingRequest, directory: RunDirectory, coordinator: ChiefCoordinator) -> None:
    console = Console()
    env_factory = request.env_factory
    if request.extend:
        run_spec, first_env = resolve_continued_run(
            directory, request.overrides, env_factory, request.dataset
        )
    else:
        run_spec, first_env = resolve_new_run(
            request.hparams_set,
            {**directory.read_legacy_settings(), **request.overrides},
            env_factory,
            request.dataset,
            allow_ignored_settings=directory.has_run,
        )
    hparams = run_spec.hparams
    with contextlib.ExitStack() as stack:
        env_stack = stack.enter_context(contextlib.ExitStack())
        envs = [env_stack.enter_context(first_env)] if first_env else []
        for spec in specs.to_list(hparams.writers):
            specs.validate_spec("writers", spec, Writer, WRITERS_MODULE)
        env_identity = identify_env(first_env) if first_env else {}
        integrity.check_env_identity(directory.data_directory, env_identity)
        integrity.check_step_log_exists(directory.data_directory)
        stack.enter_context(directory.acquire(run_spec, further=request.extend))
        if directory.read_results() is not None:
            console.print_line(f"The run in {directory.path} is already finished and was not modified.")
            # The process may have died after it wrote the results and before it wrote the report.
            if (directory.path / SAMPLE_ROLLOUTS_FILENAME).exists() or not _has_report(directory):
                console.print_line(f"Wrote the report to {write_report([directory.path])}.")
                (directory.path / SAMPLE_ROLLOUTS_FILENAME).unlink(missing_ok=True)
            return
        if envs:
            integrity.save_env_identity(directory.data_directory, env_identity)
            additional_envs = make_envs(hparams, env_factory, hparams.real_batch_size - 1)
            envs += [env_stack.enter_context(adapt_env(run_spec, env)) for env in additional_envs]
        trainer = Trainer(directory, run_spec, envs, env_factory, request.dataset, coordinator, console)
        stack.callback(trainer.close)
        for note in request.dataset.notes if request.dataset else ():
            console.print_line(note)
        console.print_line(_describe_schedule(directory, run_spec))
        if run_spec.is_model_only:
            reason = "ppo_epochs_num is 0" if run_spec.has_rewards else "The data has no rewards"
            console.print_line(f"{reason}, so the run trains a simulator and no policy.")
        elif envs:
            console.print_line(describe_evaluation_cost(run_spec))
        else:
            console.print_line("No env was given, so there is no evaluation in the real env.")
        trainer.run_remaining_epochs()
        coordinator.stop_workers()
        # An env that holds a device must release it before the final evaluation creates another env.
        trainer.stop_actors()
        env_stack.close()
        finalize_run(trainer, directory, env_factory, console)
        (directory.path / SAMPLE_ROLLOUTS_FILENAME).unlink(missing_ok=True)


def _has_report(directory: RunDirectory) -> bool:
    return (directory.path / "report.html").exists()


def _configure_threads(hparams: HParams) -> None:
    """Reserves a thread for the learner or for test episodes, which any env but an Atari game can request."""
    if hparams.num_actors or hparams.test_every_episodes or not hparams.game:
        threads.reserve_inter_op_threads(max(1, hparams.num_actors))


def _describe_schedule(directory: RunDirectory, run_spec: RunSpec) -> str:
    step_counts = {"logged": run_spec.logged_steps, "real": run_spec.hparams.num_real_env_frames}
    steps = " and ".join(f"{count:,} {source}" for source, count in step_counts.items() if count)
    epochs = format_count(run_spec.hparams.epochs or 0, "epoch")
    return f"Training in {directory.path}: {steps} steps in {epochs}."
