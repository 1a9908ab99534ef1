"""Named sets of settings, and user TOML files in the same format.

A set lists values by flat name. `extends` names its parent, a set or a file, and `extends = "defaults"`
inherits only the schema defaults. Without `extends`, the parent is the named set that lists the selected
`generative_model` in `default_for_models`, or else is selected by the observation space, so that such a set
works with any env.
"""

import os
import tomllib
from collections.abc import Mapping
from importlib.resources.abc import Traversable
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

from worldmodel_rl.config import tensor2tensor
from worldmodel_rl.config.hparams import SETTINGS, HParams
from worldmodel_rl.config.specs import Spec
from worldmodel_rl.core.errors import UserError, make_unknown_name_error
from worldmodel_rl.core.files import PathLike

_ROOT_SET = "defaults"
_MAX_INHERITANCE_DEPTH = 16


@runtime_checkable
class T2THParams(Protocol):
    """The methods that identify a tensor2tensor `HParams` object."""

    def values(self) -> dict[str, Any]: ...

    def add_hparam(self, name: str, value: Any) -> None: ...


type SetSource = PathLike | T2THParams | None


def get_named_sets() -> dict[str, Traversable]:
    """Returns the files of the packaged sets by set name."""
    # An install has `hparams/` inside the package, and a checkout has it beside the package.
    package_directory = Path(__file__).parents[1]
    directory = package_directory / "hparams"
    if not directory.is_dir():
        directory = package_directory.parent / "hparams"
    return {path.stem: path for path in sorted(directory.glob("*.toml"))}


def get_set_description(name: str) -> str:
    """Returns the description of the packaged set `name`."""
    return str(_read_set_file(get_named_sets()[name]).get("description", ""))


def load_set(
    source: SetSource, overrides: Mapping[str, Any] | None = None, *, images: bool = False
) -> HParams:
    """Loads a set with its ancestors and applies overrides.

    Args:
        source: A set name, the path of a TOML file, a tensor2tensor `HParams`, or None for the default set.
        overrides: Values by flat name, which take precedence over the set.
        images: Whether the observations are images, which selects the default set.

    Returns:
        The validated settings.

    Raises:
        UserError: If a set cannot be found or parsed, or contains an invalid setting.
    """
    # (origin for error messages, values), from the highest precedence to the lowest.
    layers: list[tuple[object, Mapping[str, Any]]] = [(None, overrides or {})]
    if isinstance(source, T2THParams):
        t2t_values = tensor2tensor.convert_to_set(source.values())
        source = t2t_values.pop("extends", None)
        layers.append(("HParams", t2t_values))
    elif not isinstance(source, str | os.PathLike | None):
        raise UserError(f"A set must be a name, a TOML file or a tensor2tensor HParams, got {source!r}.")
    set_name = str(source or "")
    directory = Path()
    while set_name != _ROOT_SET:
        if len(layers) > _MAX_INHERITANCE_DEPTH:
            raise UserError(f"The set {str(source)!r} extends itself through {set_name!r}.")
        set_name = set_name or _select_default_set([values for _, values in layers], images)
        file = _find_set_file(set_name, directory)
        values = _read_set_file(file)
        values.pop("description", None)
        values.pop("default_for_models", None)
        set_name = str(values.pop("extends", ""))
        directory = Path(str(file)).parent
        layers.append((file, values))
    hparams = HParams()
    for origin, layer in reversed(layers):
        try:
            hparams = apply_overrides(hparams, layer)
        except UserError as error:
            raise UserError(f"{origin}: {error}" if origin else str(error)) from None
    return hparams


def apply_overrides(hparams: HParams, values: Mapping[str, Any]) -> HParams:
    """Returns `hparams.replace(values)`, after translating any tensor2tensor names in `values`."""
    return hparams.replace(
        tensor2tensor.translate_settings(values, hparams, lambda name: load_set(name).values())
    )


def _select_default_set(layers: list[Mapping[str, Any]], images: bool) -> str:
    """Returns the default set of the model that `layers` select, or else of the observation type."""
    model_name = next((layer["generative_model"] for layer in layers if "generative_model" in layer), None)
    if model_name is not None:
        for set_name, file in get_named_sets().items():
            if model_name in _read_set_file(file).get("default_for_models", ()):
                return set_name
    return "rlmb_pixels" if images else "rlmb_vector"


def _find_set_file(name: str, directory: Path) -> Traversable:
    named_sets = get_named_sets()
    if name in named_sets:
        return named_sets[name]
    path = directory / Path(name).expanduser()
    if path.is_file():
        return path
    if path.suffix or len(Path(name).parts) > 1:
        raise UserError(f"The settings file {str(path)!r} does not exist.")
    raise make_unknown_name_error("set", name, named_sets)


def _read_set_file(file: Traversable) -> dict[str, Any]:
    """Returns the values in `file`. A table name is a prefix: `[ppo] gae_gamma` is `ppo_gae_gamma`."""
    try:
        content = tomllib.loads(file.read_text(encoding="utf-8-sig"))
    except (UnicodeDecodeError, tomllib.TOMLDecodeError) as error:
        raise UserError(f"{file} is not valid TOML in UTF-8: {error}.") from None
    values: dict[str, Any] = {}
    for key, entry in content.items():
        is_prefix = isinstance(entry, dict) and not (key in SETTINGS and SETTINGS[key].type is Spec)
        table = {f"{key}_{field}": value for field, value in entry.items()} if is_prefix else {key: entry}
        if duplicates := table.keys() & values.keys():
            raise UserError(f"{file} defines the setting {min(duplicates)} twice.")
        values |= table
    return values
