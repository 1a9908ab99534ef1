"""The record with which a model family declares everything that other modules need to know about it."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
from gymnasium import Space

from worldmodel_rl.config.hparams import HParams
from worldmodel_rl.models.encoder import Encoder
from worldmodel_rl.models.world_model import WorldModel
from worldmodel_rl.replay.buffer import ReplayBuffer

FLOAT_BYTES = 4
FRAME_PREPROCESSING_SETTINGS = ("grayscale", "resize_height_factor", "resize_width_factor", "max_frame_size")
_COPIES_PER_WEIGHT = 3  # The value, the gradient and the momentum.


class EncoderSpec(NamedTuple):
    """The inputs from which an encoder is built.

    Attributes:
        hparams: The run's settings.
        observation_space: The space of the preprocessed observations.
        action_space: The env's action space.
        read_stored_length: Returns the length of the array whose name ends with the given suffix, in the
            weights file that will be loaded into the encoder. Returns None if there is no such file.
        exogenous_columns: The indices of the observation's columns that actions do not affect.
        image_paths: The paths of the leaves that a vector encoder reduces to their principal components.
    """

    hparams: HParams
    observation_space: Space[Any]
    action_space: Space[Any]
    read_stored_length: Callable[[str], int | None]
    exogenous_columns: Sequence[int] = ()
    image_paths: Sequence[str] | None = None


class MemoryEstimate(NamedTuple):
    """A lower bound on the size of one allocation, and the settings that determine it."""

    setting_names: tuple[str, ...]
    byte_count: int


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModelFamily:
    """World models that share an encoder and a state representation.

    Attributes:
        model_names: The values of `generative_model` that select this family.
        default_set: The named set that is tuned for this family. `load_set` cannot import this record, so a
            set that the observation space does not select also lists the models in `default_for_models`.
        needs_images: Whether observations must be images, which are then preprocessed as frames.
        policy_reads_frames: Whether the encoder's features are stacked frames. Such states are rebuilt from
            the replay buffer on demand, and are not stored for each step.
        settings: The settings that this family reads and that some other family ignores.
        fixed_settings: Settings that this family ignores, each with the value that describes its behavior.
        make_encoder: Creates an unfitted encoder.
        make_larger_encoder: Given the fitted encoder, the replay buffer and its size after the previous
            epoch, returns a new encoder if the data needs a larger state, and otherwise None.
        make_model: Creates an untrained model on the states of an encoder from `make_encoder`.
        estimate_memory: Yields the model's largest allocations, given the settings, the preprocessed
            observation space and the encoder.
        validate_hparams: Raises `UserError` for settings that the family does not support.
    """

    model_names: tuple[str, ...]
    default_set: str
    needs_images: bool
    policy_reads_frames: bool
    settings: tuple[str, ...]
    fixed_settings: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    make_encoder: Callable[[EncoderSpec], Encoder]
    make_larger_encoder: Callable[[EncoderSpec, Any, ReplayBuffer, int], Encoder | None] = lambda *_: None
    make_model: Callable[[np.random.Generator, Encoder, HParams], WorldModel]
    estimate_memory: Callable[[HParams, Space[Any], Encoder], Iterator[MemoryEstimate]]
    validate_hparams: Callable[[HParams], None] = lambda hparams: None


def get_state_bytes(encoder: Encoder) -> int:
    """Returns the size of one state of `encoder`."""
    return sum(leaf.numpy().nbytes for leaf in tf.nest.flatten(encoder.initial_state(1)))


def estimate_ensemble_memory(
    hparams: HParams, observation_space: Space[Any], encoder: Encoder
) -> Iterator[MemoryEstimate]:
    """Yields the sizes of a training batch's activations and of the weights, for an ensemble of MLPs."""
    settings = hparams.model
    activation_bytes = settings.num_layers * settings.hidden_size * FLOAT_BYTES
    yield MemoryEstimate(
        ("model_batch_size", "model_ensemble_size", "model_hidden_size"),
        settings.ensemble_size * settings.batch_size * (get_state_bytes(encoder) + activation_bytes),
    )
    weight_count = settings.ensemble_size * (settings.num_layers - 1) * settings.hidden_size**2
    yield MemoryEstimate(
        ("model_hidden_size", "model_num_layers", "model_ensemble_size"),
        _COPIES_PER_WEIGHT * weight_count * FLOAT_BYTES,
    )
