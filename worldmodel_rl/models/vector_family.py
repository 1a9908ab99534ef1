"""The vector family: an ensemble of MLPs on flattened observations of any space."""

import logging
from typing import Any

import numpy as np

from worldmodel_rl.config.hparams import HParams
from worldmodel_rl.core import multi_agent
from worldmodel_rl.core.errors import UserError
from worldmodel_rl.models.encoder import Encoder
from worldmodel_rl.models.family import EncoderSpec, ModelFamily
from worldmodel_rl.models.history.encoder import HistoryEncoder
from worldmodel_rl.models.history.model import HistoryModel
from worldmodel_rl.models.history.selection import select_history_length
from worldmodel_rl.models.multi_agent_encoder import MultiAgentEncoder
from worldmodel_rl.models.vector_encoder import MovingAverageEncoder, VectorEncoder
from worldmodel_rl.models.vector_memory import estimate_vector_memory
from worldmodel_rl.models.vector_model import VectorModel
from worldmodel_rl.replay.buffer import ReplayBuffer

_LOGGER = logging.getLogger(__name__)

# Beyond this many observation and action features, a linear model of them costs more than it gains.
_MAX_LINEAR_MODEL_WIDTH = 128


def make_vector_encoder(spec: EncoderSpec) -> VectorEncoder:
    """Creates the encoder of a vector model, or of a model-free policy on observations other than images."""
    hparams = spec.hparams
    if multi_agent.is_multi_agent(spec.observation_space):
        policy_names = multi_agent.get_policy_names(
            hparams.policies, spec.observation_space, spec.action_space
        )
        return MultiAgentEncoder(policy_names, *_get_encoder_arguments(spec))
    if hparams.model.memory and not hparams.model_free:
        return MovingAverageEncoder(*_get_encoder_arguments(spec))
    stored_length = spec.read_stored_length("encoder/lags")
    if stored_length is not None:
        return _make_history_encoder(spec, stored_length)
    if hparams.model.history_length or spec.exogenous_columns:
        return _make_history_encoder(spec, hparams.model.history_length or 0)
    return VectorEncoder(*_get_encoder_arguments(spec))


def _make_larger_encoder(
    spec: EncoderSpec, encoder: VectorEncoder, replay: ReplayBuffer, previous_replay_size: int
) -> HistoryEncoder | None:
    """Selects the history length whenever the size of `replay` has passed a power of two."""
    hparams = spec.hparams
    is_automatic = hparams.model.history_length is None and not _find_history_conflict(hparams)
    is_too_wide = encoder.coding.width + encoder.actions.width > _MAX_LINEAR_MODEL_WIDTH
    has_grown = len(replay).bit_length() > previous_replay_size.bit_length()
    if not (is_automatic and has_grown) or is_too_wide or isinstance(encoder, MultiAgentEncoder):
        return None
    current_length = encoder.history_length if isinstance(encoder, HistoryEncoder) else 0
    series = encoder.make_time_series(replay, encoder.encode_replay(replay))
    length = select_history_length(series, replay.get_step_indices(), current_length)
    if length > current_length:
        _LOGGER.info("Past steps improve held-out predictions, so the state holds the last %d.", length)
        return _make_history_encoder(spec, length)
    # No real step corrects what a model gets wrong about a log, so it is always trained on rollouts.
    if not isinstance(encoder, HistoryEncoder) and not hparams.num_real_env_frames:
        return _make_history_encoder(spec, 0)
    return None


def _make_history_encoder(spec: EncoderSpec, history_length: int) -> HistoryEncoder:
    hparams = spec.hparams
    # A user's network is sized for the features of one observation, unless the user asked for history.
    has_custom_policy = hparams.network is not None or hparams.actor_critic is not None
    return HistoryEncoder(
        *_get_encoder_arguments(spec),
        history_length=history_length,
        exogenous_columns=spec.exogenous_columns,
        policy_reads_history=hparams.model.history_length is not None or not has_custom_policy,
    )


def _get_encoder_arguments(spec: EncoderSpec) -> tuple[Any, ...]:
    hparams = spec.hparams
    has_action_mask = bool(hparams.action_masks)
    component_count = hparams.model.picture_components
    return spec.observation_space, spec.action_space, component_count, has_action_mask, spec.image_paths


def _find_history_conflict(hparams: HParams) -> str | None:
    """Returns the name of a setting that determines the state in another way, if one is set."""
    if hparams.world_model is not None:
        return "world_model"
    return "model_memory" if hparams.model.memory else None


def _make_model(rng: np.random.Generator, encoder: Encoder, hparams: HParams) -> VectorModel:
    if isinstance(encoder, HistoryEncoder):
        return HistoryModel(rng, encoder, hparams.model)
    assert isinstance(encoder, VectorEncoder)
    return VectorModel(rng, encoder, hparams.model)


def _validate_hparams(hparams: HParams) -> None:
    if hparams.model.ensemble_size < 2:
        raise UserError(
            f"generative_model={hparams.generative_model} requires a model_ensemble_size of at least 2 "
            f"to estimate its uncertainty, got {hparams.model.ensemble_size}."
        )
    conflict = _find_history_conflict(hparams)
    if conflict and (hparams.model.history_length or hparams.exogenous is not None):
        raise UserError(f"model_history_length and exogenous cannot be combined with {conflict}.")


VECTOR_FAMILY = ModelFamily(
    model_names=("vector_ensemble",),
    default_set="rlmb_vector",
    needs_images=False,
    policy_reads_frames=False,
    settings=(
        "exogenous",
        "model_activation",
        "model_ensemble_size",
        "model_history_length",
        "model_max_dense_skip_width",
        "model_memory",
        "model_num_modes",
        "model_picture_components",
    ),
    fixed_settings={"intrinsic_reward_scale": 0.0},
    make_encoder=make_vector_encoder,
    make_larger_encoder=_make_larger_encoder,
    make_model=_make_model,
    estimate_memory=estimate_vector_memory,
    validate_hparams=_validate_hparams,
)
