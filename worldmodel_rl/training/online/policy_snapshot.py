"""The policy as the training subprocess sends it, and as the caller's process runs it without tracing."""

import functools
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from worldmodel_rl.core import nests
from worldmodel_rl.core.coding import make_space_spec
from worldmodel_rl.core.nests import Nest
from worldmodel_rl.deploy.agent_state import AgentState
from worldmodel_rl.learners.lookahead import FutureExogenous
from worldmodel_rl.policies.exploration import ExplorationPolicy, compute_exploration_share
from worldmodel_rl.runs.bundles import PolicyBundle
from worldmodel_rl.training.online.graph_function import GraphRunner, GraphSnapshot, Leaves, TracedFunction


class PolicySnapshot(NamedTuple):
    """The policy after an epoch, with the state of its exploration."""

    step_graph: GraphSnapshot
    filter_graph: GraphSnapshot | None  # None without constraints.
    excitation: float  # See `BaselineSupervisor`.
    is_policy_in_control: bool  # See `BaselineSupervisor`.


class PolicyInput(NamedTuple):
    """One observation, with the action and the reward that led to it. Leaves have no batch axis."""

    observation: Leaves
    last_action: Leaves
    reward: float
    is_first: bool
    temperature: float
    seed: int


class PolicyOutput(NamedTuple):
    """The result of a `PolicyInput`. Leaves have no batch axis."""

    stored_observation: Leaves  # After preprocessing.
    policy_action: Leaves
    exploratory_action: Leaves


class PolicyTracer:
    """Traces one step of `bundle` once, and takes snapshots of it as its weights change."""

    def __init__(self, bundle: PolicyBundle) -> None:
        self.bundle = bundle
        run_spec = bundle.run_spec
        self._exploration = ExplorationPolicy(bundle.policy, bundle.encoder.actions, run_spec.hparams, 1)
        initial_state = (AgentState.make_initial(bundle), self._exploration.initial_state(1))
        input_specs = {
            "observation": make_space_spec(run_spec.observation_space),
            "last_action": make_space_spec(run_spec.action_space),
            "state": tf.nest.map_structure(tf.TensorSpec.from_tensor, initial_state),
            "scalars": tf.TensorSpec([4], tf.float64),
        }
        self._step_function = TracedFunction(self._compute_step, input_specs)
        self._action_filter = bundle.make_action_filter()
        self._filter_specs = {
            "state": input_specs["state"],
            "episode_start_state": input_specs["state"],
            "action": input_specs["last_action"],
            "baseline_action": input_specs["last_action"],
            "exogenous": tf.TensorSpec([None, len(run_spec.exogenous_columns)], tf.float64),
            "seed": tf.TensorSpec([], tf.uint64),
        }
        # One graph for each case, because a branch would be compiled only when it is first taken, in `act`.
        self._filter_functions: dict[bool, TracedFunction] = {}

    def take_snapshot(self, progress: float, min_epsilon: float) -> PolicySnapshot:
        """Returns the current policy. The arguments are those of `ExplorationPolicy.update_schedule`."""
        self._exploration.update_schedule(progress, min_epsilon)
        baseline = self.bundle.policy.baseline
        return PolicySnapshot(
            self._step_function.take_snapshot(),
            self._take_filter_snapshot() if self._action_filter else None,
            compute_exploration_share(self.bundle.run_spec.hparams, progress),
            bool(baseline and baseline.is_policy_in_control),
        )

    def _take_filter_snapshot(self) -> GraphSnapshot:
        is_trained = bool(self.bundle.is_model_trained)
        if is_trained not in self._filter_functions:
            function = functools.partial(self._filter_action, is_trained)
            self._filter_functions[is_trained] = TracedFunction(function, self._filter_specs)
        return self._filter_functions[is_trained].take_snapshot()

    def _filter_action(self, is_model_trained: bool, inputs: dict[str, Nest]) -> dict[str, Nest]:
        action_filter = self._action_filter
        assert action_filter
        state = inputs["state"][0].encoder_state
        action = nests.index(inputs["action"], None)
        baseline_action = None
        if self.bundle.run_spec.hparams.baseline_policy is not None:
            baseline_action = nests.index(inputs["baseline_action"], None)
        if is_model_trained:
            known_values = inputs["exogenous"][: action_filter.horizon]
            known_count = tf.shape(known_values, tf.int64)[0]
            values = tf.pad(known_values, [[0, action_filter.horizon - known_count], [0, 0]])
            values = tf.reshape(values, [action_filter.horizon, 1, known_values.shape[1]])
            result = action_filter.filter_actions(
                state,
                action,
                inputs["seed"],
                baseline_action=baseline_action,
                exogenous=FutureExogenous(values, known_count),
            )
        else:
            start_state = inputs["episode_start_state"][0].encoder_state
            initial_values = action_filter.constraints.get_values(start_state)
            result = action_filter.restrict_actions(state, action, initial_values, baseline_action)
        return dict(nests.index(result._asdict(), 0))

    def _compute_step(self, inputs: dict[str, Nest]) -> dict[str, Nest]:
        bundle = self.bundle
        exploration = self._exploration
        scalars = inputs["scalars"]
        reward = tf.cast(scalars[:1], tf.float32)
        is_first = scalars[1:2] > 0
        temperature = tf.cast(scalars[2], tf.float32)
        seed = tf.cast(scalars[3], tf.uint64)
        last_action = nests.index(inputs["last_action"], None)
        observation = bundle.run_spec.preprocessor(nests.index(inputs["observation"], None))
        state, exploration_state = inputs["state"]
        state = state._replace(last_action=last_action).apply_step(
            bundle, bundle.encoder.encode_observation(observation), reward, is_first
        )
        encoder_state = bundle.encoder.record_outcome(state.encoder_state, reward, tf.zeros([1], tf.bool))
        state = state._replace(encoder_state=encoder_state)
        features = bundle.encoder.features(state.encoder_state)
        recurrent_state, policy_step = bundle.policy.act(state.recurrent_state, features, temperature, seed)
        exploration_state = nests.where(
            is_first,
            exploration.initial_state(1),
            exploration.record_transition(exploration_state, last_action, reward),
        )
        exploration_state, exploratory_step = exploration.act(exploration_state, features, temperature, seed)
        output = PolicyOutput(*nests.index((observation, policy_step.action, exploratory_step.action), 0))
        next_state = (state._replace(recurrent_state=recurrent_state), exploration_state)
        return {"state": next_state, **output._asdict()}


