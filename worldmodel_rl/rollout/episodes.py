"""Episode counters that run inside the collector's loop."""

from typing import NamedTuple

import numpy as np
import tensorflow as tf


class RolloutSummary(NamedTuple):
    """The metrics of one `Collector.collect` call."""

    steps: int
    reward_per_step: float
    num_episodes: int
    mean_return: float  # Over the episodes that ended; NaN if none did.
    mean_length: float  # Likewise.


class EpisodeCounters(NamedTuple):
    """Running totals per env. They are float64, so that long episodes lose no reward to rounding."""

    # Totals of the episode in progress.
    episode_return: tf.Tensor  # [batch]
    episode_length: tf.Tensor  # [batch]
    # Totals since the start of the rollout.
    reward_sum: tf.Tensor  # [batch]
    return_sum: tf.Tensor  # [batch]
    length_sum: tf.Tensor  # [batch]
    episode_count: tf.Tensor  # [batch], int32
    returns: tf.Tensor  # [max_episodes, batch]: the returns of each env's first episodes

    @classmethod
    def make_empty(cls, batch_size: int, max_episodes: int) -> EpisodeCounters:
        """Returns zeroed counters that record the first `max_episodes` returns of each env."""
        zeros = tf.zeros([batch_size], tf.float64)
        return cls(
            episode_return=zeros,
            episode_length=zeros,
            reward_sum=zeros,
            return_sum=zeros,
            length_sum=zeros,
            episode_count=tf.zeros([batch_size], tf.int32),
            returns=tf.zeros([max_episodes, batch_size], tf.float64),
        )

    def add_step(self, reward: tf.Tensor, done: tf.Tensor) -> EpisodeCounters:
        """Returns the counters after a step with `reward` [batch]. Episodes end where `done` is true."""
        reward = tf.cast(reward, tf.float64)
        done_mask = tf.cast(done, tf.float64)
        episode_return = self.episode_return + reward
        episode_length = self.episode_length + 1
        episode_mask = tf.one_hot(self.episode_count, self.returns.shape[0], axis=0, dtype=tf.float64)
        return EpisodeCounters(
            episode_return=episode_return * (1 - done_mask),
            episode_length=episode_length * (1 - done_mask),
            reward_sum=self.reward_sum + reward,
            return_sum=self.return_sum + episode_return * done_mask,
            length_sum=self.length_sum + episode_length * done_mask,
            episode_count=self.episode_count + tf.cast(done, tf.int32),
            returns=self.returns + episode_mask * episode_return * done_mask,
        )

    def start_rollout(self, keep_episode: tf.Tensor) -> EpisodeCounters:
        """Returns zeroed counters that retain the episode in progress where `keep_episode` is true."""
        max_episodes, batch_size = self.returns.shape
        empty = EpisodeCounters.make_empty(batch_size, max_episodes)
        return empty._replace(
            episode_return=tf.where(keep_episode, self.episode_return, empty.episode_return),
            episode_length=tf.where(keep_episode, self.episode_length, empty.episode_length),
        )

    def get_first_returns(self, episode_counts: np.ndarray) -> list[float]:
        """Returns the returns of each env's first `episode_counts` [batch] episodes."""
        assert episode_counts.max() <= len(self.returns)
        is_selected = np.arange(len(self.returns))[:, None] < episode_counts
        return [float(episode_return) for episode_return in self.returns.numpy()[is_selected]]

    def summarize(self, length: int) -> RolloutSummary:
        """Returns the metrics of a rollout of `length` steps per env."""
        step_count = length * len(self.episode_count)
        num_episodes = int(np.sum(self.episode_count))
        return RolloutSummary(
            steps=step_count,
            reward_per_step=float(np.sum(self.reward_sum)) / max(step_count, 1),
            num_episodes=num_episodes,
            mean_return=float(np.sum(self.return_sum)) / num_episodes if num_episodes else np.nan,
            mean_length=float(np.sum(self.length_sum)) / num_episodes if num_episodes else np.nan,
        )


def split_episodes_across_envs(num_episodes: int, batch_size: int) -> np.ndarray:
    """Returns each env's quota [batch_size] of `num_episodes`.

    Taking the first `num_episodes` to end in any env would bias the sample toward short episodes.
    """
    return ((num_episodes + np.arange(batch_size)[::-1]) // batch_size).astype(np.int32)
