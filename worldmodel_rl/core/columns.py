"""The scalar columns of a space, in leaf order, and the names by which users refer to them."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box

from worldmodel_rl.core import spaces
from worldmodel_rl.core.errors import UserError, make_unknown_name_error


def get_column_names(space: Space[Any]) -> list[str]:
    """Returns the default name of each column: its index, or in a nest its path, such as "arm/0"."""
    names = []
    for path, leaf in spaces.get_leaves(space).items():
        size = _count_columns(leaf)
        names += [path] if path and size == 1 else [f"{path}/{index}" for index in range(size)]
    return [name.removeprefix("/") for name in names]


def get_continuous_mask(space: Space[Any]) -> np.ndarray:
    """Returns whether each column belongs to a `Box`. Those are the `reals` of a `Flat`, in order."""
    leaves = spaces.get_leaves(space).values()
    return np.repeat([isinstance(leaf, Box) for leaf in leaves], [*map(_count_columns, leaves)])


def find_columns(
    setting_name: str, references: Any, space: Space[Any], names: Sequence[str] = ()
) -> list[int]:
    """Converts a user's references to column indices.

    Args:
        setting_name: The setting that holds the references, for error messages.
        references: One reference or a list. Each is a header, an index, or a path in a nest. The path of a
            leaf or of a subspace stands for all of its columns.
        space: The space whose columns are meant.
        names: The header of each column, if the data has headers.

    Returns:
        The indices in the order given, each once.

    Raises:
        UserError: If a reference matches no column.
    """
    paths = get_column_names(space)
    is_list = isinstance(references, list | tuple | range | np.ndarray)
    indices: list[int] = []
    for reference in references if is_list else [references]:
        text = str(reference).strip()
        path = text.strip("/")
        if isinstance(reference, str) and reference in names:
            indices.append(names.index(reference))
        elif isinstance(reference, str) and (
            matches := [index for index, name in enumerate(paths) if f"{name}/".startswith(f"{path}/")]
        ):
            indices += matches
        elif not text.removeprefix("-").isdecimal():
            raise make_unknown_name_error(f"{setting_name} column", text, [*names] or paths)
        elif -len(paths) <= int(text) < len(paths):
            indices.append(int(text) % len(paths))
        else:
            raise UserError(f"{setting_name} names column {text}, but the indices are 0 to {len(paths) - 1}.")
    return list(dict.fromkeys(indices))


def _count_columns(leaf: Space[Any]) -> int:
    return math.prod(leaf.shape or ())
