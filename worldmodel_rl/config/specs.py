"""Specs of custom components: an object, a callable, a dotted path, a dict, or a JSON or YAML file.

A dict gives its callable under "type", and its other entries are keyword arguments of that callable. In each
function, `setting_name` is the setting that holds the spec, for use in error messages.
"""

import inspect
import os
import pkgutil
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import gymnasium
import numpy as np

from worldmodel_rl.config.spec_files import parse_inline_mapping, read_spec_file
from worldmodel_rl.core.errors import UserError
from worldmodel_rl.core.stored_names import StoredText, import_stored_module, make_stored_name_error

Spec = Annotated[Any, "spec"]

REDACTED = "<redacted>"  # Replaces the value of a keyword in files that are made to be shared.

_FILE_SUFFIXES = (".json", ".yaml", ".yml")
_PLACEHOLDER_KEY = "$given"  # Marks a stored component that the user must pass again to load the run.


def load_spec(setting_name: str, spec: Any) -> Any:
    """Replaces each file path in `spec` by the file's content, so that a run does not depend on the file.

    A string in braces, as given on the command line, is parsed as a JSON or YAML mapping. A string from a
    run's files is neither parsed nor read.
    """
    if isinstance(spec, StoredText):
        return spec or None
    if isinstance(spec, str) and spec.startswith("{") and spec.endswith("}"):
        return parse_inline_mapping(setting_name, spec)
    if type(spec) in (list, tuple):
        return [load_spec(setting_name, item) for item in spec]
    if not (isinstance(spec, str | os.PathLike) and str(spec).lower().endswith(_FILE_SUFFIXES)):
        return None if isinstance(spec, str) and not spec else spec
    return read_spec_file(setting_name, Path(spec).expanduser())


