"""The types of values in users' YAML and JSON files, and errors for invalid files."""

import pytest

from worldmodel_rl import UserError
from worldmodel_rl.config.hparams import HParams
from worldmodel_rl.config.overrides import parse_overrides


def load_options(directory, text, suffix="yaml"):
    path = directory / f"options.{suffix}"
    path.write_text(text)
    return HParams().replace({"reset_options": path}).reset_options


@pytest.mark.parametrize(
    "text", ["NO", "off", "12:30", "01234", "007.5", "2026-03-01", "2026_03", "1.2.3e4", "="]
)
def test_unquoted_yaml_text_stays_text(tmp_path, text):
    assert load_options(tmp_path, f"value: {text}") == {"value": text}


@pytest.mark.parametrize(
    ("text", "expected"),
    [("0", 0), ("-12", -12), ("10_000", 10000), ("1e3", 1000.0), ("-.5", -0.5), ("True", True), ("", None)],
)
def test_yaml_scalar_keeps_its_type(tmp_path, text, expected):
    assert repr(load_options(tmp_path, f"value: {text}")["value"]) == repr(expected)


def test_yaml_merge_key_can_be_overridden(tmp_path):
    assert load_options(tmp_path, "a: &a {x: 1, y: 2}\nb: {<<: *a, x: 3}")["b"] == {"x": 3, "y": 2}


@pytest.mark.parametrize("suffix", ["yaml", "json"])
def test_duplicate_key_is_rejected(tmp_path, suffix):
    with pytest.raises(UserError, match="'zone' is defined twice"):
        load_options(tmp_path, '{"zone": 1, "zone": 2}', suffix)


@pytest.mark.parametrize("text", ["key: SECRET: 1", "key: *SECRET", "key: !SECRET"])
def test_yaml_error_names_line_and_omits_content(tmp_path, text):
    with pytest.raises(UserError, match="in line 1") as error:
        load_options(tmp_path, text)
    assert "SECRET" not in str(error.value)


def test_override_error_omits_keyword_values():
    with pytest.raises(UserError, match="Cannot parse") as error:
        parse_overrides(["reset_options={key: SECRET},seed"])
    assert "SECRET" not in str(error.value)
