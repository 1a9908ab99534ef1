"""The contents of `world_model/` and `policy/`. Each includes a `RunSpec`, so it can be copied on its own."""

import dataclasses
import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from worldmodel_rl.config.hparams import HParams
from worldmodel_rl.core.errors import MissingCheckpointError, UserError
from worldmodel_rl.core.files import PathLike, read_json, write_json
from worldmodel_rl.core.observation_ranges import ObservationRanges
from worldmodel_rl.envs.batched.simulated import SimulatedBatchEnv, StartStatePool
from worldmodel_rl.envs.gym.types import Env
from worldmodel_rl.envs.gym.wrapper_state import WrapperState, list_wrappers, restore_wrapper_state
from worldmodel_rl.learners.action_filter import ActionFilter
from worldmodel_rl.learners.planner import Planner
from worldmodel_rl.learners.sequence_planner import SequencePlanner
from worldmodel_rl.models.encoder import Encoder
from worldmodel_rl.models.state_constraints import StateConstraints
from worldmodel_rl.models.world_model import WorldModel
from worldmodel_rl.policies.actor_critic import ActorCritic
from worldmodel_rl.runs.best_policy import select_policy_epoch
from worldmodel_rl.runs.builders import adapt_env, make_encoder, make_model, make_policy
from worldmodel_rl.runs.env_factory import BorrowedEnv
from worldmodel_rl.runs.run_spec import RunSpec
from worldmodel_rl.runs.weights import load_weights, save_weights
from worldmodel_rl.runs.wrapper_states import load_wrapper_state

NUM_SAVED_START_STATES = 1024
_RANGES_FILENAME = "observation_ranges.json"


@dataclasses.dataclass(frozen=True)
class ModelBundle:
    """A world model, with real states from which to start simulated episodes."""

    run_spec: RunSpec
    model: WorldModel
    start_states: StartStatePool

    def make_simulator(
        self, batch_size: int, *, random_starts: bool = False, conservative: bool = False
    ) -> SimulatedBatchEnv:
        """Wraps the model as a batched env. The options are those of `SimulatedBatchEnv`."""
        return SimulatedBatchEnv(
            self.model, self.start_states, batch_size, random_starts=random_starts, conservative=conservative
        )

    def save(self, run_directory: Path) -> None:
        """Overwrites `world_model/` in `run_directory`."""
        directory = run_directory / "world_model"
        save_weights(directory / "weights.npz", {"model": self.model, "starts": self.start_states})
        self.run_spec.save(directory / "world_model.json")

    @staticmethod
    def locate(directory: PathLike, overrides: Mapping[str, Any] | None = None) -> tuple[RunSpec, Path]:
        """Returns the run spec and the weights path of a stored model.

        Args:
            directory: A run directory, or its `world_model/` under any name.
            overrides: Settings, which must include the run's custom networks if it has any.
        """
        run_spec, [weights_path] = _find_bundle(directory, "world_model", "weights.npz", overrides)
        return run_spec, weights_path

    @classmethod
    def load(cls, directory: PathLike, overrides: Mapping[str, Any] | None = None) -> ModelBundle:
        """Loads the model that `locate` finds for the same arguments."""
        run_spec, weights_path = cls.locate(directory, overrides)
        model = make_model(run_spec, make_encoder(run_spec, weights_path))
        start_states = StartStatePool(model.encoder, NUM_SAVED_START_STATES)
        load_weights(weights_path, {"model": model, "starts": start_states})
        return cls(run_spec, model, start_states)