class PolicySession:
    """Runs a `PolicySnapshot`, and keeps its recurrent state.

    Attributes:
        snapshot: The argument of the last `load_snapshot`.
    """

    snapshot: PolicySnapshot

    def __init__(self) -> None:
        self._step_runner = GraphRunner()
        self._filter_runner = GraphRunner()
        self._state: Leaves = []
        self._episode_start_state: Leaves = []

    def load_snapshot(self, snapshot: PolicySnapshot) -> None:
        """Replaces the policy. The next step must start an episode."""
        self.snapshot = snapshot
        self._step_runner.load_snapshot(snapshot.step_graph)
        if snapshot.filter_graph:
            self._filter_runner.load_snapshot(snapshot.filter_graph)
        self._state = self._step_runner.zero_inputs["state"]

    def run_step(self, step: PolicyInput) -> PolicyOutput:
        """Advances the state by `step`, and returns the actions for its observation."""
        inputs = {
            "observation": step.observation,
            "last_action": step.last_action,
            "state": self._state,
            "scalars": [np.array([step.reward, step.is_first, step.temperature, step.seed], np.float64)],
        }
        outputs = self._step_runner.run_graph(inputs)
        self._state = outputs.pop("state")
        if step.is_first:
            self._episode_start_state = self._state
        return PolicyOutput(**outputs)

    def filter_action(
        self, action: Leaves, baseline_action: Leaves, exogenous: np.ndarray | None, seed: int
    ) -> tuple[Leaves, bool]:
        """Applies the constraints to an `action` for the last step. Returns the result, and if it intervened.

        `baseline_action` is ignored in a run without one. `exogenous` is from `validate_future_exogenous`.
        """
        if not self.snapshot.filter_graph:
            return action, False
        runner = self._filter_runner
        inputs = {
            "state": self._state,
            "episode_start_state": self._episode_start_state,
            "action": action,
            "baseline_action": baseline_action,
            "exogenous": runner.zero_inputs["exogenous"] if exogenous is None else [exogenous],
            "seed": [np.array(seed, np.uint64)],
        }
        outputs = runner.run_graph(inputs)
        return outputs["action"], bool(outputs["intervened"][0])

    def close(self) -> None:
        """Releases the graphs."""
        self._step_runner.close()
        self._filter_runner.close()
