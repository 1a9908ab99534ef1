"""`Agent` and `load_agent`: a trained policy for use in the caller's own control loop."""

import copy
import dataclasses
import functools
import heapq
from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf
from gymnasium import Space

from worldmodel_rl.config.hparams import get_setting_names
from worldmodel_rl.config.setting import Group
from worldmodel_rl.core import multi_agent, nests, random, spaces
from worldmodel_rl.core.coding import Flat, make_space_spec
from worldmodel_rl.core.errors import UserError
from worldmodel_rl.core.files import PathLike
from worldmodel_rl.core.nests import Nest
from worldmodel_rl.deploy.agent_monitor import AgentMonitor
from worldmodel_rl.deploy.agent_state import REWARD_SPACE, AgentState, select_temperature
from worldmodel_rl.deploy.model_control import ModelControl, validate_future_exogenous
from worldmodel_rl.deploy.range_monitor import RangeMonitor
from worldmodel_rl.envs.gym import action_masks
from worldmodel_rl.envs.gym.types import Env
from worldmodel_rl.policies.policy_events import PolicyEvents
from worldmodel_rl.runs.bundles import ModelBundle, PolicyBundle
from worldmodel_rl.runs.env_factory import make_env
from worldmodel_rl.runs.resolve import apply_eval_overrides
from worldmodel_rl.runs.run_spec import validate_component_keywords
from worldmodel_rl.stats.metrics import Metrics