def to_json(value: Any) -> Any:
    """Converts `value` to JSON data. Any other Python object becomes a placeholder with its name."""
    if isinstance(value, Mapping):
        return {str(key): to_json(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return [to_json(item) for item in value]
    if isinstance(value, str | int | float | None):
        return value
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    return {_PLACEHOLDER_KEY: getattr(value, "__qualname__", type(value).__qualname__)}


def redact_keywords(spec: Any) -> Any:
    """Returns `spec` with `REDACTED` for the value of each keyword. The names of components remain."""
    if isinstance(spec, Mapping):
        return {
            str(key): redact_keywords(item) if key in ("type", _PLACEHOLDER_KEY) else REDACTED
            for key, item in spec.items()
        }
    return [redact_keywords(item) for item in spec] if type(spec) in (list, tuple) else to_json(spec)


def make_placeholder(spec: Any) -> Any:
    """Marks a stored `spec` as not buildable, because opening a run must not execute code that it names."""
    return spec if spec is None or _is_placeholder(spec) else {_PLACEHOLDER_KEY: spec}


def to_list(spec: Any) -> list[Any]:
    """Flattens `spec`, which is None, one spec or nested lists of specs, to a list."""
    if type(spec) is list:
        return [component for item in spec for component in to_list(item)]
    return [] if spec is None else [spec]


def to_dict(setting_name: str, spec: Any) -> dict[str, Any]:
    """Returns a copy of `spec`, which must be a mapping or None."""
    _reject_placeholders(setting_name, spec)
    if not isinstance(spec, Mapping | None):
        raise UserError(
            f"The setting {setting_name} must be a dict, or a JSON or YAML file, got a {type(spec).__name__}."
        )
    return dict(spec or {})


def to_keywords(setting_name: str, spec: Any) -> dict[str, Any]:
    """Like `to_dict`, for keywords that are passed to a user's code, in which all strings are plain."""
    return {key: _to_plain_value(value) for key, value in to_dict(setting_name, spec).items()}


def resolve_callable(
    setting_name: str, target: Any, default_module: str = "", expected_type: Any = None
) -> Any:
    """Returns the callable that `target` is or names. A bare name is looked up in `default_module`.

    A name from a run's files must be an env, wrapper or writer class that is a subclass of `expected_type`.
    """
    _reject_placeholders(setting_name, target)
    if isinstance(target, str):
        import_path = f"{default_module}:{target}" if default_module and target.isidentifier() else target
        if isinstance(target, StoredText):
            if expected_type and (stored_class := _find_stored_class(import_path, expected_type)):
                return stored_class
            raise make_stored_name_error(setting_name, target)
        try:
            target = pkgutil.resolve_name(import_path)
        except (ImportError, AttributeError, ValueError) as error:
            raise UserError(f"Cannot import {target!r} for {setting_name}: {error}.") from None
    if not callable(target):
        raise UserError(
            f"{setting_name} must be a callable or a dict with a type, got {redact_keywords(target)!r}."
        )
    return target


def validate_spec(setting_name: str, spec: Any, expected_type: Any, default_module: str = "") -> None:
    """Checks that `spec` is an instance of `expected_type` or resolves to a callable, without calling it."""
    if not isinstance(spec, expected_type):
        target = spec.get("type", spec) if isinstance(spec, Mapping) else spec
        resolve_callable(setting_name, target, default_module, expected_type)


def build_component(
    setting_name: str,
    spec: Any,
    expected_type: Any,
    *arguments: Any,
    default_module: str = "",
    **optional_keywords: Any,
) -> Any:
    """Builds an instance of `expected_type` from `spec`.

    The spec's callable receives `arguments`, and those `optional_keywords` that its signature names. A bare
    name is looked up in `default_module`.
    """
    if isinstance(spec, expected_type) and not inspect.isclass(spec):
        return spec
    _reject_placeholders(setting_name, spec)
    keywords = dict(spec) if isinstance(spec, Mapping) else {"type": spec}
    factory = resolve_callable(setting_name, keywords.pop("type", spec), default_module, expected_type)
    signature = inspect.signature(factory)
    keywords = {
        name: _adapt_keyword(setting_name, signature.parameters.get(name), value)
        for name, value in to_keywords(setting_name, keywords).items()
    }
    keywords = {
        name: value for name, value in optional_keywords.items() if name in signature.parameters
    } | keywords
    try:
        signature.bind(*arguments, **keywords)
    except TypeError as error:
        raise UserError(f"Cannot build {setting_name} from {redact_keywords(spec)}: {error}.") from None
    component = factory(*arguments, **keywords)
    if not isinstance(component, expected_type):
        type_name = getattr(expected_type, "__name__", expected_type)
        raise UserError(f"{setting_name} must be an instance of {type_name}, got {component!r}.")
    return component


def _find_stored_class(import_path: str, expected_type: Any) -> type | None:
    module_name, _, class_name = import_path.rpartition(":" if ":" in import_path else ".")
    candidate = (
        getattr(import_stored_module(module_name, class_name), class_name, None) if class_name else None
    )
    if not (inspect.isclass(candidate) and issubclass(candidate, expected_type)):
        return None
    # File classes also have a `write` method, so a writer is identified by the name of its parameter.
    write = getattr(candidate, "write", None)
    is_writer = inspect.isfunction(write) and "metrics" in inspect.signature(write).parameters
    return candidate if is_writer or issubclass(candidate, gymnasium.Env) else None


def _to_plain_value(value: Any) -> Any:
    if type(value) is dict:
        return {key: _to_plain_value(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_to_plain_value, value))
    return str(value) if isinstance(value, StoredText) else value


def _adapt_keyword(setting_name: str, parameter: inspect.Parameter | None, value: Any) -> Any:
    """Converts a list for a `parameter` that is declared as a tuple, which JSON, YAML and TOML lack."""
    if parameter is None:
        return value
    if isinstance(parameter.default, bool) and str(value).lower() in ("yes", "no", "on", "off"):
        raise UserError(f"{parameter.name} in {setting_name} must be true or false, got a string.")
    outer_types = re.sub(r"\[.*\]", "", str(parameter.annotation)).lower()
    return (
        tuple(value)
        if type(value) is list and "tuple" in outer_types and "list" not in outer_types
        else value
    )


def _is_placeholder(spec: Any) -> bool:
    return isinstance(spec, Mapping) and _PLACEHOLDER_KEY in spec


def _reject_placeholders(setting_name: str, spec: Any) -> None:
    if _is_placeholder(spec):
        name = redact_keywords(spec[_PLACEHOLDER_KEY])
        raise UserError(f"The run was trained with {setting_name}={name}. Pass {setting_name} again.")
    if isinstance(spec, str) and spec == REDACTED:
        raise UserError(
            f"The values in {setting_name} are stored only in the run's run.json. Pass {setting_name} again."
        )
    if isinstance(spec, Mapping | list | tuple):
        for item in spec.values() if isinstance(spec, Mapping) else spec:
            _reject_placeholders(setting_name, item)
