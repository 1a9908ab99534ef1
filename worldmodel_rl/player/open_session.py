"""Builds a `PlaySession` from the arguments of the `play` command."""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from worldmodel_rl.config.hparam_sets import SetSource
from worldmodel_rl.core import nests
from worldmodel_rl.core.errors import MissingCheckpointError, UserError
from worldmodel_rl.core.files import PathLike
from worldmodel_rl.deploy.agent import Agent, load_agent
from worldmodel_rl.deploy.gym_env import SimulatedGymEnv
from worldmodel_rl.player.session import HISTORY_LENGTH, History, PlaySession
from worldmodel_rl.replay.buffer import NO_INDEX, ReplayBuffer, read_callback_shapes
from worldmodel_rl.runs.builders import adapt_env
from worldmodel_rl.runs.bundles import ModelBundle, PolicyBundle
from worldmodel_rl.runs.directory import RunDirectory
from worldmodel_rl.runs.env_factory import make_env
from worldmodel_rl.runs.resolve import apply_eval_overrides, resolve_new_run
from worldmodel_rl.runs.run_spec import NETWORK_COMPONENTS, RunSpec
from worldmodel_rl.stats.metrics_file import read_epochs


@contextlib.contextmanager
def open_play_session(
    *,
    output_dir: PathLike | None,
    model_dir: PathLike | None,
    policy_dir: PathLike | None,
    hparams_set: SetSource,
    overrides: Mapping[str, Any],
    use_real_env: bool,
    use_simulator: bool,
    epoch: int | None = None,
) -> Iterator[PlaySession]:
    """Opens a session, and closes its envs and files on exit.

    Args:
        output_dir: A run directory. A session with only the real env needs none.
        model_dir: The world model's directory. The default is `output_dir`.
        policy_dir: The policy's directory. The default is `output_dir`, where the policy is optional.
        hparams_set: The base set of settings.
        overrides: Settings that override those of the run or of `hparams_set`.
        use_real_env: Whether the session steps the real env.
        use_simulator: Whether the session steps the simulator.
        epoch: If given, simulated episodes start at real steps of this epoch, counted from 1.

    Raises:
        UserError: If the arguments are inconsistent, or the env, model or policy cannot be loaded.
    """
    model_dir = model_dir or output_dir
    is_policy_required = bool(policy_dir)
    policy_dir = policy_dir or output_dir
    if use_simulator and not model_dir:
        raise UserError("The flag --output_dir or --wm_dir is required.")
    if epoch is not None and (use_real_env or not output_dir):
        raise UserError(
            "The flag --epoch selects the simulator's start states, and requires --output_dir and "
            "--nosim_and_real."
        )
    with contextlib.ExitStack() as stack:
        if use_simulator or policy_dir:
            locate_bundle = ModelBundle.locate if use_simulator else PolicyBundle.locate
            run_spec = locate_bundle((model_dir if use_simulator else policy_dir) or "", overrides)[0]
            hparams = apply_eval_overrides(run_spec.hparams, hparams_set, overrides)
            run_spec = dataclasses.replace(run_spec, hparams=hparams)
            # An Atari emulator is cheap to create, and provides the action meanings for the keymap.
            needs_env = use_real_env or hparams.game
            env = stack.enter_context(make_env(hparams, evaluation=True)) if needs_env else None
        else:
            run_spec, env = resolve_new_run(hparams_set, overrides, None)
            assert env
            stack.enter_context(env)
        env = env and adapt_env(run_spec, env)
        components = {name: value for name, value in overrides.items() if name in NETWORK_COMPONENTS}
        agent: Agent | None = None
        if policy_dir:
            try:
                agent = load_agent(policy_dir, **components)
            except MissingCheckpointError:
                if is_policy_required:
                    raise
        if agent and env:
            env = agent.prepare_env(env)
        simulator = None
        if use_simulator and model_dir:
            simulator = SimulatedGymEnv(model_dir, policy_dir=policy_dir, **components)
        action_meanings = ()
        if env and env.has_wrapper_attr("get_action_meanings"):
            action_meanings = env.get_wrapper_attr("get_action_meanings")()
        start_histories = None
        if epoch is not None and output_dir:
            start_histories = _open_start_histories(RunDirectory(output_dir), run_spec, epoch, stack)
        yield PlaySession(
            run_spec,
            real_env=env if use_real_env else None,
            simulator=simulator,
            agent=agent,
            action_meanings=action_meanings,
            start_histories=start_histories,
        )


def _open_start_histories(
    directory: RunDirectory, run_spec: RunSpec, epoch: int, stack: contextlib.ExitStack
) -> Iterator[History]:
    """Returns an infinite iterator over the histories of uniformly sampled real steps of `epoch`."""
    epoch_end_steps = [0] + [
        int(metrics["real_steps"] + metrics.get("logged_steps", 0)) for metrics in read_epochs(directory.path)
    ]
    epoch_count = len(epoch_end_steps) - 1
    if not 1 <= epoch <= epoch_count:
        raise UserError(f"The flag --epoch must be from 1 to the run's {epoch_count} epochs, got {epoch}.")
    replay = ReplayBuffer(
        directory.data_directory,
        run_spec.preprocessor.space,
        run_spec.action_space,
        read_callback_shapes(directory.data_directory),
        writable=False,
    )
    stack.callback(replay.close)
    step_indices = replay.get_step_indices()[epoch_end_steps[epoch - 1] : epoch_end_steps[epoch]]
    rng = np.random.default_rng(run_spec.hparams.seed)

    def sample_history() -> History:
        last_index = replay["previous"][rng.choice(step_indices, 1)]
        indices = replay.get_sequence_indices(last_index, HISTORY_LENGTH, "previous")[::-1]
        indices = indices[indices != NO_INDEX]
        return {
            "observations": nests.unstack(replay.get_observations(indices)),
            "actions": nests.unstack(replay.get_actions(indices[1:])),
            "rewards": replay["reward"][indices[1:]].tolist(),
        }

    return iter(sample_history, None)
