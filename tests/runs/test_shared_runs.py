"""What a run's files may call, and which values they may contain."""

import json
import shutil
import sys

import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete
from hypothesis import given, settings
from hypothesis import strategies as st

import worldmodel_rl
from worldmodel_rl import UserError
from worldmodel_rl.config import specs
from worldmodel_rl.config.confidential import PUBLIC_SETTINGS
from worldmodel_rl.config.hparams import HParams
from worldmodel_rl.config.stored_settings import SPEC_SETTINGS
from worldmodel_rl.runs.env_factory import make_env
from worldmodel_rl.runs.run_spec import RunSpec
from worldmodel_rl.stats.writers import TensorBoard, Writer

SECRET = "DUMMY_SECRET"
RESET_OPTIONS = {"api_key": SECRET, "low": 0.01, "high": 0.01}
USER_MODULE = """
import gymnasium
calls = []
def record_call(*arguments, **keywords):
    calls.append(keywords)
def make_cart_pole():
    return gymnasium.make("CartPole-v1")
class Unrelated:
    __init__ = record_call
class Identity(gymnasium.Wrapper):
    pass
"""


def make_run_spec(**values):
    return RunSpec(HParams().replace(values), Box(-1, 1, (4,)), Discrete(2))


def round_trip_settings(**values):
    return RunSpec.from_json(json.loads(json.dumps(make_run_spec(**values).to_json(redact=False)))).hparams


def find_files_with_secret(directory):
    return [
        path.name for path in directory.rglob("*") if path.is_file() and SECRET.encode() in path.read_bytes()
    ]


@pytest.fixture
def user_module(tmp_path, monkeypatch):
    (tmp_path / "user_module.py").write_text(USER_MODULE)
    monkeypatch.syspath_prepend(tmp_path)
    yield
    sys.modules.pop("user_module", None)


@pytest.fixture(scope="module")
def run_directory(tmp_path_factory):
    return worldmodel_rl.train(
        "CartPole-v1",
        tmp_path_factory.mktemp("run"),
        "rlmb_tiny",
        epochs=1,
        eval_batch_size=0,
        model_xla=False,
        reset_options=RESET_OPTIONS,
        wrappers={"type": "ReshapeObservation", "shape": (2, 2)},
    ).directory


@pytest.mark.usefixtures("user_module")
@pytest.mark.parametrize("name", ["user_module:record_call", "user_module:Unrelated"])
@pytest.mark.parametrize("setting_name", ["rl_env_name", "wrappers", "callbacks"])
def test_stored_name_of_other_callable_is_not_called(setting_name, name):
    value = {"rl_env_name": name, "wrappers": [{"type": name, "x": 1}], "callbacks": {"x": name}}[
        setting_name
    ]
    with pytest.raises(UserError, match=f"Pass {setting_name} again"):
        make_env(round_trip_settings(**{"rl_env_name": "CartPole-v1", setting_name: value}))
    assert not getattr(sys.modules.get("user_module"), "calls", [])


@pytest.mark.usefixtures("user_module")
@pytest.mark.parametrize("setting_name", sorted(SPEC_SETTINGS))
def test_stored_function_name_is_not_imported(setting_name):
    hparams = round_trip_settings(**{setting_name: "user_module.record_call"})
    with pytest.raises(UserError, match=f"Pass {setting_name} again"):
        specs.resolve_callable(setting_name, hparams.values()[setting_name])
    assert "user_module" not in sys.modules


@pytest.mark.usefixtures("user_module")
def test_stored_env_and_wrapper_classes_are_built():
    env_name = "gymnasium.envs.classic_control:PendulumEnv"
    env = make_env(
        round_trip_settings(rl_env_name=env_name, env_kwargs={"g": 2}, wrappers="user_module.Identity")
    )
    assert env.unwrapped.g == 2
    assert "Identity" in str(env)


@pytest.mark.usefixtures("user_module")
def test_module_inside_run_directory_is_not_imported(tmp_path):
    make_run_spec().save(tmp_path / "run.json")
    with pytest.raises(UserError, match="Pass wrappers again"):
        make_env(round_trip_settings(rl_env_name="CartPole-v1", wrappers="user_module.Identity"))
    assert "user_module" not in sys.modules


def test_stored_writer_class_is_built():
    spec = round_trip_settings(writers={"type": "ConsoleTable", "only": "^real/"}).writers
    writer = specs.build_component("writers", spec, Writer, default_module=Writer.__module__)
    assert type(writer).__name__ == "ConsoleTable"


