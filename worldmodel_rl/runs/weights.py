"""Weights files: `.npz` archives that are written atomically, have checksums and contain no pickles.

A file has one array for each variable, named as in `nets.variables`, and the array `format_version`.
Files of an earlier version are translated while they are read, and are never rewritten.
"""

import contextlib
import io
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import BinaryIO

import numpy as np
import tensorflow as tf

from worldmodel_rl.core.errors import DivergedError, UserError
from worldmodel_rl.core.files import (
    CORRUPT_NPZ_ERRORS,
    FORMAT_VERSION,
    FORMAT_VERSION_KEY,
    atomic_write,
    check_format_version,
    translate_file_errors,
)
from worldmodel_rl.nets.variables import get_named_variables
from worldmodel_rl.runs.migrations import format_1


def save_weights(path: Path, modules: Mapping[str, tf.Module]) -> None:
    """Writes the variables of `modules` to `path`.

    Raises:
        DivergedError: If a variable is NaN or a trainable one is infinite. An existing file is then kept.
    """
    arrays = _read_finite_values(modules)
    with atomic_write(path) as file:
        _write_archive(file, arrays)


def serialize_weights(modules: Mapping[str, tf.Module]) -> bytes:
    """Returns the content of a weights file for `modules`, to send to another process."""
    buffer = io.BytesIO()
    _write_archive(buffer, {name: value.numpy() for name, value in get_named_variables(modules).items()})
    return buffer.getvalue()


def load_weights(path: Path, modules: Mapping[str, tf.Module]) -> None:
    """Assigns the variables of `modules` from the file at `path`, and ignores its other arrays.

    Raises:
        UserError: If the file is corrupt, has a newer format version, lacks a variable or has another shape
            for it. No variable is changed then.
    """
    variables = get_named_variables(modules)
    with _open_archive(path) as archive:
        if _read_version(path, archive) == 1:
            stored_names = format_1.map_variable_names(modules)
        else:
            stored_names = {name: name for name in variables}
        arrays = {name: archive[stored] for name, stored in stored_names.items() if stored in archive}
    for name in stored_names:
        mismatch = f"{path} does not match the run's settings: variable {name!r}"
        if name not in arrays:
            raise UserError(f"{mismatch} is missing from the file.")
        if arrays[name].shape != variables[name].shape:
            raise UserError(f"{mismatch} has shape {arrays[name].shape}, expected {variables[name].shape}.")
    for name, array in arrays.items():
        variables[name].assign(array.astype(variables[name].dtype.as_numpy_dtype, copy=False))


def is_file_intact(path: Path) -> bool:
    """Returns whether every array in the weights file at `path` matches its checksum."""
    try:
        with _open_archive(path) as archive:
            return all(archive[name] is not None for name in archive)
    except UserError:
        return False


def read_array_length(path: Path, name_suffix: str) -> int | None:
    """Returns the length of the first array in `path` whose name ends with `name_suffix`, if any."""
    with _open_archive(path) as archive:
        if _read_version(path, archive) == 1:
            name_suffix = format_1.RENAMED_SUFFIXES.get(name_suffix, name_suffix)
        return next((len(archive[name]) for name in archive if name.endswith(name_suffix)), None)


def _read_finite_values(modules: Mapping[str, tf.Module]) -> dict[str, np.ndarray]:
    arrays = {}
    for name, variable in get_named_variables(modules).items():
        arrays[name] = array = np.asarray(variable.numpy())
        # A non-trainable variable can be a bound of a space, which may be infinite.
        is_invalid = ~np.isfinite(array) if variable.trainable else np.isnan(array)
        if is_invalid.any():
            raise DivergedError(name)
    return arrays


def _write_archive(file: BinaryIO, arrays: Mapping[str, np.ndarray]) -> None:
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for name, array in {FORMAT_VERSION_KEY: np.array(FORMAT_VERSION), **arrays}.items():
            with archive.open(f"{name}.npy", "w") as entry:
                np.save(entry, array, allow_pickle=False)


def _read_version(path: Path, archive: Mapping[str, np.ndarray]) -> int:
    """Returns the format version of `archive`, or raises if it is too new. Version 1 did not store it."""
    version = int(archive[FORMAT_VERSION_KEY]) if FORMAT_VERSION_KEY in archive else 1
    check_format_version(path, version)
    return version


@contextlib.contextmanager
def _open_archive(path: Path) -> Iterator[Mapping[str, np.ndarray]]:
    try:
        with translate_file_errors(path, "read"), np.load(path, allow_pickle=False) as archive:
            yield archive
    except UserError:
        raise
    except CORRUPT_NPZ_ERRORS as error:
        raise UserError(f"{path} is corrupt: {error}") from None