@dataclasses.dataclass(frozen=True)
class PolicyBundle:
    """A policy, with the encoder and the state of the env's wrappers with which it was trained.

    Attributes:
        observation_ranges: The range of the run's observations.
        model: The world model that enforces the run's constraints. Without it, they are not enforced.
        is_model_trained: During training, whether `model` is usable yet.
    """

    run_spec: RunSpec
    encoder: Encoder
    policy: ActorCritic
    wrapper_state: WrapperState = dataclasses.field(default_factory=dict)
    observation_ranges: ObservationRanges = dataclasses.field(default_factory=dict, compare=False)
    model: WorldModel | None = None
    is_model_trained: tf.Variable | None = None

    @property
    def deployed_temperature(self) -> float:
        """The default sampling temperature of a loaded or exported agent."""
        hparams = self.run_spec.hparams
        temperature = hparams.eval_deployed_temp
        return hparams.eval_sampling_temps[0] if temperature is None else temperature

    def prepare_env(self, env: Env) -> Env:
        """Returns `env` in the run's spaces, with the wrappers' statistics from training.

        The statistics are frozen, unless they are in an env instance that the user may still train on.
        """
        adapted_env = adapt_env(self.run_spec, env)
        is_borrowed = any(isinstance(wrapper, BorrowedEnv) for wrapper in list_wrappers(env))
        restore_wrapper_state(env, self.wrapper_state, freeze=not is_borrowed)
        return adapted_env

    def save(self, run_directory: Path, epoch: int) -> None:
        """Adds the weights of `epoch` to `policy/` in `run_directory`."""
        directory = run_directory / "policy"
        save_weights(directory / f"epoch-{epoch:07}.npz", {"encoder": self.encoder, "policy": self.policy})
        self.run_spec.save(directory / "policy.json")
        if self.observation_ranges:
            write_json(directory / _RANGES_FILENAME, {"ranges": self.observation_ranges})

    @staticmethod
    def locate(
        directory: PathLike, overrides: Mapping[str, Any] | None = None
    ) -> tuple[RunSpec, dict[int, Path]]:
        """Returns the run spec of a stored policy, and its weights paths by epoch.

        Args:
            directory: A run directory, or its `policy/` under any name.
            overrides: Settings, which must include the run's custom networks if it has any.
        """
        run_spec, weights_paths = _find_bundle(directory, "policy", "epoch-[0-9]*.npz", overrides)
        return run_spec, {int(path.stem.removeprefix("epoch-")): path for path in weights_paths}

    @classmethod
    def load(
        cls, directory: PathLike, overrides: Mapping[str, Any] | None = None, selection: str = "last"
    ) -> PolicyBundle:
        """Loads one of the policies that `locate` finds. `selection` is "last" or "best"."""
        run_spec, weights_paths = cls.locate(directory, overrides)
        return cls.load_from_file(run_spec, weights_paths[select_policy_epoch(weights_paths, selection)])

    @classmethod
    def load_from_file(
        cls, run_spec: RunSpec, weights_path: Path, reuse: PolicyBundle | None = None
    ) -> PolicyBundle:
        """Loads `weights_path`, into `reuse` if the shapes match, so that its traced graphs stay valid."""
        encoder = make_encoder(run_spec, weights_path)
        if reuse is not None and reuse.encoder.feature_spec == encoder.feature_spec:
            bundle = reuse
        else:
            ranges_path = weights_path.with_name(_RANGES_FILENAME)
            ranges = read_json(ranges_path)["ranges"] if ranges_path.is_file() else {}
            bundle = cls(run_spec, encoder, make_policy(run_spec, encoder), observation_ranges=ranges)
        load_weights(weights_path, {"encoder": bundle.encoder, "policy": bundle.policy})
        wrapper_state = load_wrapper_state(weights_path)
        if wrapper_state or bundle.wrapper_state:
            return dataclasses.replace(bundle, wrapper_state=wrapper_state)
        return bundle

    def load_model(self, directory: PathLike, overrides: Mapping[str, Any] | None = None) -> ModelBundle:
        """Loads the world model of the run `directory`, or the one beside it if it is a `policy/`.

        Raises:
            UserError: If there is no model, or the policy cannot act on its states.
        """
        root = Path(directory).expanduser().absolute()
        try:
            model_bundle = ModelBundle.load(
                root.parent if (root / "policy.json").is_file() else root, overrides
            )
        except MissingCheckpointError as error:
            raise MissingCheckpointError(
                f"The planner and constraints require the run's world_model/ beside its policy/. {error}"
            ) from None
        if not self.is_compatible_with(model_bundle):
            raise UserError(
                "The planner and constraints require a policy that was trained on the world model's states. "
                "Use the last policy."
            )
        return model_bundle

    def with_constraint_model(
        self, directory: PathLike, overrides: Mapping[str, Any] | None = None
    ) -> PolicyBundle:
        """Returns a bundle that enforces the run's constraints, if any, with the result of `load_model`."""
        if not self.run_spec.constraints:
            return self
        return dataclasses.replace(self, model=self.load_model(directory, overrides).model)

    def make_action_filter(self) -> ActionFilter | None:
        """Returns the filter of the run's constraints, or None if it has none or `model` is not set."""
        constraints = self.run_spec.constraints
        if not constraints or self.model is None:
            return None
        return ActionFilter(constraints, self.model, self.encoder, self.policy)

    def make_planner(self, model_bundle: ModelBundle, batch_size: int) -> Planner | SequencePlanner:
        """Returns the planner for `batch_size` envs that suits the actions and the model."""
        hparams = self.run_spec.hparams
        model = model_bundle.model
        limits = self.run_spec.constraints
        constraints = StateConstraints(limits, model.encoder) if limits else None
        follows_policy = hparams.planner.rollout_agent_type == "policy"
        if self.encoder.actions.num_reals and follows_policy and model.make_mean_model() is not None:
            return SequencePlanner(model, self.encoder, self.policy, hparams, constraints)
        make_simulator = functools.partial(model_bundle.make_simulator, conservative=True)
        return Planner(make_simulator, self.encoder, self.policy, hparams, batch_size, constraints)

    def with_hparams(self, hparams: HParams) -> PolicyBundle:
        """Returns a bundle with the same networks and the settings `hparams`."""
        return dataclasses.replace(self, run_spec=dataclasses.replace(self.run_spec, hparams=hparams))

    def clone_architecture(self) -> PolicyBundle:
        """Returns a bundle with the same encoder and a new, untrained policy of the same architecture."""
        policy = make_policy(self.run_spec, self.encoder)
        if set(map(id, policy.variables)) & set(map(id, self.policy.variables)):
            raise UserError(
                "DQN and num_actors require a second policy with its own variables. "
                "Pass network or actor_critic as a callable, not as an instance."
            )
        return dataclasses.replace(self, policy=policy)

    def is_compatible_with(self, model_bundle: ModelBundle) -> bool:
        """Returns whether the policy can act on the states of the model in `model_bundle`.

        States in the env's units suit any policy. States that depend on the fitted encoder, such as object
        slots, require identical encoder weights.
        """
        model_encoder = model_bundle.model.encoder
        if _get_state_signature(self.encoder, self.run_spec) != _get_state_signature(
            model_encoder, model_bundle.run_spec
        ):
            return False
        return self.encoder.has_fit_independent_states or all(
            map(np.array_equal, self.encoder.variables, model_encoder.variables, strict=True)
        )


