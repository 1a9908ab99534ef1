"""The devices and worker processes of one run."""

import contextlib
import functools
import json
import os
from collections.abc import Iterator

import numpy as np
import tensorflow as tf

from worldmodel_rl.config.hparams import HParams
from worldmodel_rl.core.errors import UserError
from worldmodel_rl.learners.registry import get_learner_class
from worldmodel_rl.nets.replicas import Replicas

_PEER_FAILURE_ERRORS = (
    tf.errors.AbortedError,
    tf.errors.CancelledError,
    tf.errors.DeadlineExceededError,
    tf.errors.UnavailableError,
)


def is_chief() -> bool:
    """Returns whether this process owns the real env and the run directory."""
    _, worker_index = _parse_tf_config()
    return worker_index == 0


class Cluster:
    """The workers in `TF_CONFIG`, or else `num_devices` local devices.

    Create it before TensorFlow runs its first op.
    """

    def __init__(self, hparams: HParams) -> None:
        self._strategy = None
        self.replicas = Replicas()
        worker_count, worker_index = _parse_tf_config()
        if worker_count > 1 or hparams.num_devices > 1:
            _validate_data_parallelism(hparams)
        if worker_count > 1:
            self._strategy = _get_multi_worker_strategy()
            self.replicas = Replicas(self._strategy, worker_index)
        elif hparams.num_devices > 1:
            devices = _configure_local_devices(hparams.num_devices)
            self.replicas = Replicas(tf.distribute.MirroredStrategy(devices))

    def broadcast(self, message: bytes = b"") -> bytes:
        """Returns the chief's `message`. Every process must call this, and blocks until all have."""
        [size] = self._broadcast_array(np.array([len(message)]))
        padded_message = np.frombuffer(message.ljust(size + 8 - size % 8, b"\0"), np.int64)
        return self._broadcast_array(padded_message).tobytes()[:size]

    @contextlib.contextmanager
    def translate_peer_errors(self) -> Iterator[None]:
        """Converts the TensorFlow errors that a failed worker causes to a `UserError`."""
        try:
            yield
        except _PEER_FAILURE_ERRORS as error:
            if not self._strategy:
                raise
            raise UserError(
                f"Another worker has stopped or is unreachable ({type(error).__name__}). "
                "All real steps are saved. Run the same commands again to resume."
            ) from None

    def _broadcast_array(self, array: np.ndarray) -> np.ndarray:
        """Broadcasts the chief's int64 `array` by an all-reduce to which other replicas contribute zeros."""
        strategy = self._strategy
        assert strategy
        per_replica = strategy.experimental_distribute_values_from_function(
            lambda context: tf.constant(array * (context.replica_id_in_sync_group == 0), tf.int64)
        )
        return np.asarray(strategy.reduce("SUM", per_replica, axis=None))


@functools.cache
def _get_multi_worker_strategy() -> tf.distribute.Strategy:
    try:
        return tf.distribute.MultiWorkerMirroredStrategy()
    except (RuntimeError, ValueError, tf.errors.OpError) as error:
        raise UserError(f"Cannot connect to the workers in TF_CONFIG: {error}") from None


def _parse_tf_config() -> tuple[int, int]:
    """Returns the number of workers in `TF_CONFIG`, and the index of this process among them."""
    try:
        config = json.loads(os.environ.get("TF_CONFIG") or "{}")
        tasks = [
            (job, index)
            for job in ("chief", "worker")
            for index in range(len(config.get("cluster", {}).get(job, [])))
        ]
        return len(tasks), tasks.index((config["task"]["type"], config["task"]["index"])) if tasks else 0
    except (ValueError, AttributeError, KeyError, TypeError) as error:
        raise UserError(
            f"TF_CONFIG must be JSON with a cluster and a task that belongs to the cluster: {error!r}."
        ) from None


def _configure_local_devices(device_count: int) -> list[str]:
    """Returns the names of `device_count` GPUs or, without a GPU, of that many logical CPU devices."""
    device_type = "GPU" if tf.config.list_physical_devices("GPU") else "CPU"
    if device_type == "CPU":
        with contextlib.suppress(RuntimeError):
            tf.config.set_logical_device_configuration(
                tf.config.list_physical_devices("CPU")[0],
                [tf.config.LogicalDeviceConfiguration()] * device_count,
            )
    devices = tf.config.list_logical_devices(device_type)
    if len(devices) < device_count:
        message = f"num_devices={device_count}, but TensorFlow has {len(devices)} of type {device_type}."
        if device_type == "CPU":
            message += " Logical CPU devices can be created only before TensorFlow runs its first op."
        raise UserError(message)
    return [device.name for device in devices[:device_count]]


def _validate_data_parallelism(hparams: HParams) -> None:
    unsupported = ["model_free"] if hparams.model_free else []
    unsupported += [f"aux_{name}" for name in hparams.aux.weights]
    if not get_learner_class(hparams.base_algo).supports_replicas:
        unsupported.append("base_algo")
    if unsupported:
        name = unsupported[0]
        raise UserError(
            f"Training on several devices or workers does not support {name}={hparams.values()[name]}. "
            "It distributes the updates of a world model, and of PPO or A2C in the simulator."
        )
