import numpy as np
import pytest
import tensorflow as tf
from gymnasium.spaces import Box, Discrete

from worldmodel_rl.config.network_settings import ModelSettings
from worldmodel_rl.core import nests, random
from worldmodel_rl.learners.model_trainer import ModelTrainer
from worldmodel_rl.models.history.encoder import HistoryEncoder
from worldmodel_rl.models.history.model import HistoryModel
from worldmodel_rl.models.vector_encoder import MovingAverageEncoder, VectorEncoder
from worldmodel_rl.models.vector_model import VectorModel
from worldmodel_rl.replay.buffer import ReplayBuffer

SPACES = (Box(-1, 1, (6,), np.float32), Discrete(2))
ROW_COUNT = 160


def generate_replay(rng):
    """Returns random episodes with clocks, constant and nearly constant columns, and terminal rewards."""
    length = rng.integers(3, 12)
    episodes, times = np.divmod(np.arange(ROW_COUNT), length + 1)
    cues = rng.integers(2, size=ROW_COUNT)[episodes]
    actions = rng.integers(2, size=ROW_COUNT)
    columns = [
        times / length,
        1 - times / (length + 0.1) + rng.uniform(0, 10 ** rng.uniform(-7, -4), ROW_COUNT) - 1e-3,
        np.full(ROW_COUNT, rng.uniform(-1, 1)),
        0.5 + rng.normal(0, 10 ** rng.uniform(-8, -5), ROW_COUNT),
        np.where(times == 0, 2 * cues - 1, 0),
        (rng.random(ROW_COUNT) < 0.01) * 10 ** rng.uniform(-30, 0),
    ]
    terminated = times == length
    rows = {"observation": np.column_stack(columns), "action": actions, "first": times == 0}
    rows |= {"terminated": terminated, "reward": terminated * (actions == cues) * 10 ** rng.uniform(-3, 3)}
    replay = ReplayBuffer(None, *SPACES)
    replay.append(replay.make_rows(ROW_COUNT, rows))
    return replay


def fit_model(model, replay):
    experience = model.make_experience(replay)
    model.encoder.fit(replay)
    experience.refresh(from_scratch=True)
    model.fit(experience)
    return experience


@pytest.mark.parametrize(
    ("model_class", "make_encoder", "max_dense_skip_width"),
    [
        (VectorModel, VectorEncoder, 1),
        (VectorModel, MovingAverageEncoder, 0),
        (HistoryModel, lambda *spaces: HistoryEncoder(*spaces, history_length=2), 0),
    ],
    ids=["diagonal_skip", "moving_average", "history"],
)
def test_losses_and_rollouts_are_finite_on_generated_envs(model_class, make_encoder, max_dense_skip_width):
    rng = np.random.default_rng(0)
    settings = ModelSettings(
        hidden_size=16, num_layers=1, batch_size=16, max_dense_skip_width=max_dense_skip_width
    )
    model = model_class(rng, make_encoder(*SPACES), settings)
    model.allows_xla = False
    trainer = ModelTrainer(model, settings)
    predict = nests.make_tf_function(model.predict, xla=False)
    for _ in range(3):
        experience = fit_model(model, generate_replay(rng))
        assert np.isfinite(list(trainer.train(experience, 25, rng).values())).all()
        state = tf.nest.map_structure(tf.constant, experience.get_states(np.arange(64)))
        # The rollout continues past the end of the episodes, where the clocks reach their bounds.
        for _ in range(16):
            state, reward, *_ = predict(state, rng.integers(2, size=64), random.sample_seed(rng))
            assert np.isfinite(reward).all()
            assert np.isfinite(model.encoder.features(state)).all()


def test_rounding_errors_of_a_clock_are_not_standardized():
    rng = np.random.default_rng(0)
    model = VectorModel(rng, VectorEncoder(*SPACES), ModelSettings())
    fit_model(model, generate_replay(rng))
    assert model.delta_normalizer.nonconstant_mask.numpy()[[0, 4]].tolist() == [0, 1]
