import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from worldmodel_rl import UserError
from worldmodel_rl.config import specs
from worldmodel_rl.config.hparam_sets import get_named_sets, get_set_description, load_set
from worldmodel_rl.config.hparams import (
    EVAL_OVERRIDABLE_SETTINGS,
    MODEL_ARCHITECTURE_SETTINGS,
    RESUME_MUTABLE_SETTINGS,
    SETTINGS,
    HParams,
    get_setting_names,
)
from worldmodel_rl.config.overrides import parse_overrides
from worldmodel_rl.config.setting import Group


def parse_hparams(*texts):
    return HParams().replace(parse_overrides(texts))


def test_overrides_are_converted_to_declared_types():
    hparams = parse_hparams(
        "num_real_env_frames=1e5, grayscale=True,eval_sampling_temps=[0.0, 0.5],", "model_train_steps=1_000"
    )
    assert hparams.num_real_env_frames == 100_000
    assert hparams.grayscale is True
    assert hparams.model.train_steps == 1000
    assert hparams.eval_sampling_temps == (0.0, 0.5)


def test_string_override_keeps_punctuation():
    assert parse_hparams("rl_env_name=my.module:ns/Env-v0").rl_env_name == "my.module:ns/Env-v0"


def test_large_integer_override_is_exact():
    assert parse_hparams("seed=9007199254740993").seed == 9007199254740993


def test_ppo_and_real_ppo_settings_are_independent():
    hparams = parse_hparams("ppo_gae_gamma=0.5,real_ppo_gae_gamma=0.25")
    assert (hparams.ppo.gae_gamma, hparams.real_ppo.gae_gamma) == (0.5, 0.25)


@settings(max_examples=50, derandomize=True)
@given(
    st.dictionaries(
        st.from_regex(r"[a-z_]{1,8}", fullmatch=True),
        st.from_regex(r"[a-z0-9:./-]{1,8}", fullmatch=True) | st.lists(st.integers().map(str), max_size=3),
    ),
    st.sampled_from([",", ", ", " ,  "]),
)
def test_parse_overrides_round_trips(values, separator):
    texts = [
        f"{name}={value if isinstance(value, str) else '[' + separator.join(value) + ']'}"
        for name, value in values.items()
    ]
    assert parse_overrides([separator.join(texts)]) == parse_overrides(texts) == values


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("ppo_gae_gama=0.9", "'ppo_gae_gama'. Did you mean 'ppo_gae_gamma'"),
        ("ppo_gae_gamma=1.5", "ppo_gae_gamma must be a number from 0 to 1"),
        ("ppo_gae_gamma=nan", "ppo_gae_gamma must be"),
        ("epochs=2.5", "epochs must be an integer"),
        ("num_real_env_frames=1e12", "num_real_env_frames must be"),
        ("num_real_env_frames=100,000", "Cannot parse '000'"),
        ("grayscale=maybe", "true or false"),
        ("exploration=epsilom", "Did you mean 'epsilon'"),
        ("seed=1 game=pong", "Cannot parse"),
    ],
)
def test_invalid_override_is_rejected(text, message):
    with pytest.raises(UserError, match=message):
        parse_hparams(text)


@pytest.mark.parametrize("name", get_named_sets())
def test_named_set_has_description(name):
    assert get_set_description(name)


@pytest.mark.parametrize("name", get_named_sets())
def test_named_set_round_trips_through_json(name):
    hparams = load_set(name, {"reset_options": {"low": [-0.1, 0.1]}})
    serialized = json.dumps(specs.to_json(hparams.values()), allow_nan=False)
    assert HParams().replace(json.loads(serialized)) == hparams


def test_resume_mutable_settings_are_runtime_options_and_env_checks():
    assert (
        get_setting_names(Group.RUNTIME) | {"env_timeout", "check_bounds", "screen_readings"}
        == RESUME_MUTABLE_SETTINGS
    )


def test_eval_overridable_settings_include_runtime_options_and_exclude_training_options():
    assert RESUME_MUTABLE_SETTINGS | {"seed", "planner_num_rollouts", "network"} <= EVAL_OVERRIDABLE_SETTINGS
    assert EVAL_OVERRIDABLE_SETTINGS.isdisjoint({"policy_hidden_size", "grayscale", "policies"})


def test_architecture_settings_exclude_optimization_options():
    assert {"model_hidden_size", "frame_stack_size", "action_repeat"} <= MODEL_ARCHITECTURE_SETTINGS
    assert MODEL_ARCHITECTURE_SETTINGS.isdisjoint({"model_learning_rate", "policy_hidden_size"})


@pytest.mark.parametrize(
    ("group", "prefix"),
    [(Group.EVALUATION, "eval_"), (Group.MODEL_EVALUATION, "wm_eval_"), (Group.DQN, "dqn_")],
)
def test_group_contains_settings_with_prefix(group, prefix):
    assert get_setting_names(group) == {name for name in SETTINGS if name.startswith(prefix)}


@pytest.mark.parametrize(
    ("base_algo", "real", "expected"),
    [
        ("ppo", False, "ppo"),
        ("ppo", True, "real_ppo"),
        ("dqn", True, "dqn"),
        ("new_learner", True, "real_ppo"),
    ],
)
def test_learner_prefix_depends_on_algorithm_and_env(base_algo, real, expected):
    assert HParams().replace({"base_algo": base_algo}).get_learner_prefix(real=real) == expected


def test_default_set_is_selected_by_model():
    overrides = {"generative_model": "next_frame_basic_recurrent"}
    assert load_set(None, overrides) == load_set("rlmb_next_frame", overrides)


def test_default_set_is_selected_by_observation_type():
    assert load_set("rlmb_tiny", images=True).generative_model == "object_slots"
    assert load_set("rlmb_tiny", images=False).generative_model == "vector_ensemble"


def test_set_file_with_bom_and_crlf_extends_sibling_file(tmp_path):
    (tmp_path / "base.toml").write_text('extends = "rlmf_base"\nseed = 1\nepochs = 7\n')
    (tmp_path / "custom.toml").write_bytes(
        b'\xef\xbb\xbfextends = "base.toml"\r\nseed = 2\r\n[real_ppo]\r\ngae_gamma = 0.5\r\n'
    )
    hparams = load_set(tmp_path / "custom.toml", images=False)
    assert (hparams.model_free, hparams.epochs, hparams.seed, hparams.real_ppo.gae_gamma) == (True, 7, 2, 0.5)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("sed = 1", "custom.toml: Unknown setting 'sed'"),
        ("seed = ", "not valid TOML"),
        ('extends = "custom.toml"', "extends itself"),
        ('extends = "rlmb_vektor"', "Did you mean 'rlmb_vector'"),
        ("ppo_gae_gamma = 0.1\n[ppo]\ngae_gamma = 0.2", "twice"),
    ],
)
def test_invalid_set_file_is_rejected(tmp_path, content, message):
    (tmp_path / "custom.toml").write_text(content)
    with pytest.raises(UserError, match=message):
        load_set(tmp_path / "custom.toml", images=False)