def test_writer_name_cannot_select_other_files(tmp_path):
    with pytest.raises(UserError, match="path separator"):
        TensorBoard(tmp_path, "a/../b")


@pytest.mark.usefixtures("user_module")
def test_run_handle_passes_env_function_to_agent(run_directory):
    run = worldmodel_rl.open_run(run_directory, "user_module:make_cart_pole")
    assert run.agent().make_env().reset()[0] == pytest.approx(np.full((2, 2), 0.01))


def test_stored_file_class_is_not_a_writer(tmp_path):
    spec = round_trip_settings(
        writers={"type": "io.FileIO", "file": str(tmp_path / "a"), "mode": "w"}
    ).writers
    with pytest.raises(UserError, match="Pass writers again"):
        specs.build_component("writers", spec, Writer)
    assert not (tmp_path / "a").exists()


@pytest.mark.parametrize("setting_name", sorted(SPEC_SETTINGS))
def test_stored_path_is_not_read(tmp_path, setting_name):
    path = tmp_path / "local.json"
    path.write_text('{"key": 1}')
    content = make_run_spec().to_json()
    content["hparams"][setting_name] = [str(path)]
    hparams = RunSpec.from_json(content).hparams
    assert hparams.replace(hparams.values()).values()[setting_name] == [str(path)]


@settings(max_examples=50, derandomize=True, deadline=None)
@given(
    st.recursive(
        st.integers() | st.text("ab") | st.none(),
        lambda items: st.lists(items) | st.tuples(items, items) | st.dictionaries(st.integers(), items),
        max_leaves=5,
    )
)
def test_keyword_values_survive_storage(value):
    assert round_trip_settings(reset_options={"key": value}).reset_options == {"key": value}


def test_array_keyword_survives_storage():
    stored = round_trip_settings(env_kwargs={"low": np.ones(2, np.float32)}).env_kwargs["low"]
    np.testing.assert_array_equal(stored, np.ones(2, np.float32), strict=True)


def test_list_is_converted_for_tuple_parameter():
    hparams = HParams(rl_env_name="CartPole-v1", wrappers={"type": "ReshapeObservation", "shape": [2, 2]})
    assert make_env(hparams).reset()[0].shape == (2, 2)


@pytest.mark.parametrize("setting_name", sorted(SPEC_SETTINGS - PUBLIC_SETTINGS))
def test_keyword_values_are_redacted(setting_name):
    assert SECRET not in json.dumps(make_run_spec(**{setting_name: {"key": [SECRET]}}).to_json())


def test_only_run_json_contains_keyword_values(run_directory):
    assert find_files_with_secret(run_directory) == ["run.json"]


def test_agent_creates_env_with_stored_keywords(run_directory):
    observation, _ = worldmodel_rl.load_agent(run_directory).make_env().reset()
    assert observation == pytest.approx(np.full((2, 2), 0.01))


def test_copied_policy_requires_keywords_again(run_directory, tmp_path):
    agent = worldmodel_rl.load_agent(shutil.copytree(run_directory / "policy", tmp_path / "copy"))
    wrappers = {"type": "ReshapeObservation", "shape": (2, 2)}
    with pytest.raises(UserError, match="Pass reset_options again"):
        agent.make_env(wrappers=wrappers)
    env = agent.make_env(wrappers=wrappers, reset_options=RESET_OPTIONS)
    assert env.reset()[0] == pytest.approx(np.full((2, 2), 0.01))


def test_changed_keyword_error_omits_values(run_directory):
    with pytest.raises(UserError, match="reset_options has other keyword values") as error:
        worldmodel_rl.open_run(run_directory).train(10, reset_options=RESET_OPTIONS | {"low": 0})
    assert SECRET not in str(error.value)


def test_dataset_detects_changed_keywords_without_storing_them(tmp_path):
    for step_count in (2, 4):
        worldmodel_rl.collect(
            "CartPole-v1", tmp_path, num_real_env_frames=step_count, reset_options=RESET_OPTIONS
        )
    with pytest.raises(UserError, match="contains a dataset with reset_options") as error:
        worldmodel_rl.collect("CartPole-v1", tmp_path, reset_options=RESET_OPTIONS | {"low": 0})
    assert SECRET not in str(error.value)
    assert not find_files_with_secret(tmp_path)
