"""The runs in `formats/<version>-<name>.zip`: their settings, and the outputs that are stored with them.

Together they cover each world model, learner and encoder. Hidden sizes of 32 give the optimizers Muon state.
This module uses only the public API, so that it also runs on the release that wrote an archive.
"""

import dataclasses
import functools
import json
import runpy
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import toy_envs
import worldmodel_rl

EXPECTED_FILENAME = "expected.json"
_EXAMPLES_DIRECTORY = Path(worldmodel_rl.__file__).parents[1] / "examples"
_OUTPUT_STEP_COUNT = 3

_COMMON = {
    "num_real_env_frames": 80,
    "epochs": 2,
    "eval_batch_size": 0,
    "policy_hidden_size": 32,
    "policy_num_layers": 2,
    "real_ppo_epoch_length": 8,
    "a2c_epoch_length": 8,
    "a2c_critic_burn_in": 1,
    "dqn_epoch_length": 8,
    "dqn_warm_up": 16,
    "dqn_batch_size": 8,
}
_MODEL_BASED = _COMMON | {
    "model_train_steps": 6,
    "model_hidden_size": 32,
    "model_num_layers": 2,
    "simulated_batch_size": 4,
    "eval_world_model": False,
}
_SMALL_CONVOLUTIONS = {"policy_conv_channels": (4,), "policy_conv_sides": (4,), "policy_conv_strides": (4,)}
_PIXELS = (_MODEL_BASED | _SMALL_CONVOLUTIONS) | {
    "model_ensemble_size": 1,
    "model_hidden_size": 8,
    "model_num_layers": 1,
    "model_latent_state_size": 8,
    "frame_stack_size": 2,
    "policy_hidden_size": 8,
}


@dataclasses.dataclass(frozen=True)
class StoredRun:
    """The arguments of `worldmodel_rl.train` for one archive.

    Attributes:
        components: Settings that hold code, which must be given again to open the run.
        is_offline: Whether the run trains on logged steps of the env, without the env itself.
    """

    make_env: Callable[[], Any]
    hparams_set: str
    settings: dict[str, Any]
    components: dict[str, Any] = dataclasses.field(default_factory=dict)
    is_offline: bool = False


def make_sawmill_env():
    return runpy.run_path(str(_EXAMPLES_DIRECTORY / "several_actors.py"))["Sawmill"]()


def make_keras_network():
    import keras

    layers = [
        keras.layers.Dense(32, "tanh", kernel_initializer=keras.initializers.GlorotUniform(seed))
        for seed in (1, 2)
    ]
    return keras.Sequential(layers)


STORED_RUNS = {
    "vector_ppo": StoredRun(
        toy_envs.Boiler,
        "rlmb_tiny",
        _MODEL_BASED
        | {
            "learn_from_real_steps": True,
            "exploration": "ornstein_uhlenbeck",
            "model_initialiser": "he_normal",
            "policy_initialiser": "orthogonal",
            "eval_world_model": True,
            "eval_batch_size": 1,
        },
    ),
    "vector_memory_a2c": StoredRun(
        functools.partial(toy_envs.Cue, 2),
        "rlmb_tiny",
        _MODEL_BASED
        | {
            "base_algo": "a2c",
            "model_memory": True,
            "policy_memory_size": 32,
            "aux_temporal_coherence": 0.1,
            "aux_reward_prediction": 0.1,
        },
    ),
    "nested_image_es": StoredRun(
        toy_envs.Workshop,
        "rlmb_tiny",
        _MODEL_BASED
        | {"base_algo": "es", "es_epoch_length": 4, "es_num_pairs": 1, "model_picture_components": 4},
    ),
    "object_slots": StoredRun(
        toy_envs.Catch,
        "rlmb_tiny",
        _MODEL_BASED
        | {
            "generative_model": "object_slots",
            "model_ensemble_size": 1,
            "model_num_slots": 4,
            "model_priority_share": 0.5,
            "overlap_training": True,
            "policy_shared_torso": True,
        },
    ),
    "pixels_deterministic_dqn": StoredRun(
        toy_envs.CoinPicture,
        "rlmb_tiny",
        _PIXELS
        | {
            "generative_model": "next_frame_basic_deterministic",
            "model_pixel_loss": "l2",
            "base_algo": "dqn",
        },
    ),
    "pixels_stochastic": StoredRun(
        toy_envs.CoinPicture,
        "rlmb_tiny",
        _PIXELS | {"generative_model": "next_frame_basic_stochastic_discrete", "model_hidden_size": 16},
    ),
    "pixels_recurrent": StoredRun(
        toy_envs.Catch,
        "rlmb_tiny",
        _PIXELS
        | {
            "generative_model": "next_frame_basic_recurrent",
            "model_sequence_length": 2,
            "resize_height_factor": 2,
            "resize_width_factor": 2,
        },
    ),
    "model_free_actors": StoredRun(
        toy_envs.Catch,
        "rlmf_unreal",
        (_COMMON | _SMALL_CONVOLUTIONS)
        | {"num_real_env_frames": 128, "real_batch_size": 2, "policy_memory_size": 32},
    ),
    "model_free_keras_dqn": StoredRun(
        toy_envs.Corridor,
        "rlmf_tiny",
        _COMMON | {"base_algo": "dqn", "dqn_sampler": "prioritised"},
        components={"network": make_keras_network},
    ),
    "multi_agent": StoredRun(make_sawmill_env, "rlmb_tiny", _MODEL_BASED),
    "logged_data": StoredRun(
        toy_envs.Corridor, "rlmb_tiny", _MODEL_BASED | {"num_real_env_frames": 0}, is_offline=True
    ),
}


