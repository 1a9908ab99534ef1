"""The object family: a model of the objects that are detected and tracked in frames."""

import numpy as np

from worldmodel_rl.config.hparams import HParams
from worldmodel_rl.models.encoder import Encoder
from worldmodel_rl.models.family import (
    FRAME_PREPROCESSING_SETTINGS,
    EncoderSpec,
    ModelFamily,
    estimate_ensemble_memory,
)
from worldmodel_rl.models.objects.encoder import ObjectEncoder
from worldmodel_rl.models.objects.model import ObjectModel


def _make_encoder(spec: EncoderSpec) -> ObjectEncoder:
    frame_shape = spec.observation_space.shape
    assert frame_shape
    # The slot count grows during training, so stored weights determine it.
    slot_count = spec.read_stored_length("perception/slot_class")
    return ObjectEncoder(frame_shape, spec.action_space, spec.hparams.model.num_slots, slot_count)


def _make_model(rng: np.random.Generator, encoder: Encoder, hparams: HParams) -> ObjectModel:
    assert isinstance(encoder, ObjectEncoder)
    return ObjectModel(rng, encoder, hparams.model)


OBJECT_FAMILY = ModelFamily(
    model_names=("object_slots",),
    default_set="rlmb_pixels",
    needs_images=True,
    policy_reads_frames=False,
    settings=(
        *FRAME_PREPROCESSING_SETTINGS,
        "intrinsic_reward_scale",
        "model_ensemble_size",
        "model_num_modes",
        "model_num_slots",
    ),
    make_encoder=_make_encoder,
    make_larger_encoder=lambda spec, encoder, replay, previous_size: encoder.make_larger_encoder(),
    make_model=_make_model,
    estimate_memory=estimate_ensemble_memory,
)
