import numpy as np
import pytest
import tensorflow as tf
from linear_model import LinearModel, make_experience

from worldmodel_rl.config.network_settings import ModelSettings
from worldmodel_rl.learners.model_trainer import ModelTrainer


class ScalarGainModel(LinearModel):
    def __init__(self):
        super().__init__(gain=tf.Variable(0.0))

    def loss(self, examples):
        delta = tf.cast(examples.next_state.reals - examples.state.reals, tf.float32)
        return tf.square(delta[..., 0] - self.gain)


def test_scalar_weight_of_custom_model_is_trained():
    model = ScalarGainModel()
    trainer = ModelTrainer(model, ModelSettings(learning_rate=0.1, batch_size=4, weight_decay=0.0))
    trainer.train(make_experience(model, [1] * 20), 100, np.random.default_rng(0))
    assert model.gain.numpy() == pytest.approx(1, abs=0.1)


def test_dry_updates_do_not_change_optimizer_state():
    model = ScalarGainModel()
    trainer = ModelTrainer(model, ModelSettings(batch_size=4))
    trainer.run_dry_updates(make_experience(model, [1] * 20))
    assert int(trainer.optimizer.step_count) == 0
