"""Traces a function in one process, and runs its graph in another process that has none of its objects."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from worldmodel_rl.core import nests
from worldmodel_rl.core.nests import Nest

type Leaves = Sequence[np.ndarray]


class GraphSnapshot(NamedTuple):
    """A serialized `GraphDef` with the current values of what it captures. Strings are its tensor names."""

    graph_def: bytes
    input_names: dict[str, list[str]]  # The leaves of each named input.
    output_names: dict[str, list[str]]
    constants: dict[str, np.ndarray]
    weights: dict[str, np.ndarray]


class TracedFunction:
    """Traces `function`, which maps nests by name to nests by name, for `input_specs`."""

    def __init__(
        self, function: Callable[[dict[str, Nest]], dict[str, Nest]], input_specs: Mapping[str, Nest]
    ) -> None:
        self._input_names: dict[str, list[str]] = {}

        def run_function(inputs: dict[str, Nest]) -> dict[str, Nest]:
            self._input_names = _get_tensor_names(inputs)
            return function(inputs)

        traced = nests.make_tf_function(run_function, xla=False).get_concrete_function(dict(input_specs))
        self._traced = traced
        self._graph_def = traced.graph.as_graph_def().SerializeToString()
        self._output_names = _get_tensor_names(
            tf.nest.pack_sequence_as(traced.structured_outputs, traced.outputs)
        )

    def take_snapshot(self) -> GraphSnapshot:
        """Returns the graph with the current values of its variables."""
        variables = {id(variable.handle): variable for variable in self._traced.variables}
        constants = {}
        weights = {}
        for captured, placeholder in self._traced.graph.captures:
            if captured.dtype == tf.resource:
                weights[placeholder.name] = np.asarray(variables[id(captured)].numpy())
            else:
                constants[placeholder.name] = np.asarray(captured.numpy())
        return GraphSnapshot(self._graph_def, self._input_names, self._output_names, constants, weights)


class GraphRunner:
    """Runs the graph of the latest snapshot on the calling thread, on the CPU.

    Attributes:
        zero_inputs: Zeros for each input. An axis of unknown size is empty.
    """

    def __init__(self) -> None:
        self.zero_inputs: dict[str, Leaves] = {}
        self._graph_def = b""
        self._session: Any = None

    def load_snapshot(self, snapshot: GraphSnapshot) -> None:
        """Assigns the weights. A new graph is also optimized and compiled, mostly without the GIL."""
        is_new_graph = snapshot.graph_def != self._graph_def
        if is_new_graph:
            self._import_graph(snapshot)
        feeds = {self._weight_inputs[name]: value for name, value in snapshot.weights.items()}
        self._session.run(self._assign_weights, feeds)
        if is_new_graph:
            self.run_graph(self.zero_inputs)

    def run_graph(self, inputs: Mapping[str, Leaves]) -> dict[str, Leaves]:
        """Returns the leaves of each output for the leaves of each input."""
        feeds = {
            tensor: value
            for name, tensors in self._inputs.items()
            for tensor, value in zip(tensors, inputs[name], strict=True)
        }
        return dict(self._session.run(self._outputs, feeds))

    def close(self) -> None:
        """Releases the graph."""
        if self._session:
            self._session.close()

    def _import_graph(self, snapshot: GraphSnapshot) -> None:
        self.close()
        with tf.Graph().as_default() as graph:
            with tf.name_scope("captured_by_function"):
                captures = {name: tf.constant(value) for name, value in snapshot.constants.items()}
                self._weight_inputs = {}
                assignments = []
                for name, value in snapshot.weights.items():
                    captures[name] = handle = tf.raw_ops.VarHandleOp(
                        dtype=value.dtype, shape=value.shape, shared_name=name
                    )
                    self._weight_inputs[name] = weight = tf.compat.v1.placeholder(value.dtype, value.shape)
                    assignments.append(tf.raw_ops.AssignVariableOp(resource=handle, value=weight))
                self._assign_weights = tf.group(assignments)
            graph_def = tf.compat.v1.GraphDef.FromString(snapshot.graph_def)
            tf.graph_util.import_graph_def(graph_def, captures, name="")
        self._inputs = tf.nest.map_structure(graph.get_tensor_by_name, snapshot.input_names)
        self._outputs = tf.nest.map_structure(graph.get_tensor_by_name, snapshot.output_names)
        self.zero_inputs = tf.nest.map_structure(
            lambda tensor: np.zeros([size or 0 for size in tensor.shape], tensor.dtype.as_numpy_dtype),
            self._inputs,
        )
        # A negative thread count runs the ops on the caller's thread.
        config = tf.compat.v1.ConfigProto(
            inter_op_parallelism_threads=-1, device_count={"GPU": 0}, allow_soft_placement=True
        )
        self._session = tf.compat.v1.Session(graph=graph, config=config)
        self._graph_def = snapshot.graph_def


def _get_tensor_names(tensors: Mapping[str, Nest]) -> dict[str, list[str]]:
    return {name: [tensor.name for tensor in tf.nest.flatten(nest)] for name, nest in tensors.items()}
