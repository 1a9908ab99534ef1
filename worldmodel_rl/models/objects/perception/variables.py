"""Non-trainable variables that hold fitted parameters."""

import tensorflow as tf


def make_state_variable(
    name: str, shape: tuple[int, ...], dtype: tf.DType = tf.float32, fill_value: float = 0
) -> tf.Variable:
    """Creates a variable that `fit` overwrites in place, so that traced functions stay valid."""
    return tf.Variable(tf.cast(tf.fill(shape, fill_value), dtype), trainable=False, name=name)
