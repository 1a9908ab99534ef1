"""The pixel family: SimPLe's next-frame models (Kaiser et al. 2020)."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from gymnasium import Space

from worldmodel_rl.config.hparams import HParams
from worldmodel_rl.config.network_settings import LATENT_GROUP_BITS
from worldmodel_rl.core.errors import UserError
from worldmodel_rl.models.encoder import Encoder
from worldmodel_rl.models.family import (
    FLOAT_BYTES,
    FRAME_PREPROCESSING_SETTINGS,
    EncoderSpec,
    MemoryEstimate,
    ModelFamily,
    get_state_bytes,
)
from worldmodel_rl.models.pixels.model import PixelModel, get_recurrent_state_shape
from worldmodel_rl.models.pixels.state import PixelEncoder

_INTENSITY_LEVELS = 256


class _Variant(NamedTuple):
    is_stochastic: bool
    is_recurrent: bool


_VARIANTS = {
    "next_frame_basic_deterministic": _Variant(is_stochastic=False, is_recurrent=False),
    "next_frame_basic_stochastic_discrete": _Variant(is_stochastic=True, is_recurrent=False),
    "next_frame_basic_recurrent": _Variant(is_stochastic=True, is_recurrent=True),
}


def _make_encoder(spec: EncoderSpec) -> PixelEncoder:
    hparams = spec.hparams
    frame_shape = spec.observation_space.shape
    assert frame_shape
    is_recurrent = _VARIANTS[hparams.generative_model].is_recurrent
    recurrent_state_shape = get_recurrent_state_shape(frame_shape, hparams.model, is_recurrent=is_recurrent)
    return PixelEncoder(frame_shape, spec.action_space, hparams.frame_stack_size, recurrent_state_shape)


def _make_model(rng: np.random.Generator, encoder: Encoder, hparams: HParams) -> PixelModel:
    assert isinstance(encoder, PixelEncoder)
    variant = _VARIANTS[hparams.generative_model]
    return PixelModel(
        rng, encoder, hparams, is_stochastic=variant.is_stochastic, is_recurrent=variant.is_recurrent
    )


def _estimate_memory(
    hparams: HParams, observation_space: Space[Any], encoder: Encoder
) -> Iterator[MemoryEstimate]:
    settings = hparams.model
    outputs_per_value = _INTENSITY_LEVELS if settings.pixel_loss == "softmax" else 1
    output_bytes = math.prod(observation_space.shape or ()) * outputs_per_value * FLOAT_BYTES
    yield MemoryEstimate(
        ("model_batch_size", "model_sequence_length"),
        settings.batch_size * settings.sequence_length * output_bytes,
    )
    yield MemoryEstimate(("simulated_batch_size",), hparams.simulated_batch_size * get_state_bytes(encoder))


def _validate_hparams(hparams: HParams) -> None:
    latent_bits = hparams.model.latent_bits
    if latent_bits % LATENT_GROUP_BITS:
        raise UserError(f"model_latent_bits={latent_bits} must be a multiple of {LATENT_GROUP_BITS}.")


PIXEL_FAMILY = ModelFamily(
    model_names=tuple(_VARIANTS),
    default_set="rlmb_next_frame",
    needs_images=True,
    policy_reads_frames=True,
    settings=(
        *FRAME_PREPROCESSING_SETTINGS,
        "frame_stack_size",
        "intrinsic_reward_scale",
        "model_filter_double_steps",
        "model_input_noise",
        "model_latent_bits",
        "model_latent_state_size",
        "model_loss_cutoff",
        "model_num_compress_steps",
        "model_pixel_loss",
        "model_scheduled_sampling_share",
        "model_scheduled_sampling_steps",
        "model_sequence_length",
    ),
    fixed_settings={"model_ensemble_size": 1},
    make_encoder=_make_encoder,
    make_model=_make_model,
    estimate_memory=_estimate_memory,
    validate_hparams=_validate_hparams,
)
