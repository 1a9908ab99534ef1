"""Each exported agent takes the same actions as `Agent`, in TensorFlow, LiteRT and ONNX Runtime."""

import json
import runpy
import shutil

import gymnasium
import keras
import numpy as np
import onnxruntime
import pytest
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete
from untrained_agents import make_untrained_agent, select_components

import worldmodel_rl
from support import REPOSITORY_ROOT, load_example_main
from toy_envs import Boiler, Catch, CoinPicture, Corridor, Workshop
from worldmodel_rl.core import spaces
from worldmodel_rl.core.nests import make_tf_function
from worldmodel_rl.deploy.saved_model import find_latest_version, write_saved_model
from worldmodel_rl.policies.actor_critic import ActorCritic
from worldmodel_rl.runs.env_factory import make_env

STEP_COUNT = 4
ACTIVATIONS = (
    "celu",
    "elu",
    "gelu",
    "hard_sigmoid",
    "hard_silu",
    "hard_tanh",
    "leaky_relu",
    "mish",
    "relu",
    "relu6",
    "selu",
    "sigmoid",
    "silu",
    "softplus",
    "softsign",
    "tanh",
)


class MixedDtypes(gymnasium.Env):
    observation_space = Dict(
        counts=Box(-5, 5, (2,), np.int16),
        depth=Box(0, 9000, (2,), np.uint16),
        flags=Box(0, 1, (2,), bool),
        modes=MultiDiscrete([2, 3]),
        table=Box(-1, 1, (2, 2), np.float64),
    )
    action_space = Dict(
        gear=Discrete(3, start=1),
        level=Box(0, 4, (1,), np.int32),
        switches=MultiBinary(2),
        torque=Box(-np.inf, np.inf, (2,)),
    )

    def reset(self, *, seed=None, options=None):
        self.observation_space.seed(seed)
        return self.observation_space.sample(), {}

    def step(self, action):
        return self.observation_space.sample(), 1.0, False, False, {}


def make_sawmill_env():
    return runpy.run_path(str(REPOSITORY_ROOT / "examples" / "several_actors.py"))["Sawmill"]()


def make_keras_network():
    """Returns a network with each of `ACTIVATIONS` in parallel."""
    inputs = keras.Input([2])
    hidden = keras.layers.Concatenate()([keras.layers.Dense(2, name)(inputs) for name in ACTIVATIONS])
    return keras.Model(inputs, keras.layers.LayerNormalization()(hidden))


class HalvedActions(ActorCritic):
    def act(self, state, features, temperature, seed):
        state, policy_step = super().act(state, features, temperature, seed)
        return state, policy_step._replace(action=policy_step.action / 2)


def make_case(name, *arguments, is_slow=True, **settings):
    return pytest.param(*arguments, settings, id=name, marks=[pytest.mark.slow] * is_slow)


def load_runners(export_directory):
    """Returns, for each agent artifact, its input dtypes and a function from named inputs to outputs."""
    signature = tf.saved_model.load(export_directory / "agent").signatures["serving_default"]
    specs = signature.structured_input_signature[1]
    dtypes = {name: spec.dtype.as_numpy_dtype for name, spec in specs.items()}
    runners = [(dtypes, signature)]
    if (export_directory / "agent.tflite").exists():
        float32_dtypes = {
            name: np.float32 if dtype == np.float64 else dtype for name, dtype in dtypes.items()
        }
        session = onnxruntime.InferenceSession(export_directory / "agent.onnx")
        output_names = [output.name.replace("next_state", "state") for output in session.get_outputs()]
        runners += [
            (float32_dtypes, Interpreter(str(export_directory / "agent.tflite")).get_signature_runner()),
            (
                float32_dtypes,
                lambda **inputs: dict(zip(output_names, session.run(None, inputs), strict=True)),
            ),
        ]
    return specs, runners


def requires_xla(saved_model_directory):
    return b"_XlaMustCompile" in (saved_model_directory / "saved_model.pb").read_bytes()


@pytest.mark.parametrize(
    ("env_factory", "hparams_set", "settings"),
    [
        make_case("history", Boiler, "rlmb_tiny", is_slow=False, model_history_length=3, exogenous=[1]),
        make_case("discrete_history", Corridor, "rlmb_tiny", model_history_length=2),
        make_case("stateless", Corridor, "rlmf_tiny"),
        make_case("dqn", Corridor, "rlmf_tiny", base_algo="dqn"),
        make_case("nested_recurrent", Workshop, "rlmb_vector_recurrent"),
        make_case("nested_history", Workshop, "rlmb_tiny", model_history_length=2),
        make_case("mixed_dtypes", MixedDtypes, "rlmb_tiny", model_history_length=1),
        make_case("multi_agent", make_sawmill_env, "rlmb_tiny"),
        make_case("keras_network", Boiler, "rlmf_tiny", network=make_keras_network),
        make_case("custom_act", Boiler, "rlmf_tiny", actor_critic=HalvedActions),
        make_case("frames", Catch, "rlmf_tiny", policy_conv_channels=[2, 2, 2]),
    ],
)
def test_exported_agent_matches_agent(tmp_path, env_factory, hparams_set, settings):
    agent = make_untrained_agent(tmp_path / "run", env_factory, hparams_set, **settings)
    worldmodel_rl.export(tmp_path / "run", tmp_path / "export", **select_components(settings))
    specs, runners = load_runners(tmp_path / "export")
    assert len(runners) == (1 if env_factory is Catch else 3)
    states = [np.zeros(specs["state"].shape[1]) if "state" in specs else None] * len(runners)
    observation_names = sorted(name for name in specs if name.startswith("observation"))
    env = make_env(agent.run_spec.hparams, env_factory)
    observation, _ = env.reset(seed=0)
    reward = 0.0
    for _ in range(STEP_COUNT):
        action = agent.act(observation, reward, deterministic=True)
        expected = np.hstack(spaces.flatten_value(env.action_space, action))
        leaves = spaces.flatten_value(env.observation_space, observation)
        values = []
        for index, (dtypes, runner) in enumerate(runners):
            inputs = dict(zip(observation_names, leaves, strict=True), state=states[index], reward=reward)
            outputs = runner(**{name: np.array([inputs[name]], dtype) for name, dtype in dtypes.items()})
            states[index] = outputs["state"][0] if "state" in specs else None
            action_leaves = [outputs[name][0] for name in sorted(outputs) if name.startswith("action")]
            assert np.hstack(action_leaves) == pytest.approx(expected, rel=1e-3, abs=1e-3)
            values.append(float(outputs["value"][0]))
        assert values == pytest.approx(values[:1] * len(runners), rel=1e-3, abs=1e-3)
        observation, reward, terminated, truncated, _ = env.step(action)
        if terminated or truncated:
            break