def _get_state_signature(encoder: Encoder, run_spec: RunSpec) -> tuple[object, ...]:
    return type(encoder), encoder.feature_spec, run_spec.preprocessor.space, run_spec.action_space


def _find_bundle(
    directory: PathLike, bundle_name: str, weights_pattern: str, overrides: Mapping[str, Any] | None
) -> tuple[RunSpec, list[Path]]:
    root = Path(directory).expanduser()
    for candidate in (root / bundle_name, root):
        weights_paths = sorted(candidate.glob(weights_pattern))
        spec_path = candidate / f"{bundle_name}.json"
        if weights_paths and spec_path.is_file():
            return RunSpec.load(spec_path).with_custom_components(overrides or {}), weights_paths
    model_spec_path = root / "world_model" / "world_model.json"
    if (
        bundle_name == "policy"
        and model_spec_path.is_file()
        and not RunSpec.load(model_spec_path).has_rewards
    ):
        reason = "its data has no rewards, so it has only a simulator. Train a new run on data with rewards"
    elif root.is_dir():
        reason = f"it has no {bundle_name}/{bundle_name}.json with a weights file"
    else:
        reason = "the directory does not exist"
    raise MissingCheckpointError(f"No trained {bundle_name.replace('_', ' ')} in {str(root)!r}: {reason}.")
