"""Operations on nests of tensors: arbitrarily nested tuples, named tuples and dicts."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

type Nest = Any

_VALUE_DTYPE_ATTRIBUTE = "value_dtype"


def where(mask: tf.Tensor, if_true: Nest, if_false: Nest) -> Nest:
    """Selects the rows of `if_true` where `mask` [batch] is true, and those of `if_false` elsewhere."""

    def select_rows(first: tf.Tensor, second: tf.Tensor) -> tf.Tensor:
        return tf.where(mask[(..., *[None] * (first.shape.rank - mask.shape.rank))], first, second)

    return tf.nest.map_structure(select_rows, if_true, if_false)


def gather(nest: Nest, indices: tf.Tensor, axis: int = 0) -> Nest:
    """Gathers `indices` along `axis` from each tensor of `nest`."""
    return tf.nest.map_structure(lambda leaf: tf.gather(leaf, indices, axis=axis), nest)


def index(nest: Nest, key: Any) -> Nest:
    """Returns `leaf[key]` for each tensor or array of `nest`."""
    return tf.nest.map_structure(lambda leaf: leaf[key], nest)


def reshape_leading(nest: Nest, num_axes: int, shape: Sequence[int]) -> Nest:
    """Reshapes the first `num_axes` axes of each tensor of `nest` to `shape`."""
    return tf.nest.map_structure(lambda leaf: tf.reshape(leaf, [*shape, *leaf.shape[num_axes:]]), nest)


def zeros(spec: Nest, *leading_shape: int) -> Nest:
    """Returns zeros for the element `spec`, with `leading_shape` prepended to each shape."""
    return tf.nest.map_structure(lambda leaf: tf.zeros([*leading_shape, *leaf.shape], leaf.dtype), spec)


def get_element_spec(nest: Nest) -> Nest:
    """Returns the specs of one element of the batch `nest`."""
    return tf.nest.map_structure(lambda leaf: tf.TensorSpec(leaf.shape[1:], leaf.dtype), nest)


def infer_output_spec(function: Callable[[], Nest]) -> Nest:
    """Returns the specs of one element of the batch that `function` returns, by tracing it."""
    return get_element_spec(make_tf_function(function).get_concrete_function().structured_outputs)


def make_batch_spec(spec: Nest, *leading_shape: int | None) -> Nest:
    """Returns the element `spec` with `leading_shape` prepended to each shape."""
    return tf.nest.map_structure(lambda leaf: tf.TensorSpec([*leading_shape, *leaf.shape], leaf.dtype), spec)


def to_numpy(nest: Nest) -> Nest:
    """Returns writable NumPy copies of the tensors of `nest`."""
    return tf.nest.map_structure(np.array, nest)


def stack(nests: Sequence[Nest]) -> Nest:
    """Stacks `nests` into one nest of arrays with a leading batch axis."""
    return tf.nest.map_structure(lambda *leaves: np.stack(leaves), *nests)


def unstack(nest: Nest) -> list[Nest]:
    """Splits the batch `nest` into one nest of arrays per element."""
    arrays = to_numpy(nest)
    return [index(arrays, row_index) for row_index in range(len(tf.nest.flatten(arrays)[0]))]


def make_variables(nest: Nest) -> Nest:
    """Returns non-trainable variables initialized to the values of `nest`.

    An int32 value is stored as int64, and `read_variables` casts it back. TensorFlow places int32 variables
    in host memory, so a function that is compiled for a GPU cannot capture them.
    """

    def make_variable(leaf: Any) -> tf.Variable:
        value = tf.convert_to_tensor(leaf)
        variable = tf.Variable(
            tf.cast(value, tf.int64) if value.dtype == tf.int32 else value, trainable=False
        )
        setattr(variable, _VALUE_DTYPE_ATTRIBUTE, value.dtype)
        return variable

    return tf.nest.map_structure(make_variable, nest)


def read_variables(variables: Nest) -> Nest:
    """Returns the values of the nest `variables`, in the dtypes that `make_variables` received."""
    return tf.nest.map_structure(
        lambda leaf: _cast_to_value_dtype(leaf, tf.convert_to_tensor(leaf)), variables
    )


def gather_variables(variables: Nest, indices: tf.Tensor) -> Nest:
    """Returns the rows `indices` of `read_variables(variables)`, without reading the other rows."""
    return tf.nest.map_structure(lambda leaf: _cast_to_value_dtype(leaf, tf.gather(leaf, indices)), variables)


def assign_variables(variables: Nest, values: Nest) -> None:
    """Assigns the nest `values` to the matching nest `variables`."""
    for variable, value in zip(tf.nest.flatten(variables), tf.nest.flatten(values), strict=True):
        variable.assign(tf.cast(value, tf.int64) if variable.dtype == tf.int64 else value)


def make_tf_function(function: Callable[..., Any], *, xla: bool = True, signature: Nest = None) -> Any:
    """Wraps `function` in `tf.function` without AutoGraph, compiled if `xla`, for the input `signature`."""
    return tf.function(function, jit_compile=xla, autograph=False, input_signature=signature)


def _cast_to_value_dtype(variable: tf.Variable, value: tf.Tensor) -> tf.Tensor:
    return tf.cast(value, getattr(variable, _VALUE_DTYPE_ATTRIBUTE, value.dtype))
