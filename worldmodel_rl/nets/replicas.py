"""Data-parallel updates across devices and processes, through `tf.distribute`.

Each process holds the whole batch, and all weights as plain variables. Each replica computes the gradient of
its shard, and every process applies the same update. A checkpoint is thus independent of the replica count.
"""

import math
from collections.abc import Callable

import tensorflow as tf

from worldmodel_rl.core.nests import Nest

_ALL_GATHER_DTYPES = (tf.float32, tf.float64, tf.int32, tf.int64)


class Replicas:
    """The replicas of `strategy`. Without a strategy there is one replica, and every method is an identity.

    Attributes:
        count: The number of replicas in all processes.
        process_count: The number of processes.
        process_index: The index of this process.
    """

    def __init__(self, strategy: tf.distribute.Strategy | None = None, process_index: int = 0) -> None:
        self._strategy = strategy
        self._local_count = len(strategy.extended.worker_devices) if strategy else 1
        self.count: int = strategy.num_replicas_in_sync if strategy else 1
        self.process_count = self.count // self._local_count
        self.process_index = process_index

    def get_local_batch_size(self, batch_size: int) -> int:
        """Returns this process's part of the global `batch_size`, rounded up to equal shards."""
        if self.process_count == 1:
            return batch_size
        return math.ceil(batch_size / self.count) * self._local_count

    def run_and_average(self, function: Callable[[], tuple[Nest, Nest]]) -> tuple[Nest, Nest]:
        """Runs `function` on each replica.

        Returns:
            The mean of its first result over the replicas, and its second, which must be equal on all.
        """
        if not self._strategy:
            return function()
        per_replica, shared = self._strategy.run(function)
        leaves = tf.nest.flatten(per_replica)
        means = self._strategy.extended.batch_reduce_to("MEAN", [(leaf, leaf) for leaf in leaves])
        averaged = tf.nest.pack_sequence_as(per_replica, self._get_first_result(means))
        return averaged, self._get_first_result(shared)

    def shard_batch(self, batch: Nest, weight: tf.Tensor) -> tuple[Nest, tf.Tensor]:
        """Returns this replica's shard of `batch` and `weight` along axis 1. Padding has weight 0.

        Tensors of `batch` that have another size along that axis are passed whole. Call it inside
        `run_and_average`.
        """
        if not self._strategy:
            return batch, weight
        batch_size = weight.shape[1]
        shard_size = math.ceil(batch_size / self.count)
        indices = _get_replica_index() * shard_size + tf.range(shard_size)
        wrapped_indices = tf.ensure_shape(indices % batch_size, [shard_size])
        batch, weight = tf.nest.map_structure(
            lambda leaf: tf.gather(leaf, wrapped_indices, axis=1) if leaf.shape[1] == batch_size else leaf,
            (batch, weight),
        )
        return batch, tf.where(indices < batch_size, weight, 0.0)

    def all_reduce_sum(self, value: tf.Tensor) -> tf.Tensor:
        """Returns the differentiable sum of `value` over the replicas. Call it inside `run_and_average`."""
        return tf.distribute.get_replica_context().all_reduce("SUM", value) if self._strategy else value

    def all_gather_batch(self, shard: tf.Tensor, batch_size: int) -> tf.Tensor:
        """Inverts `shard_batch` for a batch of `batch_size`. Call it inside `run_and_average`."""
        if not self._strategy:
            return shard
        shape = [shard.shape[0], batch_size, *shard.shape[2:]]
        if not shard.shape.num_elements():
            return tf.zeros(shape, shard.dtype)
        value = tf.stop_gradient(shard) if shard.dtype in _ALL_GATHER_DTYPES else tf.cast(shard, tf.int64)
        gathered = tf.distribute.get_replica_context().all_gather(value, axis=1)
        return tf.ensure_shape(tf.cast(gathered[:, :batch_size], shard.dtype), shape)

    def gather_rollouts(self, rollout: Nest) -> Nest:
        """Concatenates the `rollout` [time, batch, ...] of every process along the batch axis."""
        if not self._strategy or self.process_count == 1:
            return rollout

        def gather_leaf(leaf: tf.Tensor) -> tf.Tensor:
            shard_size = leaf.shape[1] // self._local_count
            start_index = _get_replica_index() % self._local_count * shard_size
            shard = tf.gather(leaf, start_index + tf.range(shard_size), axis=1)
            return self.all_gather_batch(shard, shard_size * self.count)

        return self._get_first_result(self._strategy.run(lambda: tf.nest.map_structure(gather_leaf, rollout)))

    def _get_first_result(self, per_replica: Nest) -> Nest:
        assert self._strategy
        return self._strategy.experimental_local_results(per_replica)[0]


SINGLE_REPLICA = Replicas()


def _get_replica_index() -> tf.Tensor:
    return tf.cast(tf.distribute.get_replica_context().replica_id_in_sync_group, tf.int32)