class Agent:
    """Maps observations of the env to actions in the env's action space. Create one with `load_agent`.

    The agent applies the preprocessing that it was trained with, and keeps the encoder's and the policy's
    state between calls of `act`. As a context manager, it calls `close` on exit.

    Args:
        policy_bundle: The trained encoder and policy.
        seed: The seed for sampled actions. The default is the run's seed.
        monitor: Records the trajectories and statistics, if given.
        preprocessed: Whether observations are already preprocessed, as the simulator's are.
        planner_model: The world model in which to plan each action, if any.

    Attributes:
        observation_space: The space of the observations that `act` accepts.
        action_space: The space of the actions that `act` returns.
        run_spec: The settings and spaces of the run that trained the policy.
        temperature: The default sampling temperature of `act`, at which the run's score was measured.
        env_settings: The default settings of `make_env`. `Run.agent` fills in those that it holds.
        intervened: Whether the last call of `act` replaced an action that could violate the constraints.
        is_out_of_distribution: Whether the last observation was far outside the range of the run's data.
    """

    def __init__(
        self,
        policy_bundle: PolicyBundle,
        seed: int | None = None,
        monitor: AgentMonitor | None = None,
        *,
        preprocessed: bool = False,
        planner_model: ModelBundle | None = None,
    ) -> None:
        run_spec = policy_bundle.run_spec
        self.run_spec = run_spec
        self.observation_space = run_spec.preprocessor.space if preprocessed else run_spec.observation_space
        self.action_space = run_spec.action_space
        self.temperature = policy_bundle.deployed_temperature
        self.env_settings: dict[str, Any] = {}
        self.intervened = False
        self.is_out_of_distribution = False
        self._range_monitor = RangeMonitor(policy_bundle)
        self._is_preprocessed = preprocessed
        self._policy_bundle = policy_bundle
        self._monitor = monitor
        self._rng = random.make_host_generator(run_spec.hparams.seed if seed is None else seed, "agent")
        self._state = nests.make_variables(AgentState.make_initial(policy_bundle))
        # The policy's input state at the last call of `act`, from which `candidates` recomputes its output.
        self._previous_recurrent_state = nests.make_variables(policy_bundle.policy.initial_state(1))
        self._control = None
        if planner_model or policy_bundle.model is not None:
            self._control = ModelControl(
                policy_bundle, planner_model, self._state, self._previous_recurrent_state
            )
        self._is_recurrent = policy_bundle.policy.is_recurrent
        self._is_episode_start = True
        self._has_acted = False
        self._actor_id: str | None = None
        self._info_mask: np.ndarray | None = None
        self._compiled_policy_step = nests.make_tf_function(self._run_policy_step)
        self._compiled_distribution = nests.make_tf_function(self._compute_distribution)
        self._compiled_acts = {preprocessed: self._trace_act(preprocessed)}
        self._compiled_to_action = nests.make_tf_function(policy_bundle.encoder.actions.to_action)

    def reset(self) -> None:
        """Makes the next call of `act` start a new episode.

        This is unnecessary if the last call of `act` had `terminated` or `truncated` set.
        """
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
        """Computes the action for `observation` and advances the agent's state.

        Args:
            observation: The latest observation of the env, or of the run's simulator.
            reward: The reward returned with `observation`. Except at the start of an episode, it is
                required by a recurrent policy, a recording and statistics.
            deterministic: True for the most likely action, and False for a sample at temperature 1.
            temperature: The sampling temperature, where 0 gives the most likely action. If neither this nor
                `deterministic` is given, it is the attribute `temperature`.
            terminated: The env's `terminated` flag. If true, the next call starts a new episode.
            truncated: The env's `truncated` flag. If true, the next call starts a new episode.
            info: The env's info dict, which supplies the action mask, events and recorded values.
            last_action: The action that led to `observation`, if it differs from the one returned last.
            actor: For a PettingZoo env, the ID of the agent that `observation` belongs to.
            exogenous: [steps, exogenous columns]: the known values of the next observations, for any number
                of steps. The planner and the constraints use them, and the policy alone does not.

        Returns:
            An action in `action_space`, or only the action of `actor` if that is given.

        Raises:
            UserError: If `observation`, `last_action` or `exogenous` does not match its space, `reward` is
                missing or not finite, `temperature` is invalid, or `actor` is unknown or is given while
                recording or collecting statistics.
        """
        info = info or {}
        is_preprocessed = self._is_preprocessed or self.run_spec.preprocessor.is_output(observation)
        observation = self._prepare_observation(observation, info, actor, is_preprocessed)
        valid_reward = self._validate_reward(reward)
        temperature = select_temperature(deterministic, temperature, self.temperature)
        if exogenous is not None:
            exogenous = validate_future_exogenous(self.run_spec, exogenous)
        if last_action is not None:
            last_action = spaces.validate_value(self.action_space, last_action, "The last action")
            nests.assign_variables(self._state.last_action, nests.index(last_action, None))
        if monitor := self._monitor:
            if last_action is not None:
                monitor.last_action = last_action
            if self._is_episode_start:
                monitor.record_reset(observation, info)
            else:
                monitor.record_step(observation, valid_reward, bool(terminated), bool(truncated), info)
        # The overhead per input tensor is comparable to a small policy's run time, so the scalars are packed.
        seed = self._rng.integers(2**53)
        scalars = np.array([valid_reward, self._is_episode_start, temperature, seed], np.float64)
        inputs = (*spaces.flatten_value(self.observation_space, observation), scalars)
        if is_preprocessed not in self._compiled_acts:
            self._compiled_acts[is_preprocessed] = self._trace_act(is_preprocessed)
        action_leaves, event_tensors = self._compiled_acts[is_preprocessed](
            *map(tf.convert_to_tensor, inputs)
        )
        self.is_out_of_distribution = self._range_monitor.check_observation(observation)
        if self._control:
            action_leaves, self.intervened = self._control.revise_action(
                valid_reward,
                self._is_episode_start,
                temperature,
                int(self._rng.integers(2**53)),
                info,
                exogenous,
            )
        action = spaces.unflatten_value(self.action_space, (leaf.numpy() for leaf in action_leaves))
        action = self._enforce_info_mask(action, info)
        self._is_episode_start = bool(terminated or truncated)
        self._has_acted = True
        self._actor_id = actor
        if monitor:
            monitor.last_action = copy.deepcopy(action)
            monitor.intervened = self.intervened
            event_arrays = [tensor.numpy() for tensor in event_tensors]
            monitor.record_policy_events(self._policy_events.decode_events(event_arrays))
        return self._select_actor_action(action)

    def candidates(self, count: int = 3) -> list[tuple[Any, float]]:
        """Returns the policy's most likely actions for the observation of the last call of `act`.

        Args:
            count: The maximum number of actions.

        Returns:
            `(action, probability)` pairs in descending order of probability. Continuous components are at
            their mode in every action. Masked actions are excluded.

        Raises:
            UserError: If `act` has not been called, or `count` is not a positive integer.
        """
        if not self._has_acted:
            raise UserError("Call act() before candidates().")
        if not isinstance(count, int | np.integer) or count < 1:
            raise UserError(f"count must be a positive integer, got {count!r}.")
        mean, probabilities = self._compiled_distribution()
        choice_sizes = self._policy_bundle.encoder.actions.choice_sizes
        # A beam search over the discrete components. It is exact, because they are independent.
        beam: list[tuple[float, tuple[int, ...]]] = [(1.0, ())]
        boundaries = np.cumsum(choice_sizes, dtype=int)
        marginals = np.split(probabilities.numpy()[0], boundaries)[:-1]
        if self._info_mask is not None:
            masks = np.split(self._info_mask, boundaries)[:-1]
            marginals = [*map(action_masks.compute_executed_probabilities, marginals, masks, strict=True)]
        for marginal in marginals:
            extensions = (
                (prefix_probability * probability, (*prefix, index))
                for prefix_probability, prefix in beam
                for index, probability in enumerate(marginal.tolist())
                if probability
            )
            beam = heapq.nlargest(count, extensions)
        candidates = []
        for probability, indices in beam:
            [action] = nests.unstack(self._compiled_to_action(Flat(mean, tf.constant([indices], tf.int32))))
            candidates.append((self._select_actor_action(action), probability))
        return candidates

    def statistics(self) -> Metrics:
        """Returns the metrics of the steps since the previous call, and resets them.

        Returns:
            Episode returns and lengths, events, and observation and action summaries, by metric key.

        Raises:
            UserError: If the agent was not loaded with `statistics=True`.
        """
        if not (self._monitor and self._monitor.statistics):
            raise UserError("Statistics are disabled. To enable them, pass statistics=True to load_agent().")
        return self._monitor.statistics.pop_metrics()

    def close(self) -> None:
        """Flushes and closes the recording, if there is one. The agent remains usable."""
        if self._monitor:
            self._monitor.close()

    def __enter__(self) -> Agent:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def make_env(self, **settings: Any) -> Env:
        """Creates the env that the run's settings specify.

        Args:
            **settings: Settings that have to be passed again, such as a function in `wrappers`.

        Returns:
            A new env with the run's wrappers and options, full episodes and unclipped rewards. Wrappers such
            as `NormalizeObservation` have their statistics from training.

        Raises:
            UserError: If the settings specify no env, as when the run was given a callable or an instance,
                or the env cannot be created.
        """
        hparams = apply_eval_overrides(self.run_spec.hparams, None, self.env_settings | settings)
        return self.prepare_env(make_env(hparams, evaluation=True))

    def prepare_env(self, env: Env) -> Env:
        """Restores and freezes the statistics from training in wrappers such as `NormalizeObservation`.

        Args:
            env: An env that the caller has created, with the same wrappers as in training.

        Returns:
            `env`, or a wrapper of it that has the agent's spaces.

        Raises:
            UserError: If the spaces of `env` are incompatible with the run's.
        """
        return self._policy_bundle.prepare_env(env)

    def _validate_reward(self, reward: float | None) -> float:
        """Returns `reward` as a float. A missing reward is 0 only if nothing reads it."""
        if reward is not None:
            return float(spaces.validate_value(REWARD_SPACE, reward, "The reward"))
        is_recording = self._monitor and self._monitor.is_active
        if not self._is_episode_start and (is_recording or self._is_recurrent):
            reader = "The recording or the statistics" if is_recording else "The recurrent policy"
            raise UserError(
                f"{reader} cannot continue without the env's reward. Call act(observation, reward), "
                "or call reset() first if this observation starts an episode."
            )
        return 0.0

    def _prepare_observation(
        self, observation: Any, info: Mapping[str, Any], actor: str | None, is_preprocessed: bool
    ) -> Any:
        """Builds and validates the full observation: the joint one for `actor`, with any action mask."""
        space = self._get_input_space(is_preprocessed)
        if is_preprocessed and self._monitor:
            raise UserError("record and statistics require the env's own images, not the simulator's frames.")
        if actor is not None:
            if self._monitor:
                raise UserError(
                    f"An episode cannot be recorded with actor={actor!r}. Use the env from agent.make_env() "
                    "and omit actor."
                )
            observation = multi_agent.make_single_agent_observation(
                actor, observation, info, space, self.action_space
            )
        elif spaces.ACTION_MASK in info:
            observation = action_masks.add_action_mask(info, observation, space)
        return spaces.validate_value(space, observation, "The observation")

    def _enforce_info_mask(self, action: Any, info: Mapping[str, Any]) -> Any:
        """Replaces a masked `action` as in training, if the mask is in `info` and is not observed."""
        self._info_mask = None
        if self.run_spec.hparams.action_masks is None and spaces.ACTION_MASK in info:
            self._info_mask = action_masks.parse_action_mask(info[spaces.ACTION_MASK], self.action_space)
        if self._info_mask is None:
            return action
        return action_masks.replace_masked_action(self.action_space, action, self._info_mask, self._rng)

    def _get_input_space(self, is_preprocessed: bool) -> Space[Any]:
        return self.run_spec.preprocessor.space if is_preprocessed else self.run_spec.observation_space

    def _trace_act(self, is_preprocessed: bool) -> Any:
        observation_specs = tf.nest.flatten(make_space_spec(self._get_input_space(is_preprocessed)))
        return nests.make_tf_function(
            functools.partial(self._compute_action, is_preprocessed),
            xla=False,
            signature=[*observation_specs, tf.TensorSpec([4], tf.float64)],
        ).get_concrete_function()

    def _select_actor_action(self, action: Any) -> Any:
        return action if self._actor_id is None else action[str(self._actor_id)]

    def _compute_action(self, is_preprocessed: bool, *inputs: tf.Tensor) -> Nest:
        *leaves, scalars = inputs
        observation = nests.index(spaces.unflatten_value(self.observation_space, leaves), None)
        if not is_preprocessed:
            observation = self.run_spec.preprocessor(observation)
        observation_features = self._policy_bundle.encoder.encode_observation(observation)
        return self._compiled_policy_step(observation_features, scalars)

    def _run_policy_step(self, observation_features: Nest, scalars: tf.Tensor) -> Nest:
        reward = tf.cast(scalars[:1], tf.float32)
        is_episode_start = scalars[1:2] > 0
        temperature = tf.cast(scalars[2], tf.float32)
        seed = tf.cast(scalars[3], tf.uint64)
        bundle = self._policy_bundle
        state = nests.read_variables(self._state).apply_step(
            bundle, observation_features, reward, is_episode_start
        )
        features = bundle.encoder.features(state.encoder_state)
        recurrent_state, policy_step = bundle.policy.act(state.recurrent_state, features, temperature, seed)
        next_state = AgentState(state.encoder_state, recurrent_state, policy_step.action)
        nests.assign_variables(
            (self._state, self._previous_recurrent_state), (next_state, state.recurrent_state)
        )
        self._policy_events = PolicyEvents(bundle.policy, features, policy_step)
        return tf.nest.flatten(nests.index(policy_step.action, 0)), self._policy_events.tensors

    def _compute_distribution(self) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns the continuous means and the discrete probabilities for the last observation."""
        encoder = self._policy_bundle.encoder
        features = encoder.features(nests.read_variables(self._state.encoder_state))
        distribution = self._policy_bundle.policy(
            features, nests.read_variables(self._previous_recurrent_state)
        )[0]
        return distribution.mean, encoder.actions.compute_probabilities(distribution.logits)


def load_agent(
    directory: PathLike,
    seed: int | None = None,
    *,
    policy: str = "last",
    record: PathLike | None = None,
    statistics: bool = False,
    planner: bool = False,
    enforce_constraints: bool = True,
    **components: Any,
) -> Agent:
    """Loads a trained policy as an `Agent`.

    Args:
        directory: A run directory, or its `policy/` directory under any name.
        seed: The seed for sampled actions. The default is the run's seed.
        policy: Which epoch's policy to load: "last" or "best".
        record: A dataset directory in which to record every step. An existing dataset is appended to.
        statistics: Whether to collect the metrics that `Agent.statistics` returns.
        planner: Whether to select each action by planning in the run's world model.
        enforce_constraints: Whether to filter actions by the run's `constraints`, with its world model.
        **components: The custom `network`, `actor_critic` or `world_model` that the run was trained with,
            and `planner_*` settings.

    Returns:
        The agent, at the start of an episode.

    Raises:
        FileNotFoundError: If `directory` contains no trained policy, or lacks a required world model. The
            error is also a `UserError`.
        UserError: If `policy` or a keyword is invalid, a required custom component is missing, the weights
            are corrupt, or `record` is neither empty nor a dataset with the same spaces.
    """
    planner_names = get_setting_names(Group.PLANNER) & components.keys()
    planner_settings = {name: components.pop(name) for name in planner_names}
    if planner_settings and not planner:
        raise UserError(f"{min(planner_names)} requires planner=True.")
    policy_bundle = PolicyBundle.load(directory, validate_component_keywords(components), policy)
    policy_bundle = policy_bundle.with_hparams(policy_bundle.run_spec.hparams.replace(planner_settings))
    planner_model = None
    is_filtered = enforce_constraints and policy_bundle.run_spec.constraints
    if planner or is_filtered:
        model_bundle = policy_bundle.load_model(directory, components)
        policy_bundle = dataclasses.replace(policy_bundle, model=model_bundle.model if is_filtered else None)
        planner_model = model_bundle if planner else None
    monitor = AgentMonitor(policy_bundle.run_spec, record, statistics) if record or statistics else None
    return Agent(policy_bundle, seed, monitor, planner_model=planner_model)
