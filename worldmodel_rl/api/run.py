"""`train`, `open_run`, and the `Run` handle that both return."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from worldmodel_rl.api.episodes import Trajectory, run_episode
from worldmodel_rl.api.evaluation import evaluate
from worldmodel_rl.config.hparam_sets import SetSource
from worldmodel_rl.config.stored_settings import SPEC_SETTINGS
from worldmodel_rl.core.errors import UserError
from worldmodel_rl.core.files import PathLike
from worldmodel_rl.datasets.sources import DataSource, load_dataset
from worldmodel_rl.deploy.agent import Agent, load_agent
from worldmodel_rl.deploy.export import export
from worldmodel_rl.deploy.forecast import DEFAULT_QUANTILES, Forecast, Forecaster
from worldmodel_rl.deploy.gym_env import SimulatedBatchGymEnv, SimulatedGymEnv
from worldmodel_rl.evaluation.result import Evaluation
from worldmodel_rl.runs.bundles import ModelBundle, PolicyBundle
from worldmodel_rl.runs.directory import RunDirectory
from worldmodel_rl.runs.env_factory import EnvSource, make_env, to_env_factory
from worldmodel_rl.runs.resolve import apply_eval_overrides
from worldmodel_rl.runs.run_spec import NETWORK_COMPONENTS
from worldmodel_rl.training.launch import TrainingRequest, run_training

_ENV_COMPONENTS = ("rl_env_name", "wrappers")  # These may name functions, which are not called from files.


@dataclasses.dataclass(frozen=True)
class Run:
    """A handle on a run directory. Obtain one from `train` or `open_run`.

    It also holds what cannot be stored on disk, the env and any custom components, and passes them on.

    Attributes:
        directory: The absolute path of the run directory.
    """

    directory: Path
    _env: EnvSource = dataclasses.field(default=None, compare=False, repr=False)
    _components: Mapping[str, Any] = dataclasses.field(default_factory=dict, compare=False, repr=False)
    # The compiled forecaster, by the modification time of the model's directory.
    _forecasters: dict[int, Forecaster] = dataclasses.field(
        default_factory=dict, init=False, compare=False, repr=False
    )

    @property
    def results(self) -> dict[str, Any]:
        """The content of `results.json`. Raises `UserError` if the run is not finished."""
        if (results := RunDirectory(self.directory).read_results()) is None:
            raise UserError(f"The run in {self.directory} is not finished. Call its train() to resume it.")
        return results

    def train(
        self,
        steps: float = 0,
        env: EnvSource = None,
        *,
        data: DataSource | None = None,
        columns: Mapping[str, Any] | None = None,
        **settings: Any,
    ) -> Run:
        """Continues training.

        Args:
            steps: The number of additional real steps for a finished run. 0 resumes an interrupted run.
            env: A Gymnasium id, an env, or a function that returns a new env. Defaults to the run's env.
            data: A later log, which a finished run adds and trains on before any `steps`. A log that the run
                already has is not added again.
            columns: For a table, the roles that differ from those of the run's first table.
            **settings: Settings that may change in a stored run, such as `eval_batch_size`.

        Returns:
            A handle on the same directory, which holds `env`.

        Raises:
            UserError: If `steps` or new `data` is given for an unfinished run, a setting cannot change, the
                env or `data` does not match the run, or another process is training the run.
            DivergedError: If a loss or a weight is no longer finite.
        """
        settings = {**self._components, **settings}
        env = env or self._env
        if steps:
            settings["num_real_env_frames"] = self.results["real_steps"] + steps
        factory = to_env_factory(env, settings)
        dataset = load_dataset(data, columns, RunDirectory(self.directory).load_run_spec().table_schema)
        run_training(TrainingRequest(self.directory, None, settings, factory, dataset, extend=True))
        return dataclasses.replace(self, _env=env)

    def evaluate(self, env: EnvSource = None, **options: Any) -> Evaluation:
        """Evaluates the policy.

        Args:
            env: A Gymnasium id, an env, or a function that returns a new env. Defaults to the run's env.
            **options: The options of `worldmodel_rl.evaluate`.

        Returns:
            The first of the evaluations that `worldmodel_rl.evaluate` returns.

        Raises:
            UserError: In the same cases as `worldmodel_rl.evaluate`.
        """
        return evaluate(self.directory, env or self._env, **{**self._components, **options})[0]

    def rollout(
        self,
        env: EnvSource = None,
        *,
        simulated: bool = False,
        policy: str = "last",
        deterministic: bool | None = None,
        seed: int = 0,
    ) -> Trajectory:
        """Runs the policy for one episode, which is truncated at the evaluation's step limit.

        Args:
            env: A Gymnasium id, an env, or a function that returns a new env. Defaults to the run's env.
            simulated: Whether to run in the world model instead of the real env.
            policy: "last" or "best".
            deterministic: As for `Agent.act`. By default, the policy acts as in its reported score.
            seed: Seeds the env's reset and the policy's sampling.

        Returns:
            The episode's observations, actions, rewards and termination flags.

        Raises:
            UserError: If `policy` is invalid, no env is available, or the env has other spaces.
            MissingCheckpointError: If the run has no policy, or no world model when `simulated` is set.
        """
        policy_bundle = PolicyBundle.load(self.directory, self._add_networks({}), policy)
        policy_bundle = policy_bundle.with_constraint_model(self.directory, self._add_networks({}))
        agent = Agent(policy_bundle, seed, preprocessed=simulated)
        if simulated:
            return run_episode(self.simulator(), agent, deterministic, seed)
        run_spec = policy_bundle.run_spec
        settings = dict(self._components)
        factory = to_env_factory(env or self._env, settings)
        hparams = apply_eval_overrides(run_spec.hparams, None, settings, has_factory=bool(factory))
        real_env = policy_bundle.prepare_env(make_env(hparams, factory, evaluation=True))
        return run_episode(real_env, agent, deterministic, seed)

    def agent(self, policy: str = "last", **options: Any) -> Agent:
        """Loads the trained policy for deployment.

        Args:
            policy: "last" or "best".
            **options: The options of `worldmodel_rl.load_agent`.

        Returns:
            An agent that maps the env's observations to actions.

        Raises:
            UserError: If `policy` or an option is invalid.
            MissingCheckpointError: If the run has no policy.
        """
        agent = load_agent(self.directory, policy=policy, **self._add_networks(options))
        agent.env_settings = {
            name: value for name, value in self._components.items() if name in _ENV_COMPONENTS
        }
        if isinstance(self._env, str):
            agent.env_settings["rl_env_name"] = self._env
        return agent

    def simulator(self, batch_size: int | None = None, **options: Any) -> Any:
        """Loads the world model as a Gymnasium env.

        Args:
            batch_size: The number of envs in a vector env, or None for a single env.
            **options: The options of `SimulatedGymEnv` or `SimulatedBatchGymEnv`.

        Returns:
            A `SimulatedGymEnv`, or with `batch_size` a `SimulatedBatchGymEnv`.

        Raises:
            UserError: If `batch_size` or an option is invalid.
            MissingCheckpointError: If the run has no world model.
        """
        options = self._add_networks({"reward_function": self._components.get("reward_function"), **options})
        if batch_size is None:
            return SimulatedGymEnv(self.directory, **options)
        return SimulatedBatchGymEnv(self.directory, batch_size, **options)

    def forecast(
        self,
        history: Mapping[str, Any],
        actions: Any,
        exogenous: Any = None,
        quantiles: Sequence[float] = DEFAULT_QUANTILES,
        *,
        seed: int = 0,
    ) -> Forecast:
        """Predicts the observations that follow planned actions, from rollouts of all ensemble members.

        Each sequence may also be a DataFrame with the run's headers.

        Args:
            history: A dict with the n >= 1 latest "observations", oldest first, and the n - 1 "actions"
                between them.
            actions: The planned actions. The first is taken at the last observation of `history`.
            exogenous: [actions, exogenous columns]: the values in the observation that follows each action.
                By default, the rollouts replay recorded sequences that start at similar values.
            quantiles: The levels of the quantiles to compute, between 0 and 1.
            seed: Seeds the rollouts.

        Returns:
            The mean and the calibrated quantiles of each column, and the expected rewards.

        Raises:
            UserError: If an argument has an invalid shape or value, or the run observes only images.
            MissingCheckpointError: If the run has no world model.
        """
        model_version = ModelBundle.locate(self.directory)[1].parent.stat().st_mtime_ns
        if model_version not in self._forecasters:
            self._forecasters.clear()
            self._forecasters[model_version] = Forecaster(self.directory, self._add_networks({}))
        return self._forecasters[model_version].compute_forecast(history, actions, exogenous, quantiles, seed)

    def export(self, export_dir: PathLike, **options: Any) -> list[Path]:
        """Exports the policy and the world model for use without this package.

        Args:
            export_dir: The directory to write to.
            **options: The options of `worldmodel_rl.export`.

        Returns:
            The paths that were written.

        Raises:
            UserError: In the same cases as `worldmodel_rl.export`.
        """
        return export(self.directory, export_dir, **self._add_networks(options))

    def _add_networks(self, options: Mapping[str, Any]) -> dict[str, Any]:
        """Returns `options` with the run's custom networks as defaults."""
        networks = {name: value for name, value in self._components.items() if name in NETWORK_COMPONENTS}
        return {**networks, **options}


