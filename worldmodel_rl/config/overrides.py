"""Parsing and formatting of command-line overrides: `game=pong, eval_sampling_temps=[0.0, 0.5]`."""

import contextlib
import json
import numbers
import os
import re
from collections.abc import Iterable, Mapping

from worldmodel_rl.core.errors import UserError

_OVERRIDE_PATTERN = re.compile(
    r"""\s* (?P<name>[\w.-]+) \s* = \s*
        (?: \[ (?P<list>[^\[\]]*) \] | (?P<quote>["']) (?P<quoted>.*?) (?P=quote)
          | (?P<mapping>\{.*?\}) (?= [,\s]* $ | \s* ,[,\s]* [\w.-]+ \s* = ) | (?P<bare>[^,=\[\]]*?) )
        \s* (?: ,[,\s]* | $ )""",
    re.VERBOSE,
)


def parse_overrides(texts: Iterable[str]) -> dict[str, str | list[str]]:
    """Parses `texts` into unconverted values by name. The last occurrence of a name takes precedence."""
    values: dict[str, str | list[str]] = {}
    for text in texts:
        remainder = text.lstrip(", \t\n").rstrip()
        while remainder:
            match = _OVERRIDE_PATTERN.match(remainder)
            if not match:
                # A mapping's values may be confidential.
                excerpt = re.sub(r"(?s)\{.*", "{...", remainder)
                context = re.sub(r"(?s)\{.*", "{...", text)
                raise UserError(
                    f"Cannot parse {excerpt!r} in the settings {context!r}. Expected comma-separated "
                    "name=value pairs, with lists in [brackets] and numbers such as 100000 or 1e5."
                )
            if match["list"] is not None:
                values[match["name"]] = [item.strip() for item in match["list"].split(",") if item.strip()]
            else:
                values[match["name"]] = (
                    match["quoted"] if match["quote"] else match["mapping"] or match["bare"]
                )
            remainder = remainder[match.end() :]
    return values


def format_override(name: str, value: object) -> str:
    """Returns a string that `parse_overrides` parses as the setting `name` with `value`."""
    if isinstance(value, Mapping):
        with contextlib.suppress(TypeError, ValueError):
            # JSON would change a tuple or a key that is not a string.
            if json.loads(text := json.dumps(value, ensure_ascii=False, allow_nan=False)) == value:
                value = text
    is_list = isinstance(value, list | tuple)
    items = [*value] if isinstance(value, list | tuple) else [value]
    if all(isinstance(item, str | os.PathLike | numbers.Real | None) for item in items):
        texts = ["auto" if item is None else str(item) for item in items]
        candidates = [f"[{','.join(texts)}]"] if is_list else [f"'{texts[0]}'", f'"{texts[0]}"']
        for candidate in candidates:
            with contextlib.suppress(UserError):
                if parse_overrides([f"{name}={candidate}"]) == {name: texts if is_list else texts[0]}:
                    return f"{name}={candidate}"
    raise UserError(f"The value of {name} cannot be passed to another process. Use a JSON or YAML file.")
