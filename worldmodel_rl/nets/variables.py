"""Names for the variables of a module tree.

A variable's name is the path of attributes and container keys that leads to it, such as
`policy/torsos/0/layers/1/bias`. In this library's modules, attributes that start with an underscore are
not followed: they hold transient state, or refer to objects that another module owns. In a user's module they
are followed, and name the variables that have no public path.
"""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from worldmodel_rl.core import nests

CAPTURED_ATTRIBUTE = "captured_variables"


class PathSegment(NamedTuple):
    """One step of a variable's path: the attribute, field, index or dict key `key` of `parent`."""

    parent: Any
    key: Any


type VariablePath = tuple[PathSegment, ...]


class _FrozenVariables:
    """Holds variables that are saved, but that `tf.Module.trainable_variables` must not list."""

    def __init__(self, variables: Sequence[tf.Variable]) -> None:
        self.variables = list(variables)


def iterate_variables(root: Any) -> Iterator[tuple[VariablePath, tf.Variable]]:
    """Yields the path and the variable for each variable under `root`, a nest of modules and variables."""
    entries = [(path, node) for path, node in _iterate_nodes(root, ()) if isinstance(node, tf.Variable)]
    public_ids = {id(variable) for path, variable in entries if not is_private_path(path)}
    for path, variable in entries:
        if not (is_private_path(path) and id(variable) in public_ids):
            yield path, variable


def is_private_path(path: VariablePath) -> bool:
    """Returns whether `path` contains a module's attribute that starts with an underscore."""
    return any(isinstance(parent, tf.Module) and key.startswith("_") for parent, key in path)


def track_captured_variables(module: tf.Module, run_module: Callable[[], Any]) -> None:
    """Adds the variables that `run_module` reads, and that have no path, to a public attribute of `module`.

    They are then trained and saved. A user's module has such variables in Keras sublayers, closures and plain
    objects, which `tf.Module` does not search. Tracing `run_module` also builds layers that are built lazily.
    """

    def run_without_outputs() -> None:
        run_module()

    traced = nests.make_tf_function(run_without_outputs, xla=False).get_concrete_function()
    named_ids = set(map(id, get_named_variables(module).values()))
    unnamed = {
        id(variable.handle): variable for variable in traced.variables if id(variable) not in named_ids
    }
    # `captured_inputs` is in order of first use, which is the same in every process.
    captured = [unnamed[id(handle)] for handle in traced.captured_inputs if id(handle) in unnamed]
    if not captured:
        return
    # Freezing a built Keras layer does not change the `trainable` flag of its `tf.Variable`s.
    frozen_ids = {
        id(weight.value)
        for _, node in _iterate_nodes(module, ())
        if isinstance(node, keras.Layer)
        for weight in node.non_trainable_weights
    }
    frozen = _FrozenVariables([variable for variable in captured if id(variable) in frozen_ids])
    others = [variable for variable in captured if id(variable) not in frozen_ids]
    setattr(module, CAPTURED_ATTRIBUTE, [frozen, *others])


def format_path(path: VariablePath) -> str:
    """Returns the name of the variable at `path`."""
    return "/".join(str(segment.key) for segment in path)


def get_named_variables(root: Any) -> dict[str, tf.Variable]:
    """Returns the variables under `root` by name. A shared variable appears under each of its names."""
    return {format_path(path): variable for path, variable in iterate_variables(root)}


def read_module[Value](module: Value) -> Value:
    """Returns a shallow copy of `module` in which each variable is replaced by a differentiable read of it.

    The gradient of a `tf.while_loop` stores every tensor that an iteration creates. Reading the weights
    before the loop avoids a copy of them for each iteration.
    """
    result: Any = module
    if isinstance(module, tf.Variable):
        result = tf.convert_to_tensor(module)
    elif isinstance(module, list):
        result = [read_module(item) for item in module]
    elif isinstance(module, tf.Module):
        result = copy.copy(module)
        public = {name: value for name, value in vars(module).items() if not name.startswith("_")}
        vars(result).update({name: read_module(value) for name, value in public.items()})
    return result


def _iterate_nodes(node: Any, path: VariablePath) -> Iterator[tuple[VariablePath, Any]]:
    """Yields `node` and its descendants in preorder. A reference back to an ancestor is not followed."""
    if any(segment.parent is node for segment in path):
        return
    yield path, node
    children: dict[Any, Any] = {}
    if isinstance(node, tf.Module | _FrozenVariables):
        # TensorFlow's own bookkeeping is in attributes that start with "_self_".
        skipped_prefix = "_" if type(node).__module__.startswith("worldmodel_rl.") else "_self_"
        children = {name: child for name, child in vars(node).items() if not name.startswith(skipped_prefix)}
    elif isinstance(node, Mapping):
        children = dict(node)
    elif isinstance(node, list | tuple):
        children = dict(zip(getattr(node, "_fields", range(len(node))), node, strict=True))
    for key, child in children.items():
        yield from _iterate_nodes(child, (*path, PathSegment(node, key)))
