"""Converts settings to and from the JSON of a run's files, keeping the types of users' keyword values."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from worldmodel_rl.config import specs
from worldmodel_rl.config.hparams import SETTINGS
from worldmodel_rl.core.stored_names import StoredText

SPEC_SETTINGS = frozenset(name for name, setting in SETTINGS.items() if setting.type is specs.Spec)


def encode_settings(values: Mapping[str, Any]) -> dict[str, Any]:
    """Returns `values`, by flat name, as JSON data. Tuples, arrays and integer keys of a spec are tagged."""
    return {
        name: _encode_value(value) if name in SPEC_SETTINGS else specs.to_json(value)
        for name, value in values.items()
    }


def decode_settings(content: Mapping[str, Any]) -> dict[str, Any]:
    """Inverts `encode_settings`. Each string that could name code or a file becomes a `StoredText`."""
    return {
        name: _decode_value(value) if name in SPEC_SETTINGS or name == "rl_env_name" else value
        for name, value in content.items()
    }


def _encode_value(value: Any) -> Any:
    if isinstance(value, Mapping):
        if any(type(key) is int for key in value):
            return {
                "$items": [
                    [key if type(key) is int else str(key), _encode_value(item)]
                    for key, item in value.items()
                ]
            }
        return {str(key): _encode_value(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        items = [_encode_value(item) for item in value]
        return {"$tuple": items} if type(value) is tuple else items
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        return {"$array": value.tolist(), "dtype": value.dtype.name}
    return specs.to_json(value)


def _decode_value(value: Any) -> Any:
    match value:
        case {"$tuple": list(items)}:
            return tuple(map(_decode_value, items))
        case {"$items": list(pairs)}:
            return {key: _decode_value(item) for key, item in pairs}
        case {"$array": items, "dtype": str(dtype)}:
            return np.array(items, dtype)
        case dict():
            return {key: _decode_value(item) for key, item in value.items()}
        case list():
            return list(map(_decode_value, value))
        case str():
            return StoredText(value)
    return value
