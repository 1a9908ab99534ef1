"""`evaluate`: computes returns, model accuracy and videos for a stored run, without modifying it."""

import contextlib
import dataclasses
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from worldmodel_rl.config.evaluation_request import EvaluationRequest
from worldmodel_rl.config.hparam_sets import SetSource
from worldmodel_rl.config.hparams import HParams
from worldmodel_rl.core.errors import UserError
from worldmodel_rl.core.files import PathLike, make_writable_directory, write_json
from worldmodel_rl.core.random import make_host_generator
from worldmodel_rl.evaluation import videos
from worldmodel_rl.evaluation.evaluator import Evaluator
from worldmodel_rl.evaluation.result import Evaluation
from worldmodel_rl.learners.model_evaluator import ModelEvaluator
from worldmodel_rl.replay.buffer import ReplayBuffer
from worldmodel_rl.replay.screening import ReadingScreen
from worldmodel_rl.runs.best_policy import select_policy_epoch
from worldmodel_rl.runs.builders import make_encoder, make_policy
from worldmodel_rl.runs.bundles import ModelBundle, PolicyBundle
from worldmodel_rl.runs.env_factory import EnvFactory, EnvSource, to_env_factory
from worldmodel_rl.runs.resolve import apply_eval_overrides, resolve_new_run
from worldmodel_rl.runs.run_spec import RunSpec
from worldmodel_rl.stats.console import Console
from worldmodel_rl.stats.metrics import add_prefix
from worldmodel_rl.stats.writers import TensorBoard


def evaluate(output_dir: PathLike, env: EnvSource = None, **options: Any) -> list[Evaluation]:
    """Evaluates a run's last policy at each of `eval_sampling_temps`. The run is not modified.

    Args:
        output_dir: A run directory, or its `policy/`.
        env: A Gymnasium id, an env, or a function that returns a new env. Required if the run's settings
            do not name an env.
        **options: Flags of the `evaluate` command, such as `agent`, `mode` and `all_epochs`, and settings
            that override the run's, such as `eval_batch_size` and `planner_num_rollouts`. `agent` may also
            be your own controller, in any form that `baseline_policy` takes.

    Returns:
        One `Evaluation` per temperature, and with `all_epochs` per epoch. Random actions, a controller and
        the mode "model" use only the first temperature.

    Raises:
        UserError: If an option is invalid, a setting cannot change after training, or the env or the world
            model is incompatible with the policy.
        MissingCheckpointError: If the required policy or world model does not exist.
    """
    flag_names = [field.name for field in dataclasses.fields(EvaluationRequest)]
    flags = {name: options.pop(name) for name in flag_names if name in options}
    request = EvaluationRequest(output_dir=output_dir, **flags)
    return run_evaluation(to_env_factory(env, options), request, None, options)


def run_evaluation(
    factory: EnvFactory | None,
    request: EvaluationRequest,
    hparams_set: SetSource,
    overrides: Mapping[str, Any],
) -> list[Evaluation]:
    """Implements `evaluate`. `overrides` is a mapping, so its keys cannot collide with parameter names."""
    console = Console()
    evaluations: list[Evaluation] = []
    # An unwritable output directory is reported before any real step is taken.
    for directory in filter(None, (request.eval_metrics_dir, request.debug_video_path)):
        make_writable_directory(Path(directory).expanduser())
    model_bundle = None
    enforces_constraints = request.uses_policy and bool(
        PolicyBundle.locate(request.get_source_directory("policy_dir"), overrides)[0].constraints
    )
    if request.needs_model or enforces_constraints:
        model_bundle = ModelBundle.load(request.get_source_directory("model_dir"), overrides)
    policy_reads_model_states = enforces_constraints or (request.uses_simulator and request.uses_policy)
    with contextlib.ExitStack() as stack:
        evaluator = None
        for epoch, policy_bundle in _iterate_policies(factory, request, model_bundle, hparams_set, overrides):
            if (
                policy_reads_model_states
                and model_bundle
                and not policy_bundle.is_compatible_with(model_bundle)
            ):
                if not request.all_epochs:
                    raise UserError("The policy was not trained on this world model's states.")
                console.print_line(
                    f"Skipping epoch {epoch}: its policy is incompatible with the final model's states."
                )
                continue
            if evaluator is None or evaluator.policy_bundle is not policy_bundle:
                stack.close()
                replay = None
                if request.needs_recording:
                    replay = stack.enter_context(_open_temporary_replay(policy_bundle.run_spec))
                evaluator = Evaluator(policy_bundle, factory, request, model_bundle, replay)
                stack.callback(evaluator.close)
            evaluations += _evaluate_temperatures(evaluator, epoch, request, model_bundle, console)
    if request.eval_metrics_dir:
        _write_metrics(Path(request.eval_metrics_dir).expanduser(), request, evaluations)
    return evaluations


