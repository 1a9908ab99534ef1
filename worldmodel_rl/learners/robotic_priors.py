"""The four robotic priors on a learned state representation (Jonschkowski and Brock 2015)."""

import tensorflow as tf

from worldmodel_rl.learners.reductions import compute_weighted_mean

PRIOR_NAMES = ("temporal_coherence", "proportionality", "causality", "repeatability")
# Continuous actions up to about a sixth of their range apart count as equal.
_ACTION_KERNEL_SCALE = 8.0


def compute_prior_losses(
    state: tf.Tensor, next_state: tf.Tensor, action: tf.Tensor, reward: tf.Tensor, mask: tf.Tensor
) -> dict[str, tf.Tensor]:
    """Returns each prior's scalar loss, by name. The pairwise priors compare steps with similar actions.

    Args:
        state: The representation before each step, [steps, size].
        next_state: The representation after each step, [steps, size].
        action: The features of each action, [steps, action features].
        reward: [steps].
        mask: [steps]: 1.0 for valid steps, and 0.0 otherwise.
    """
    delta = next_state - state
    squared_norm = tf.reduce_sum(tf.square(delta), axis=-1)
    norm = tf.sqrt(squared_norm + 1e-12)
    pair_weights = mask * mask[:, None] * (1 - tf.eye(mask.shape[0]))
    pair_weights *= tf.exp(-_ACTION_KERNEL_SCALE * _compute_squared_distances(action))
    similarity = tf.exp(-_compute_squared_distances(state))
    losses = (
        compute_weighted_mean(squared_norm, mask),
        compute_weighted_mean(tf.square(norm - norm[:, None]), pair_weights),
        compute_weighted_mean(similarity, pair_weights * tf.cast(reward != reward[:, None], tf.float32)),
        compute_weighted_mean(similarity * _compute_squared_distances(delta), pair_weights),
    )
    return dict(zip(PRIOR_NAMES, losses, strict=True))


def _compute_squared_distances(vectors: tf.Tensor) -> tf.Tensor:
    """Returns the squared Euclidean distances [n, n] between the rows of `vectors` [n, size]."""
    squared_norm = tf.reduce_sum(tf.square(vectors), axis=-1)
    return tf.nn.relu(
        squared_norm + squared_norm[:, None] - 2 * tf.matmul(vectors, vectors, transpose_b=True)
    )
