"""TensorFlow places int32 variables in host memory, so a function compiled for a GPU cannot capture one."""

import os

import pytest
import tensorflow as tf

import worldmodel_rl
from toy_envs import Catch, Corridor
from worldmodel_rl.core import nests
from worldmodel_rl.core.tf_import import import_tensorflow

SETTINGS = {"epochs": 1, "num_real_env_frames": 40, "eval_batch_size": 0, "model_xla": False}


@pytest.fixture
def tf_functions(monkeypatch):
    """Each `tf.function` that the library creates during the test. XLA is off, since only traces matter."""
    functions = []

    def make_recorded_function(function, *, xla=True, signature=None):
        functions.append(tf.function(function, autograph=False, input_signature=signature))
        return functions[-1]

    monkeypatch.setattr(nests, "make_tf_function", make_recorded_function)
    return functions


@pytest.mark.parametrize(
    ("env_class", "settings"),
    [
        (Corridor, {}),
        pytest.param(Corridor, {"base_algo": "dqn", "dqn_warm_up": 8}, marks=pytest.mark.slow),
        pytest.param(Corridor, {"base_algo": "es"}, marks=pytest.mark.slow),
        pytest.param(Corridor, {"model_history_length": 2}, marks=pytest.mark.slow),
        pytest.param(Catch, {}, marks=pytest.mark.slow),
    ],
    ids=["ppo", "dqn", "es", "history", "objects"],
)
def test_traced_functions_capture_no_int32_variable(tmp_path, tf_functions, env_class, settings):
    run = worldmodel_rl.train(env_class, tmp_path, "rlmb_tiny", **SETTINGS, **settings)
    simulator = run.simulator()
    simulator.reset(seed=0)
    simulator.step(run.agent().act(env_class().reset(seed=0)[0]))
    dtypes_by_function = [
        (trace.name, {variable.dtype for variable in trace.variables})
        for function in tf_functions
        for trace in function._list_all_concrete_functions()
    ]
    assert sum(tf.int64 in dtypes for _, dtypes in dtypes_by_function) >= 4
    assert [name for name, dtypes in dtypes_by_function if tf.int32 in dtypes] == []


def test_int32_values_round_trip_through_int64_variables():
    variables = nests.make_variables({"index": tf.constant([1, 2]), "count": tf.constant([0, 0], tf.int64)})
    nests.assign_variables(
        variables, {"index": tf.constant([-(2**31), 2**31 - 1]), "count": tf.constant([2**40, 0])}
    )
    values = nests.read_variables(variables)
    assert (variables["index"].dtype, values["index"].dtype) == (tf.int64, tf.int32)
    assert values["index"].numpy().tolist() == [-(2**31), 2**31 - 1]
    assert nests.gather_variables(variables, [0])["count"].numpy().tolist() == [2**40]


@pytest.mark.parametrize(("user_value", "expected"), [(None, "true"), ("false", "false")])
def test_memory_growth_is_enabled_unless_user_disables_it(monkeypatch, user_value, expected):
    monkeypatch.delenv("TF_FORCE_GPU_ALLOW_GROWTH")
    if user_value:
        monkeypatch.setenv("TF_FORCE_GPU_ALLOW_GROWTH", user_value)
    import_tensorflow()
    assert os.environ["TF_FORCE_GPU_ALLOW_GROWTH"] == expected
