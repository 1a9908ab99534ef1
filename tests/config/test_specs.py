import fractions
import json

import keras
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete

from worldmodel_rl import UserError
from worldmodel_rl.config import specs
from worldmodel_rl.config.hparam_sets import load_set
from worldmodel_rl.config.hparams import HParams
from worldmodel_rl.runs.builders import make_encoder, make_policy
from worldmodel_rl.runs.bundles import PolicyBundle
from worldmodel_rl.runs.run_spec import RunSpec

HALF_SPEC = {"type": "fractions.Fraction", "denominator": 6}
DENSE_SPEC = {"type": "Dense", "units": 5, "activation": "tanh"}


def build_fraction(spec):
    return specs.build_component(
        "component", specs.load_spec("component", spec), fractions.Fraction, numerator=3, unused=1
    )


def save_policy(directory, **settings):
    run_spec = RunSpec(HParams().replace(settings), Box(-1, 1, (4,)), Discrete(2))
    encoder = make_encoder(run_spec)
    bundle = PolicyBundle(run_spec, encoder, make_policy(run_spec, encoder))
    bundle.policy.torsos[0].variables[0].assign(bundle.policy.torsos[0].variables[0] + 1)
    bundle.save(directory, 1)
    return bundle.policy


def test_all_spec_forms_build_equal_components(tmp_path):
    (tmp_path / "a.json").write_text(json.dumps(HALF_SPEC), encoding="utf-8-sig")
    (tmp_path / "a.YAML").write_text("type: fractions:Fraction\r\ndenominator: 6\r\n", encoding="utf-16")
    files = (tmp_path / "a.json", str(tmp_path / "a.YAML"))
    assert [build_fraction(spec) for spec in (fractions.Fraction(1, 2), HALF_SPEC, *files)] == [0.5] * 4


def test_callable_receives_only_keywords_in_its_signature():
    assert build_fraction(fractions.Fraction) == build_fraction("fractions.Fraction") == 3


def test_yaml_and_toml_parse_scientific_notation(tmp_path):
    (tmp_path / "a.yml").write_text("low: -1e-3")
    (tmp_path / "a.toml").write_text("[reset_options]\nlow = -1e-3")
    assert (
        specs.load_spec("component", tmp_path / "a.yml")
        == load_set(tmp_path / "a.toml").reset_options
        == {"low": -0.001}
    )


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("fractions.Fractoin", "Cannot import"),
        ("none.yaml", "Cannot read component from none.yaml"),
        ({"denominator": 6}, "a dict with a type"),
        ({**HALF_SPEC, "color": 1}, "unexpected keyword argument 'color'"),
        (lambda: 7, "must be an instance of Fraction, got 7"),
    ],
)
def test_invalid_spec_is_rejected(spec, message):
    with pytest.raises(UserError, match=message):
        build_fraction(spec)


def test_custom_network_is_not_imported_on_load(tmp_path):
    save_policy(tmp_path, network=DENSE_SPEC)
    with pytest.raises(UserError, match=r"trained with network=.*Dense.* Pass network again"):
        PolicyBundle.load(tmp_path)


def test_custom_network_weights_are_restored(tmp_path):
    policy = save_policy(tmp_path, network=DENSE_SPEC)
    loaded = PolicyBundle.load(tmp_path, {"network": keras.layers.Dense(5, "tanh")})
    features = np.ones([1, 4], np.float32)
    assert np.array_equal(loaded.policy(features)[0].logits, policy(features)[0].logits)


def test_network_instance_cannot_be_cloned(tmp_path):
    save_policy(tmp_path, network=DENSE_SPEC)
    loaded = PolicyBundle.load(tmp_path, {"network": keras.layers.Dense(5, "tanh")})
    with pytest.raises(UserError, match="not as an instance"):
        loaded.clone_architecture()


def test_activation_and_initializer_are_selected_by_name(tmp_path):
    torso = save_policy(tmp_path, policy_activation="relu", policy_initialiser="orthogonal").torsos[1]
    kernel = torso.layers[1].kernel.numpy()
    assert kernel.T @ kernel == pytest.approx(np.eye(64), abs=1e-5)
    assert torso(np.ones([1, 4], np.float32)).numpy().min() == 0
