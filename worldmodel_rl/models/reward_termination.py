"""The head that predicts a step's reward and termination, conditioned on its next state."""

import numpy as np
import tensorflow as tf

from worldmodel_rl.core import random
from worldmodel_rl.models.experience import Experience, Transition
from worldmodel_rl.nets import distributions
from worldmodel_rl.nets.layers import Dense

_MAX_EXACT_REWARDS = 24
_MAX_REWARD_RANGES = 8
_CLASS_COUNT = _MAX_EXACT_REWARDS + _MAX_REWARD_RANGES
_MIN_EXACT_REWARD_FREQUENCY = 0.01
_CONTINUES, _LIFE_LOST, _TERMINATED = _TERMINATION_TYPES = range(3)
_MIN_LOG_SCALE = -6.0
_MAX_SAMPLED_LOG_SCALE = 20.0  # An infinite offset times the zero width of an exact class would be NaN.


def split_reward_classes(rewards: np.ndarray) -> list[np.ndarray]:
    """Partitions `rewards` into one class per frequent value, and ranges of the rest, split at wide gaps.

    Rewards such as 0, 1 and 10 are then predicted exactly, and a rare bonus does not widen the distribution
    of a dense reward. Classes are ordered by first occurrence, so that more data rarely changes the indices.
    """
    values, first_indices, inverse, counts = np.unique(
        rewards, return_index=True, return_inverse=True, return_counts=True
    )
    exact_indices = np.arange(len(values))
    if len(values) > _MAX_EXACT_REWARDS:
        exact_indices = np.argsort(-counts, kind="stable")[:_MAX_EXACT_REWARDS]
        count_threshold = max(2, _MIN_EXACT_REWARD_FREQUENCY * len(rewards))
        exact_indices = exact_indices[counts[exact_indices] > count_threshold]
    groups = list(exact_indices[:, None])
    range_indices = np.setdiff1d(np.arange(len(values)), exact_indices)
    if len(range_indices):
        gaps = np.diff(values[range_indices])
        gap_indices = np.argsort(-gaps)[: _MAX_REWARD_RANGES - 1]
        gap_indices = gap_indices[gaps[gap_indices] > values[range_indices].std()]
        groups += np.split(range_indices, 1 + np.sort(gap_indices))
    groups.sort(key=lambda group: first_indices[group].min())
    return [rewards[np.isin(inverse, group)] for group in groups]


