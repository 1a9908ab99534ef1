"""Tests against tensor2tensor's `HParams` class. The JSON file holds the sets of tensor2tensor 1.15.7."""

import json
from pathlib import Path

import pytest

from worldmodel_rl import UserError
from worldmodel_rl.config.hparam_sets import load_set

HParams = pytest.importorskip("tensor2tensor.utils.hparam").HParams
T2T_SETS = json.loads(Path(__file__).with_name("tensor2tensor_sets.json").read_text())


@pytest.mark.parametrize(
    "name", ["rlmb_base", "rlmb_base_stochastic_discrete", "rlmb_base_recurrent", "rlmb_quick"]
)
def test_t2t_hparams_match_named_set(name):
    actual = load_set(HParams(**T2T_SETS[name])).values()
    expected = load_set(name).values()
    assert {key for key in actual if actual[key] != expected[key]} == {"num_real_env_frames"}


def test_t2t_nested_model_set_is_expanded():
    assert load_set(HParams(**T2T_SETS["rlmb_tiny"])).model.num_compress_steps == 2


def test_t2t_model_free_sets_are_translated():
    tiny = load_set(HParams(**T2T_SETS["rlmf_tiny"]))
    assert (tiny.model_free, tiny.real_batch_size, tiny.real_ppo.epoch_length) == (True, 2, 2)
    assert tiny.num_real_env_frames == 3 * 2 * 2
    assert load_set(HParams(**T2T_SETS["rlmf_base"])).num_real_env_frames == 3000 * 50 * 16


def test_t2t_env_name_overrides_game():
    t2t_hparams = HParams(**T2T_SETS["rlmb_base"]).parse("rl_env_name=CartPole-v1,epochs=3")
    assert (load_set(t2t_hparams).game, load_set(t2t_hparams).epochs) == ("", 3)


def test_t2t_unsupported_value_is_rejected():
    t2t_hparams = HParams(**T2T_SETS["rlmb_base"])
    with pytest.raises(UserError, match="wm_policy_param_sharing is not supported"):
        load_set(t2t_hparams.parse("wm_policy_param_sharing=true"))


def test_t2t_unknown_setting_is_rejected():
    with pytest.raises(UserError, match="Unknown setting 'epocs'"):
        load_set(HParams(epocs=3))


def test_t2t_model_free_overrides_are_translated():
    hparams = load_set("rlmf_base", {"batch_size": "4", "ppo_epochs_num": "10", "ppo_gae_gamma": "0.9"})
    assert (hparams.num_real_env_frames, hparams.real_ppo.gae_gamma) == (10 * 512 * 4, 0.9)


def test_t2t_nested_set_override_is_expanded():
    assert load_set("rlmb_base", {"generative_model_params": "next_frame_tiny"}).model.hidden_size == 16


def test_t2t_unsupported_setting_with_default_value_is_ignored():
    assert load_set("rlmb_base", {"learning_rate_bump": "3.0"}) == load_set("rlmb_base")
