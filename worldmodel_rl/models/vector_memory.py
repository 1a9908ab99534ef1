"""The memory that training a vector model needs."""

from collections.abc import Iterator
from typing import Any

from gymnasium import Space

from worldmodel_rl.config.hparams import HParams
from worldmodel_rl.models.encoder import Encoder
from worldmodel_rl.models.family import FLOAT_BYTES, MemoryEstimate, estimate_ensemble_memory, get_state_bytes
from worldmodel_rl.models.history.encoder import HistoryEncoder
from worldmodel_rl.models.vector_encoder import VectorEncoder
from worldmodel_rl.models.vector_model import has_dense_skip

_COPIES_PER_WEIGHT = 5  # The value, the gradient, two moments and the best value so far.
# A state and its successor, for 25 updates at once, or for one update and 8 validation batches.
_STATES_PER_BATCH_ENTRY = 50
_STATES_PER_LARGE_BATCH_ENTRY = 18
_OUTPUT_COPIES = 3  # The output, its log-likelihood and its gradient.
_RIDGE_MATRIX_BYTES = 16  # The float64 Gram matrix and its eigenvectors.


def estimate_vector_memory(
    hparams: HParams, observation_space: Space[Any], encoder: Encoder
) -> Iterator[MemoryEstimate]:
    """Yields the estimates of any ensemble, and those that grow with the observation's width."""
    assert isinstance(encoder, VectorEncoder)
    yield from estimate_ensemble_memory(hparams, observation_space, encoder)
    if hparams.world_model is not None:
        return
    settings = hparams.model
    coding = encoder.coding
    input_size = encoder.feature_spec.shape[0] + encoder.actions.width
    output_size = settings.num_modes * (2 * coding.num_reals + coding.num_logits)
    weight_count = settings.hidden_size * (input_size + output_size)
    state_count = _STATES_PER_LARGE_BATCH_ENTRY
    if has_dense_skip(coding, settings):
        state_count = _STATES_PER_BATCH_ENTRY
        weight_count += input_size * output_size
    example_bytes = state_count * get_state_bytes(encoder) + _OUTPUT_COPIES * output_size * FLOAT_BYTES
    member_bytes = _COPIES_PER_WEIGHT * weight_count * FLOAT_BYTES + settings.batch_size * example_bytes
    yield MemoryEstimate(
        ("model_batch_size", "model_ensemble_size", "model_num_modes", "model_max_dense_skip_width"),
        settings.ensemble_size * member_bytes,
    )
    if isinstance(encoder, HistoryEncoder):
        linear_bytes = settings.ensemble_size * input_size * coding.num_reals * FLOAT_BYTES
        yield MemoryEstimate(
            ("model_history_length", "exogenous"), linear_bytes + _RIDGE_MATRIX_BYTES * input_size**2
        )
