"""TensorFlow configuration, and training runs that test files share. Each is trained once per process."""

import os

import pytest

from worldmodel_rl.core.tf_import import import_tensorflow

# Test runs are so short that XLA compilation takes longer than execution.
os.environ.setdefault(
    "XLA_FLAGS", "--xla_backend_optimization_level=1 --xla_llvm_disable_expensive_passes=true"
)
import_tensorflow()

import tensorflow as tf  # noqa: E402

# The test processes run in parallel, one per core.
tf.config.threading.set_intra_op_parallelism_threads(1)
tf.config.threading.set_inter_op_parallelism_threads(3)
tf.config.set_logical_device_configuration(
    tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 2
)

import worldmodel_rl  # noqa: E402
from toy_envs import CORRIDOR_SETTINGS, Corridor  # noqa: E402


@pytest.fixture(scope="session")
def corridor_run(tmp_path_factory):
    """A finished `Corridor` run with an optimal policy and an exact world model."""
    directory = tmp_path_factory.mktemp("corridor")
    return worldmodel_rl.train(Corridor, directory, num_real_env_frames=400, **CORRIDOR_SETTINGS)
