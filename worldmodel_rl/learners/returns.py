"""The return estimator that all learners and the planner share."""

import tensorflow as tf


def compute_gae(
    reward: tf.Tensor,
    value: tf.Tensor,
    next_value: tf.Tensor,
    terminated: tf.Tensor,
    truncated: tf.Tensor,
    gamma: float,
    lambda_: float,
) -> tf.Tensor:
    """Generalized advantage estimation (Schulman et al. 2016). All tensors are [time, batch, ...].

    Args:
        reward: The reward of each step.
        value: The value of the observation before each step.
        next_value: The value of the observation after each step, before any reset.
        terminated: Where the episode ends without bootstrapping.
        truncated: Where the episode or the trace ends and bootstraps from `next_value`.
        gamma: The discount factor.
        lambda_: The decay of the eligibility trace.

    Returns:
        The advantages. Adding `value` gives the lambda-returns.
    """
    td_error = reward + gamma * tf.where(terminated, 0.0, next_value) - value
    trace_decay = tf.where(terminated | truncated, 0.0, gamma * lambda_)
    return tf.scan(
        lambda next_advantage, step: step[0] + step[1] * next_advantage,
        (td_error, trace_decay),
        initializer=tf.zeros_like(td_error[0]),
        reverse=True,
    )
