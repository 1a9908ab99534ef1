import pytest

from toy_envs import Catch, Corridor
from worldmodel_rl import UserError
from worldmodel_rl.config.hparam_sets import load_set
from worldmodel_rl.config.hparams import SETTINGS
from worldmodel_rl.models.registry import MODEL_FAMILIES
from worldmodel_rl.runs.resolve import resolve_new_run

PIXEL_MODEL = {"generative_model": "next_frame_basic_deterministic"}


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"generative_model": "object_slot"}, "Unknown generative_model .* Did you mean 'object_slots'"),
        ({"base_algo": "sac"}, "Unknown base_algo 'sac'"),
    ],
)
def test_unknown_registry_name_is_rejected_before_env_is_created(overrides, message):
    with pytest.raises(UserError, match=message):
        resolve_new_run(None, overrides, lambda: pytest.fail("The env was created."))


@pytest.mark.parametrize(
    ("factory", "overrides", "message"),
    [
        (Corridor, {"model_num_slots": 3}, "model_num_slots=3 .* generative_model=vector_ensemble"),
        (Catch, {"model_activation": "tanh"}, "model_activation=tanh .* generative_model=object_slots"),
        (Catch, PIXEL_MODEL | {"model_ensemble_size": 3}, "model_ensemble_size=3 has no effect"),
    ],
)
def test_override_ignored_by_model_is_rejected(factory, overrides, message):
    with pytest.raises(UserError, match=message):
        resolve_new_run("rlmb_tiny", overrides, factory)


@pytest.mark.parametrize(
    ("factory", "overrides"),
    [
        pytest.param(Corridor, {"model_latent_bits": 128}, id="default"),
        pytest.param(Corridor, {"model_latent_bits": 8}, id="set_value"),
        pytest.param(Catch, PIXEL_MODEL | {"model_ensemble_size": 1}, id="fixed_value"),
    ],
)
def test_ignored_setting_with_neutral_value_is_accepted(factory, overrides):
    run_spec, _ = resolve_new_run("rlmb_tiny", overrides, factory)
    assert overrides.items() <= run_spec.hparams.values().items()


def test_ignored_setting_is_accepted_for_stored_run():
    run_spec, _ = resolve_new_run("rlmb_tiny", {"model_num_slots": 3}, Corridor, allow_ignored_settings=True)
    assert run_spec.hparams.model.num_slots == 3


@pytest.mark.parametrize("model_name", MODEL_FAMILIES)
def test_family_default_set_is_selected_for_model(model_name):
    family = MODEL_FAMILIES[model_name]
    overrides = {"generative_model": model_name}
    assert load_set(None, overrides, images=family.needs_images) == load_set(family.default_set, overrides)


@pytest.mark.parametrize("model_name", MODEL_FAMILIES)
def test_family_declares_only_existing_settings(model_name):
    family = MODEL_FAMILIES[model_name]
    assert {*family.settings, *family.fixed_settings} <= SETTINGS.keys()
