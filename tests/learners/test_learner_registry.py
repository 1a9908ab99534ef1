import pytest
from gymnasium.spaces import Box, Discrete

from worldmodel_rl import UserError
from worldmodel_rl.config.hparams import HParams
from worldmodel_rl.config.learner_settings import LearnerSettings
from worldmodel_rl.core.coding import Coding
from worldmodel_rl.learners.registry import LEARNERS, get_learner_class, needs_replay


def test_unknown_learner_name_is_rejected():
    with pytest.raises(UserError, match="Unknown base_algo 'sac'"):
        get_learner_class("sac")


@pytest.mark.parametrize("real", [False, True])
@pytest.mark.parametrize("base_algo", LEARNERS)
def test_each_learner_has_settings(base_algo, real):
    assert isinstance(HParams(base_algo=base_algo).get_learner_settings(real=real), LearnerSettings)


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [({"base_algo": "ppo"}, False), ({"base_algo": "dqn"}, True), ({"aux_value_replay": 1.0}, True)],
)
def test_replay_is_needed_by_dqn_and_auxiliary_losses(overrides, expected):
    assert needs_replay(HParams().replace(overrides)) == expected


@pytest.mark.parametrize(
    ("base_algo", "name", "value"),
    [
        ("dqn", "policy_memory_size", 8),
        ("dqn", "learn_from_real_steps", True),
        ("es", "learn_from_real_steps", True),
        ("es", "aux_causality", 1.0),
        ("es", "num_actors", 1),
    ],
)
def test_learner_rejects_unsupported_setting(base_algo, name, value):
    hparams = HParams().replace({"base_algo": base_algo, "model_free": True, name: value})
    with pytest.raises(UserError, match=f"base_algo={base_algo} does not work with {name}={value}"):
        get_learner_class(base_algo).validate_hparams(hparams)


def test_es_accepts_actors_in_model_based_training():
    get_learner_class("es").validate_hparams(HParams().replace({"base_algo": "es", "num_actors": 1}))


def test_dqn_requires_discrete_actions():
    get_learner_class("dqn").validate_actions(Coding(Discrete(2)))
    with pytest.raises(UserError, match="requires a fully discrete action space"):
        get_learner_class("dqn").validate_actions(Coding(Box(-1, 1, (1,))))
