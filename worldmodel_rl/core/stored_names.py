"""Restricted imports for names that were read from a run's files, which someone else may have written."""

import ast
import importlib
import importlib.util
import sys
from pathlib import Path
from types import ModuleType

from worldmodel_rl.core.errors import UserError

_RUN_FILENAMES = ("run.json", "policy.json", "world_model.json")


class StoredText(str):
    """A string from a run's files. It is never read as a path, and never resolved to a function."""

    __slots__ = ()


def make_stored_name_error(setting_name: str, name: str) -> UserError:
    """Returns the error for a stored `name` that the user has to confirm by passing `setting_name`."""
    return UserError(
        f"The run names {name!r} in {setting_name}, but only installed env, wrapper and writer classes are "
        f"called from a run's files. Pass {setting_name} again."
    )


def import_stored_module(module_name: str, class_name: str = "") -> ModuleType | None:
    """Imports `module_name`, or returns None if it is missing, a program, or inside a run directory.

    With `class_name`, a module is imported only if its source defines that class or imports that name.
    """
    if module_name in sys.modules:
        return sys.modules[module_name]
    parts = module_name.split(".")
    if "__main__" in parts or not all(map(str.isidentifier, parts)):
        return None
    try:
        # `find_spec` imports the parent package, so each level is checked before the next.
        for depth in range(1, len(parts) + 1):
            spec = importlib.util.find_spec(".".join(parts[:depth]))
            if spec is None or (spec.has_location and _is_in_run_directory(Path(str(spec.origin)))):
                return None
        if class_name and not _declares_class(Path(str(spec and spec.origin)), class_name):
            return None
        return importlib.import_module(module_name)
    except ImportError, ValueError, SyntaxError:
        return None


def _is_in_run_directory(path: Path) -> bool:
    for directory in path.absolute().parents:
        for filename in _RUN_FILENAMES:
            spec_path = directory / filename
            if spec_path.is_file() and b'"hparams"' in spec_path.read_bytes():
                return True
    return False


def _declares_class(source_path: Path, class_name: str) -> bool:
    return source_path.suffix == ".py" and any(
        (isinstance(node, ast.ClassDef) and node.name == class_name)
        or (isinstance(node, ast.alias) and (node.asname or node.name) == class_name)
        for node in ast.walk(ast.parse(source_path.read_bytes()))
    )