def test_policy_without_onnx_equivalent_is_exported_in_other_formats(tmp_path, caplog):
    def make_network():
        return keras.layers.Lambda(lambda features: tf.cast(tf.bitcast(features, tf.int32), tf.float32))

    make_untrained_agent(tmp_path / "run", Boiler, "rlmf_tiny", network=make_network)
    paths = worldmodel_rl.export(tmp_path / "run", tmp_path / "export", network=make_network)
    assert [path.name for path in paths] == ["agent", "agent.tflite"]
    assert "agent.onnx was not written" in caplog.text


def test_saved_model_with_compiled_function_runs_without_xla(tmp_path):
    double = make_tf_function(lambda value: 2 * value)
    signature = make_tf_function(lambda value: {"result": double(value)}, xla=False).get_concrete_function(
        tf.TensorSpec([])
    )
    write_saved_model({"serving_default": signature}, tmp_path, version=3)
    assert find_latest_version(tmp_path) == 3
    for directory in (tmp_path, tmp_path / "3"):
        assert not requires_xla(directory)
        assert tf.saved_model.load(directory).signatures["serving_default"](tf.constant(2.0))["result"] == 4


@pytest.mark.slow
def test_act_signature_samples_at_scored_temperature(tmp_path):
    make_untrained_agent(tmp_path / "run", Boiler, "rlmf_tiny", eval_sampling_temps=[0.01, 0])
    worldmodel_rl.export(tmp_path / "run", tmp_path / "export")
    signatures = tf.saved_model.load(tmp_path / "export" / "agent").signatures
    inputs = {"observation": tf.zeros([200, 2], tf.float64), "seed": np.arange(200, dtype=np.uint64)}
    deviations = {name: np.std(signatures[name](**inputs)["action"]) for name in ("act", "sample")}
    assert 0 < deviations["act"] < deviations["sample"] / 30
    assert json.loads((tmp_path / "export" / "export.json").read_text())["temperature"] == 0.01


@pytest.mark.slow
def test_example_runs_stateful_agent(tmp_path):
    settings = {"epochs": 1, "eval_batch_size": 0, "model_history_length": 2}
    worldmodel_rl.train(Boiler, tmp_path / "run", "rlmb_tiny", **settings).export(tmp_path / "export")
    assert -np.inf < load_example_main("play_an_export")(tmp_path / "export") < 0


@pytest.mark.slow
def test_repeated_export_has_next_serving_version(tmp_path):
    make_untrained_agent(tmp_path / "run", Corridor, "rlmf_tiny")
    for expected_version in ("1", "2"):
        worldmodel_rl.export(tmp_path / "run", tmp_path / "export")
        versions = [path.parent.name for path in tmp_path.glob("export/agent/*/saved_model.pb")]
        assert versions == [expected_version]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["object_slots", "pixels_stochastic", "pixels_recurrent"])
def test_image_run_exports_without_xla_and_matches_library(tmp_path, name):
    shutil.unpack_archive(REPOSITORY_ROOT / "tests" / "runs" / "formats" / f"1-{name}.zip", tmp_path)
    run = worldmodel_rl.open_run(tmp_path / "run")
    agent_path, simulator_path = run.export(tmp_path / "export")
    assert not any(map(requires_xla, (agent_path, simulator_path, agent_path / "1", simulator_path / "1")))
    act = tf.saved_model.load(agent_path / "1").signatures["serving_default"]
    simulator = tf.saved_model.load(simulator_path / "1").signatures
    agent = run.agent()
    env = CoinPicture() if name == "pixels_stochastic" else Catch()
    frame, _ = env.reset(seed=0)
    state = tf.zeros([1, act.structured_input_signature[1]["state"].shape[1]], tf.float64)
    simulated = simulator["reset"](seed=np.uint64(0))
    for step in range(STEP_COUNT):
        action = agent.act(frame, 0.0, deterministic=True)
        outputs = act(
            observation=np.array([frame], env.observation_space.dtype), state=state, reward=tf.zeros([1])
        )
        state = outputs["state"]
        assert np.max(outputs["probabilities"]) == pytest.approx(agent.candidates(1)[0][1], abs=1e-4)
        simulated = simulator["step"](
            state=simulated["state"], action=outputs["action"], seed=np.uint64(step)
        )
        assert simulated["observation"][0].numpy() in agent.run_spec.preprocessor.space
        frame = env.step(action)[0]
