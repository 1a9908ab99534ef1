"""Keeps the values of users' keywords, such as an API key, out of shared files and error messages.

Every `Spec` setting is confidential unless it is in `PUBLIC_SETTINGS`.
"""

import hashlib
import json
from collections.abc import Mapping
from typing import Any

from worldmodel_rl.config import specs
from worldmodel_rl.config.stored_settings import SPEC_SETTINGS, decode_settings

# These refer to agents and columns, and a copy of `policy/` or `world_model/` needs their values.
PUBLIC_SETTINGS = frozenset({"policies", "exogenous", "constraints"})

# In these, "type" is a keyword like any other, not the name of a component.
_KEYWORD_SETTINGS = frozenset({"env_kwargs", "reset_options", "test_reset_options"})
_DIGEST_KEY = "$digest"


def redact_setting(name: str, value: Any) -> Any:
    """Returns `value` without the values of its keywords. The value of a public setting is unchanged."""
    if name not in SPEC_SETTINGS or name in PUBLIC_SETTINGS:
        return value
    if name in _KEYWORD_SETTINGS and value:
        return (
            dict.fromkeys(map(str, value), specs.REDACTED) if isinstance(value, Mapping) else specs.REDACTED
        )
    return specs.redact_keywords(value)


def redact_settings(values: Mapping[str, Any]) -> dict[str, Any]:
    """Applies `redact_setting` to `values`, by flat name."""
    return {name: redact_setting(name, value) for name, value in values.items()}


def restore_settings(shared: Mapping[str, Any], original: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the stored settings `shared`, with those of `original` of which they are the redacted form."""
    redacted = redact_settings(decode_settings(original))
    return {
        name: original[name]
        if name in SPEC_SETTINGS and name in redacted and redacted[name] == value
        else value
        for name, value in shared.items()
    }


def digest_settings(values: Mapping[str, Any]) -> dict[str, Any]:
    """Returns `values` as JSON data that can be compared, with a digest for each confidential value.

    The function is idempotent, so it also applies to files that store the values themselves.
    """
    return {name: _digest_setting(name, specs.to_json(value)) for name, value in values.items()}


def _digest_setting(name: str, value: Any) -> Any:
    if (isinstance(value, dict) and _DIGEST_KEY in value) or redact_setting(name, value) == value:
        return value
    # A slow hash makes guessing a password expensive. 1 and 1.0 are the same value.
    text = json.dumps(json.loads(json.dumps(value), parse_float=_parse_number), sort_keys=True)
    return {_DIGEST_KEY: hashlib.scrypt(text.encode(), salt=name.encode(), n=2**13, r=8, p=1, dklen=6).hex()}


def _parse_number(text: str) -> float:
    number = float(text)
    return int(number) if number.is_integer() else number
