"""The counters that a checkpoint stores."""

import math

import tensorflow as tf

from worldmodel_rl.replay.buffer import ReplayBuffer
from worldmodel_rl.stats.metrics import Metrics


class TrainingState(tf.Module):
    """The progress of a run at the end of its last completed epoch. Only `Trainer` updates it.

    Attributes:
        epochs: Number of completed epochs.
        replay_size: Number of rows (steps and resets) in the replay buffer.
        episodes: Number of completed episodes in the replay buffer.
        simulated_steps: Number of steps taken in the simulator.
        eval_steps: Number of real steps taken outside the budget, in test and evaluation episodes.
        seconds: Wall time and CPU time at the last checkpoint, with shape [2].
        best_return: The highest `real/return` of any epoch.
        epochs_without_improvement: Number of epochs with a `real/return` since `best_return` increased.
    """

    def __init__(self) -> None:
        self.epochs = tf.Variable(0, dtype=tf.int64)
        self.replay_size = tf.Variable(0, dtype=tf.int64)
        self.episodes = tf.Variable(0, dtype=tf.int64)
        self.simulated_steps = tf.Variable(0, dtype=tf.int64)
        self.eval_steps = tf.Variable(0, dtype=tf.int64)
        self.seconds = tf.Variable([0.0, 0.0], dtype=tf.float64)
        self.best_return = tf.Variable(-math.inf, dtype=tf.float64, trainable=False)
        self.epochs_without_improvement = tf.Variable(0)

    def count_epochs_without_improvement(self, metrics: Metrics) -> int:
        """Returns the value that `epochs_without_improvement` will have after the epoch of `metrics`."""
        mean_return = metrics.get("real/return")
        previous_count = int(self.epochs_without_improvement)
        if mean_return is None:
            return previous_count
        return 0 if mean_return > self.best_return else previous_count + 1

    def record_epoch(self, metrics: Metrics, replay: ReplayBuffer) -> None:
        """Advances the counters by the epoch that produced `metrics`."""
        self.epochs.assign_add(1)
        self.replay_size.assign(len(replay))
        self.episodes.assign(len(replay.episodes))
        self.simulated_steps.assign_add(int(metrics.get("imagined/steps", 0)))
        self.eval_steps.assign_add(int(metrics.get("test/steps", 0)) + int(metrics.get("eval/steps", 0)))
        self.epochs_without_improvement.assign(self.count_epochs_without_improvement(metrics))
        self.best_return.assign(max(metrics.get("real/return", -math.inf), float(self.best_return)))