class RewardTerminationHead(tf.Module):
    """Models a reward as a class and a logistic offset within that class, and termination as a category.

    Reward classes and termination types that do not occur in the data are never sampled.
    """

    def __init__(self, rng: np.random.Generator, input_size: int, members: int | None) -> None:
        output_size = 3 * _CLASS_COUNT + len(_TERMINATION_TYPES)
        self.output = Dense(rng, input_size, output_size, members=members, gain=0.1, is_output=True)
        self.class_min = tf.Variable(tf.zeros([_CLASS_COUNT]), trainable=False)
        self.class_max = tf.Variable(tf.zeros([_CLASS_COUNT]), trainable=False)
        self.class_mean = tf.Variable(tf.zeros([_CLASS_COUNT]), trainable=False)
        self.class_std = tf.Variable(tf.zeros([_CLASS_COUNT]), trainable=False)
        self.median_reward = tf.Variable(0.0, trainable=False)
        self.class_seen = tf.Variable(tf.range(_CLASS_COUNT) == 0, trainable=False)
        self.termination_seen = tf.Variable(tf.range(len(_TERMINATION_TYPES)) == _CONTINUES, trainable=False)

    def fit(self, experience: Experience) -> None:
        """Finds the reward classes and the termination types that occur in `experience`."""
        rewards, terminated, life_lost = experience.get_outcomes(experience.replay.get_step_indices())
        classes = split_reward_classes(rewards.astype(np.float64))
        for variable, statistic in (
            (self.class_min, np.min),
            (self.class_max, np.max),
            (self.class_mean, np.mean),
            (self.class_std, np.std),
        ):
            values = np.array([statistic(class_rewards) for class_rewards in classes], np.float32)
            variable.assign(np.pad(values, (0, _CLASS_COUNT - len(classes))))
        self.median_reward.assign(np.quantile(rewards, 0.5, method="lower"))
        self.class_seen.assign(np.arange(_CLASS_COUNT) < len(classes))
        self.termination_seen.assign(np.isin(_TERMINATION_TYPES, _encode_termination(terminated, life_lost)))

    def log_likelihood(self, hidden: tf.Tensor, transitions: Transition) -> tf.Tensor:
        """Returns the log-likelihood [...] of the rewards and terminations of `transitions`.

        `hidden` is [..., input_size].
        """
        class_logits, means, log_scales, termination_logits = self._compute_outputs(hidden)
        reward = transitions.reward[..., None]
        distance = tf.maximum(tf.maximum(self.class_min - reward, reward - self.class_max), 0.0)
        # An exact class takes precedence over a range that contains the same value.
        distance = tf.where((distance == 0) & (self.class_min == self.class_max), -1.0, distance)
        one_hot = tf.one_hot(tf.argmin(tf.where(self.class_seen, distance, np.inf), -1), _CLASS_COUNT)
        offset = tf.math.divide_no_nan(
            _select_entry(one_hot, reward - self.class_mean), _select_entry(one_hot, self.class_std)
        )
        log_scale = distributions.bounded_log_scale(_select_entry(one_hot, log_scales), _MIN_LOG_SCALE)
        offset_log_prob = distributions.logistic_log_prob(offset, _select_entry(one_hot, means), log_scale)
        termination = tf.one_hot(
            _encode_termination(transitions.terminated, transitions.life_lost), len(_TERMINATION_TYPES)
        )
        return (
            _select_entry(one_hot, tf.nn.log_softmax(class_logits))
            + tf.where(_select_entry(one_hot, self.class_max - self.class_min) > 0, offset_log_prob, 0.0)
            + _select_entry(termination, tf.nn.log_softmax(termination_logits))
        )

    def sample(self, hidden: tf.Tensor, seed: random.Seed) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        """Samples `reward`, `terminated` and `life_lost`, each [...], from `hidden` [..., input_size]."""
        class_seed, offset_seed, termination_seed = random.split(seed, 3)
        class_logits, means, log_scales, termination_logits = self._compute_outputs(hidden)
        one_hot = tf.one_hot(random.categorical(class_seed, class_logits), _CLASS_COUNT)
        log_scale = distributions.bounded_log_scale(_select_entry(one_hot, log_scales), _MIN_LOG_SCALE)
        mean = _select_entry(one_hot, means)
        offset = mean + tf.exp(tf.minimum(log_scale, _MAX_SAMPLED_LOG_SCALE)) * random.logistic(
            offset_seed, log_scale.shape
        )
        reward = _select_entry(one_hot, self.class_mean) + _select_entry(one_hot, self.class_std) * offset
        reward = tf.clip_by_value(
            reward, _select_entry(one_hot, self.class_min), _select_entry(one_hot, self.class_max)
        )
        termination = random.categorical(termination_seed, termination_logits)
        return reward, termination == _TERMINATED, termination == _LIFE_LOST

    def predict_mean(self, hidden: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        """Like `sample`, but returns the expected reward and the most probable termination type."""
        class_logits, means, _, termination_logits = self._compute_outputs(hidden)
        rewards = tf.clip_by_value(self.class_mean + self.class_std * means, self.class_min, self.class_max)
        termination = tf.argmax(termination_logits, axis=-1, output_type=tf.int32)
        reward = tf.reduce_sum(tf.nn.softmax(class_logits) * rewards, axis=-1)
        return reward, termination == _TERMINATED, termination == _LIFE_LOST

    def _compute_outputs(self, hidden: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor, tf.Tensor]:
        class_logits, means, log_scales, termination_logits = tf.split(
            self.output(hidden), [_CLASS_COUNT] * 3 + [-1], axis=-1
        )
        class_logits = tf.where(self.class_seen, class_logits, distributions.MASKED_LOGIT)
        termination_logits = tf.where(self.termination_seen, termination_logits, distributions.MASKED_LOGIT)
        return class_logits, means, log_scales, termination_logits


def _encode_termination(terminated: tf.Tensor, life_lost: tf.Tensor) -> tf.Tensor:
    return tf.where(terminated, _TERMINATED, tf.where(life_lost, _LIFE_LOST, _CONTINUES))


def _select_entry(one_hot: tf.Tensor, values: tf.Tensor) -> tf.Tensor:
    return tf.reduce_sum(one_hot * values, axis=-1)
