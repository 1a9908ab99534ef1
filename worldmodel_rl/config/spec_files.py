"""Parses the JSON and YAML that users write. Error messages omit the content, which may be confidential."""

import json
import re
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any, ClassVar

import yaml

from worldmodel_rl.core.errors import UserError

_DIGITS = r"(0|[1-9][0-9]*|[1-9][0-9]{0,2}(_[0-9]{3})+)"
_SCALAR_PATTERNS = {
    "null": r"~|null|Null|NULL|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": rf"[-+]?{_DIGITS}|0x[0-9a-fA-F]+",
    "float": rf"[-+]?({_DIGITS}(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]+)?|[-+]?\.(inf|Inf|INF)|\.(nan|NaN|NAN)",
    "merge": "<<",
}


class _YamlLoader(yaml.SafeLoader):
    """Types scalars as YAML 1.2 does, so `NO`, `12:30` and dates are text. `01234` is also text."""

    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {
        None: [
            (f"tag:yaml.org,2002:{tag}", re.compile(rf"({pattern})\Z"))
            for tag, pattern in _SCALAR_PATTERNS.items()
        ]
    }

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        _reject_duplicate_keys(key.value for key, _ in node.value if isinstance(key, yaml.ScalarNode))
        return node


def parse_inline_mapping(setting_name: str, text: str) -> Any:
    """Parses `text`, a mapping in braces that was given for the setting `setting_name`."""
    try:
        return yaml.load(text, _YamlLoader)
    except yaml.YAMLError, ValueError:
        raise UserError(
            f"Cannot parse {setting_name}. Expected a mapping with unique keys, such as {{zone: 3}}."
        ) from None


def read_spec_file(setting_name: str, path: Path) -> Any:
    """Returns the content of the JSON or YAML file `path`, which was given for `setting_name`."""
    prefix = f"Cannot read {setting_name} from {path}"
    try:
        content = path.read_bytes()
        if path.suffix.lower() == ".json":
            parsed = json.loads(content, object_pairs_hook=_make_dict)
        else:
            parsed = yaml.load(content, _YamlLoader)
    except yaml.MarkedYAMLError as error:
        location = f" in line {error.problem_mark.line + 1}" if error.problem_mark else ""
        # The parser quotes an unknown alias or tag, which is an unquoted value that starts with * or !.
        problem = re.sub(r"(alias|tag|handle) ['\"].*", r"\1", str(error.problem))
        raise UserError(f"{prefix}: {problem}{location}.") from None
    except (OSError, ValueError, yaml.YAMLError) as error:
        raise UserError(f"{prefix}: {error}") from None
    if parsed is None:
        raise UserError(f"{prefix}: the file is empty.")
    return parsed


def _make_dict(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    _reject_duplicate_keys(key for key, _ in pairs)
    return dict(pairs)


def _reject_duplicate_keys(keys: Iterable[str]) -> None:
    for key, count in Counter(keys).items():
        if count > 1:
            raise ValueError(f"the key {key!r} is defined twice.")