def train(
    env: EnvSource,
    output_dir: PathLike,
    hparams_set: SetSource = None,
    *,
    data: DataSource | None = None,
    columns: Mapping[str, Any] | None = None,
    **hparams: Any,
) -> Run:
    """Trains a policy, and a world model unless the set is model-free. Repeating the call resumes the run.

    Args:
        env: A Gymnasium id, an env, or a function that returns a new env. None if the setting `game` or the
            set specifies the env, or to train only on `data`.
        output_dir: A new or empty directory, or one that contains a run with the same settings.
        hparams_set: The name of a set, a TOML file or a tensor2tensor `HParams`. By default, the observation
            space and `generative_model` select the set.
        data: Logged steps to train on first: a DataFrame, a CSV, Parquet or Excel file, a dict of arrays,
            an `.npz` or HDF5 file, a Minari dataset, or a dataset or run directory.
        columns: For a table, the headers or indices of each role, such as "observation" and "action".
        **hparams: Settings that override the set's, such as `num_real_env_frames` and `seed`.

    Returns:
        A handle on the finished run.

    Raises:
        UserError: If a setting is unknown, out of range, inconsistent or ignored by the chosen model; if
            the env or `data` is invalid; if the run cannot fit in memory; or if `output_dir` is locked or
            has other content.
        EnvFaultError: If the env times out or returns an invalid value.
        DivergedError: If a loss or a weight is no longer finite.
    """
    dataset = load_dataset(data, columns)
    factory = to_env_factory(env, hparams)
    run_training(TrainingRequest(output_dir, hparams_set, hparams, factory, dataset))
    components = {name: value for name, value in hparams.items() if name in SPEC_SETTINGS}
    if env is None and ":" in hparams.get("rl_env_name", ""):
        env = hparams["rl_env_name"]  # A `module:function` is not called from the run's files.
    return Run(RunDirectory(output_dir).path, env, components)


def open_run(directory: PathLike, env: EnvSource = None, **components: Any) -> Run:
    """Opens a stored run.

    Args:
        directory: The run directory.
        env: A Gymnasium id, an env, or a function that returns a new env. Required to use the real env if
            the run's settings do not name one.
        **components: The custom components that the run was trained with, such as `network` or `wrappers`.

    Returns:
        A handle on the run.

    Raises:
        UserError: If `directory` contains no run, or its `run.json` is corrupt or has a newer format.
    """
    run_directory = RunDirectory(directory)
    run_directory.load_run_spec()
    return Run(run_directory.path, env, components)
