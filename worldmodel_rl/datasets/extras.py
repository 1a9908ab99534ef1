"""Imports the readers that are optional dependencies."""

import importlib
from typing import Any

from worldmodel_rl.core.errors import UserError


def import_extra(module_name: str, extra: str, purpose: str) -> Any:
    """Returns the module, or raises a `UserError` that says `purpose` needs the package's extra `extra`."""
    try:
        return importlib.import_module(module_name)
    except ImportError as error:
        raise UserError(
            f'{purpose} requires {module_name} ({error}). Install it with: pip install ".[{extra}]"'
        ) from None