def train_run(name, directory):
    """Trains the run `name` into `directory`. An offline run gets its dataset in a sibling directory."""
    stored = STORED_RUNS[name]
    settings = stored.settings | stored.components
    if not stored.is_offline:
        return worldmodel_rl.train(stored.make_env, directory, stored.hparams_set, **settings)
    dataset_directory = directory.with_name(f"{directory.name}-dataset")
    worldmodel_rl.collect(stored.make_env, dataset_directory, num_real_env_frames=80)
    return worldmodel_rl.train(None, directory, stored.hparams_set, data=dataset_directory, **settings)


def open_stored_run(name, directory):
    stored = STORED_RUNS[name]
    return worldmodel_rl.open_run(directory, stored.make_env, **stored.components)


def flatten_numbers(value):
    """Returns the numbers of a nest as one list. An image contributes its mean and standard deviation."""
    if isinstance(value, dict):
        value = [value[key] for key in sorted(value)]
    if isinstance(value, list | tuple):
        return [number for item in value for number in flatten_numbers(item)]
    array = np.asarray(value, np.float64)
    return [float(array.mean()), float(array.std())] if array.ndim > 1 else array.ravel().tolist()


def compute_outputs(name, directory):
    """Returns the agent's action candidates and the simulator's steps for seeded inputs."""
    run = open_stored_run(name, directory)
    agent = run.agent()
    env = STORED_RUNS[name].make_env()
    outputs = {"agent": []}
    for seed in range(_OUTPUT_STEP_COUNT):
        if hasattr(env, "possible_agents"):
            env.reset(seed)
            actor = env.possible_agents[seed % len(env.possible_agents)]
            action = agent.act(env.observe(actor), actor=actor)
        else:
            action = agent.act(env.reset(seed=seed)[0], 0.0)
        outputs["agent"] += flatten_numbers([action, agent.candidates()])
    if (directory / "world_model").exists():
        simulator = run.simulator()
        outputs["simulator"] = flatten_numbers(simulator.reset(seed=0)[0])
        for seed in range(_OUTPUT_STEP_COUNT):
            simulator.action_space.seed(seed)
            observation, reward, terminated, truncated, _ = simulator.step(simulator.action_space.sample())
            outputs["simulator"] += flatten_numbers([observation, reward, terminated])
            if terminated or truncated:
                simulator.reset(seed=seed + 1)
    return outputs


def write_archive(name, directory, archive_path):
    """Stores the finished run in `directory` with its outputs, without the files that no loader reads."""
    skipped = ("report.html", "checkpoint.previous.npz", ".lock", "eval_metrics")
    with zipfile.ZipFile(archive_path, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr(EXPECTED_FILENAME, json.dumps(compute_outputs(name, directory)))
        for path in sorted(directory.rglob("*")):
            relative_path = path.relative_to(directory)
            if path.is_file() and relative_path.parts[0] not in skipped:
                archive.write(path, "run" / relative_path)