def _iterate_policies(
    factory: EnvFactory | None,
    request: EvaluationRequest,
    model_bundle: ModelBundle | None,
    hparams_set: SetSource,
    overrides: Mapping[str, Any],
) -> Iterator[tuple[int, PolicyBundle]]:
    """Yields each requested epoch with its policy. Other agents get an untrained one, as epoch 0."""
    weights_paths: dict[int, Path] = {}
    if request.uses_policy or (request.has_run and not model_bundle):
        run_spec, weights_paths = PolicyBundle.locate(request.get_source_directory("policy_dir"), overrides)
    elif model_bundle:
        run_spec = model_bundle.run_spec
    else:
        run_spec, env = resolve_new_run(hparams_set, overrides, factory)
        assert env
        env.close()
    hparams = _resolve_eval_hparams(run_spec.hparams, factory, hparams_set, overrides)
    run_spec = dataclasses.replace(run_spec, hparams=hparams)
    if not request.uses_policy:
        encoder = model_bundle.model.encoder if model_bundle else make_encoder(run_spec)
        yield 0, PolicyBundle(run_spec, encoder, make_policy(run_spec, encoder))
        return
    policy_bundle = None
    epochs = weights_paths if request.all_epochs else [select_policy_epoch(weights_paths, request.policy)]
    for epoch in epochs:
        policy_bundle = PolicyBundle.load_from_file(run_spec, weights_paths[epoch], reuse=policy_bundle)
        yield epoch, policy_bundle


def _resolve_eval_hparams(
    stored: HParams, factory: EnvFactory | None, hparams_set: SetSource, overrides: Mapping[str, Any]
) -> HParams:
    hparams = apply_eval_overrides(stored, hparams_set, overrides, has_factory=bool(factory))
    if not hparams.eval_batch_size:
        if "eval_batch_size" in overrides:
            raise UserError("eval_batch_size must be at least 1 to evaluate, got 0.")
        hparams = hparams.replace({"eval_batch_size": HParams().eval_batch_size})
    return hparams


@contextlib.contextmanager
def _open_temporary_replay(run_spec: RunSpec) -> Iterator[ReplayBuffer]:
    with tempfile.TemporaryDirectory() as directory:
        replay = ReplayBuffer(Path(directory), run_spec.preprocessor.space, run_spec.action_space)
        with contextlib.closing(replay):
            yield replay


def _evaluate_temperatures(
    evaluator: Evaluator,
    epoch: int,
    request: EvaluationRequest,
    model_bundle: ModelBundle | None,
    console: Console,
) -> Iterator[Evaluation]:
    run_spec = evaluator.policy_bundle.run_spec
    replay = evaluator.replay
    rng = make_host_generator(run_spec.hparams.seed, "evaluation")
    temperatures = run_spec.hparams.eval_sampling_temps
    if not request.uses_policy or request.mode == "model":
        temperatures = temperatures[:1]  # Only a policy has a temperature, and the model is tested once.
    for temperature in temperatures:
        start_index = len(replay) if replay is not None else 0
        evaluation = dataclasses.replace(evaluator.run_episodes(temperature, rng), epoch=epoch)
        frame_iterators: Iterator[videos.FrameIterator] = iter(())
        if replay is not None and model_bundle and request.mode == "model":
            model_evaluator = ModelEvaluator(model_bundle.model, run_spec.hparams)
            if run_spec.hparams.screen_readings:
                ReadingScreen(replay).update_repairs()
            experience = model_bundle.model.make_experience(replay)
            experience.refresh()
            model_metrics = model_evaluator.evaluate(experience, start_index, rng)
            evaluation = dataclasses.replace(evaluation, model=model_metrics)
            frame_iterators = videos.render_open_loop_rollouts(
                model_bundle, model_evaluator, experience, start_index, rng
            )
        elif replay is not None:
            frame_iterators = videos.render_episodes(run_spec, replay, start_index)
        console.print_line(f"Epoch {epoch}. {evaluation}" if request.all_epochs else str(evaluation))
        video_name = f"{request.mode}-{request.agent_name}-epoch{epoch}-temperature{temperature:g}"
        for path in videos.write_videos(frame_iterators, request, video_name):
            console.print_line(f"Wrote {path}.")
        yield evaluation


def _write_metrics(directory: Path, request: EvaluationRequest, evaluations: list[Evaluation]) -> None:
    """Writes `evaluations` as JSON, and as TensorBoard scalars with the epoch as the step."""
    name = f"{request.mode}-{request.agent_name}"
    with contextlib.closing(TensorBoard(directory, name)) as writer:
        for evaluation in evaluations:
            prefix = f"{name}/temperature_{evaluation.temperature:g}"
            writer.write(add_prefix(prefix, evaluation.get_metrics()), evaluation.epoch)
    content = {"evaluations": [evaluation.to_json() for evaluation in evaluations]}
    write_json(directory / f"{name}.json", content)
