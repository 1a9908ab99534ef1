import numpy as np
import pytest
import tensorflow as tf

from worldmodel_rl import UserError
from worldmodel_rl.core.errors import DivergedError
from worldmodel_rl.core.files import FORMAT_VERSION
from worldmodel_rl.nets.layers import Dense
from worldmodel_rl.nets.normalizer import Normalizer
from worldmodel_rl.nets.optimizer import MuonAdamOptimizer
from worldmodel_rl.runs.migrations import format_1
from worldmodel_rl.runs.weights import load_weights, save_weights, serialize_weights


def make_module(**attributes):
    module = tf.Module()
    for name, value in attributes.items():
        setattr(module, name, value)
    return module


def make_scalars(**values):
    return {"module": make_module(**{name: tf.Variable(value) for name, value in values.items()})}


def make_optimizer_modules(model):
    return {"model": model, "trainer": make_module(state=MuonAdamOptimizer({"model": model}, max_norm=0))}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "weights.npz"


def test_weights_file_stores_format_version(path):
    save_weights(path, make_scalars(first=1.0))
    with np.load(path) as archive:
        assert dict(archive) == {"format_version": FORMAT_VERSION, "module/first": 1.0}


def test_serialized_weights_load_like_a_saved_file(path):
    source = Normalizer(1)
    source.std.assign([3.0])
    path.write_bytes(serialize_weights({"module": source}))
    target = Normalizer(1)
    load_weights(path, {"module": target})
    assert target.std.numpy() == [3.0]


def test_weights_of_newer_format_are_rejected(path):
    np.savez(path, **{"format_version": FORMAT_VERSION + 1, "module/first": np.float32(1)})
    with pytest.raises(UserError, match=f"^{path} has format version {FORMAT_VERSION + 1}"):
        load_weights(path, make_scalars(first=0.0))


@pytest.mark.parametrize(
    ("stored", "message"),
    [({}, "'module/second' is missing"), ({"second": [1.0, 2.0]}, r"'module/second' has shape \(2,\)")],
)
def test_mismatched_file_changes_no_variable(path, stored, message):
    save_weights(path, make_scalars(first=1.0, **stored))
    modules = make_scalars(first=0.0, second=0.0)
    with pytest.raises(UserError, match=message):
        load_weights(path, modules)
    assert modules["module"].first.numpy() == 0


def test_nan_does_not_replace_existing_file(path):
    save_weights(path, make_scalars(first=1.0))
    content = path.read_bytes()
    with pytest.raises(DivergedError, match="module/first"):
        save_weights(path, make_scalars(first=np.nan))
    assert path.read_bytes() == content


def test_format_1_names_are_translated_for_library_modules_only(path):
    arrays = {"module/std": np.float32(2), "module/inputs/mean": [0.0], "module/inputs/spread": [3.0]}
    np.savez(path, **arrays)
    module = make_module(std=tf.Variable(0.0), inputs=Normalizer(1))
    load_weights(path, {"module": module})
    assert (module.std.numpy(), module.inputs.std.numpy()) == (2, [3])


def test_format_1_optimizer_state_follows_order_of_old_attribute_names(path, monkeypatch):
    """`bias` sorts before `kernel`, but its supposed old name `offset` sorts after it."""
    monkeypatch.setitem(format_1.RENAMED_ATTRIBUTES, "Dense", {"bias": "offset"})
    arrays = {f"trainer/state/moments/{index}": np.float32([[index]]) for index in range(2, 6)}
    arrays |= {"trainer/state/moments/0": 9, "model/kernel": [[0.0]], "model/offset": [[0.0]]}
    np.savez(path, **arrays)
    modules = make_optimizer_modules(Dense(np.random.default_rng(0), 1, 1))
    load_weights(path, modules)
    optimizer = modules["trainer"].state
    moments = {
        name: (optimizer.adam_first_moments[name].numpy(), optimizer.adam_second_moments[name].numpy())
        for name in optimizer.optimized_variables
    }
    assert moments == {"model/kernel": (2, 3), "model/bias": (4, 5)}
    assert optimizer.step_count == 9


def test_variable_that_format_1_lacks_keeps_initial_value_and_optimizer_state(path, monkeypatch):
    monkeypatch.setitem(format_1.RENAMED_ATTRIBUTES, "Dense", {"bias": None})
    arrays = {f"trainer/state/moments/{index}": np.float32([[index]]) for index in (2, 3)}
    np.savez(path, **arrays | {"trainer/state/moments/0": 9, "model/kernel": [[5.0]]})
    model = Dense(np.random.default_rng(0), 1, 1)
    modules = make_optimizer_modules(model)
    load_weights(path, modules)
    first_moments = modules["trainer"].state.adam_first_moments
    assert (model.kernel.numpy(), model.bias.numpy()) == (5, 0)
    assert {name: value.numpy() for name, value in first_moments.items()} == {
        "model/kernel": 2,
        "model/bias": 0,
    }
