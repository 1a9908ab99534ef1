"""Atomic file writes, directory locks, and the version of the storage format."""

import contextlib
import errno
import json
import os
import tempfile
import zipfile
import zlib
from collections.abc import Container, Iterator
from pathlib import Path
from typing import Any, BinaryIO

import filelock

from worldmodel_rl.core.errors import FileAccessError, UserError

PARTIAL_SUFFIX = ".partial"
# Each JSON file and each weights file stores its own version, under `FORMAT_VERSION_KEY`.
FORMAT_VERSION = 2
FORMAT_VERSION_KEY = "format_version"
# The exceptions that reading a corrupt `.npz` file can raise.
CORRUPT_NPZ_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, KeyError, ValueError, NotImplementedError)
# The errors that another path or other permissions avoid. A full disk is reported separately.
_ACCESS_ERRNOS = (
    errno.EACCES,
    errno.EEXIST,
    errno.EISDIR,
    errno.ELOOP,
    errno.ENAMETOOLONG,
    errno.ENOENT,
    errno.ENOTDIR,
    errno.EPERM,
    errno.EROFS,
)

type PathLike = str | os.PathLike[str]


@contextlib.contextmanager
def translate_file_errors(path: Path, operation: str) -> Iterator[None]:
    """Converts a missing file or a denied access to a `FileAccessError`.

    The message names `path` and `operation`, which is "read" or "write".
    """
    try:
        yield
    except OSError as error:
        if error.errno not in _ACCESS_ERRNOS:
            raise
        raise FileAccessError(f"Cannot {operation} {path}: {error.strerror}.") from None


def make_writable_directory(directory: Path) -> None:
    """Creates `directory` if necessary, and raises `FileAccessError` unless files can be created in it."""
    with translate_file_errors(directory, "write"):
        directory.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=directory, prefix=".").close()


@contextlib.contextmanager
def atomic_write(path: Path) -> Iterator[BinaryIO]:
    """Yields a temporary file that replaces `path` only after it is completely written and synced."""
    partial_path = path.with_name(path.name + PARTIAL_SUFFIX)
    with translate_file_errors(path, "write"):
        path.parent.mkdir(parents=True, exist_ok=True)
        file = partial_path.open("wb")
    try:
        with file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        with translate_file_errors(path, "write"):
            partial_path.replace(path)
    finally:
        partial_path.unlink(missing_ok=True)


def check_directory_is_unused(directory: Path, output_type: str, allowed_names: Container[str] = ()) -> None:
    """Raises `UserError` if `directory` is a file or contains entries other than `allowed_names`.

    `output_type`, such as "run" or "dataset", names the intended content in the error message.
    """
    if file := next((path for path in (directory, *directory.parents) if path.is_file()), None):
        raise UserError(f"{file} is a file, not a directory.")
    # A `.log` file is ignored because the shell may have just created it to redirect this command's output.
    for name in sorted(path.name for path in directory.glob("*")):
        if not (name.startswith(".") or name.endswith((PARTIAL_SUFFIX, ".log")) or name in allowed_names):
            raise UserError(
                f"{directory} is not a {output_type} and contains {name!r}. Choose an empty directory."
            )


@contextlib.contextmanager
def lock_directory(directory: Path, activity: str) -> Iterator[None]:
    """Creates `directory` and holds an exclusive lock on it.

    If another process holds the lock, raises a `UserError` that names `activity`, such as "training".
    """
    make_writable_directory(directory)
    try:
        with translate_file_errors(directory, "write"):
            lock = filelock.FileLock(directory / ".lock", blocking=False, thread_local=False).acquire()
    except filelock.Timeout:
        raise UserError(f"Another process is {activity} in {directory}.") from None
    with lock:
        yield


def check_format_version(path: Path, version: int) -> None:
    """Raises `UserError` if `version`, which was read from `path`, is newer than `FORMAT_VERSION`."""
    if version > FORMAT_VERSION:
        raise UserError(
            f"{path} has format version {version}, and this release reads up to {FORMAT_VERSION}. "
            "Upgrade worldmodel_rl."
        )


def write_json(path: Path, content: dict[str, Any]) -> None:
    """Atomically writes `content` and the format version to `path` as one JSON object."""
    with atomic_write(path) as file:
        file.write(json.dumps({FORMAT_VERSION_KEY: FORMAT_VERSION, **content}, indent=1).encode() + b"\n")


def read_json(path: Path) -> dict[str, Any]:
    """Returns the content that `write_json` wrote to `path`, without the format version.

    Raises:
        UserError: If the file is missing, unreadable or corrupt, or has a newer format version.
    """
    with translate_file_errors(path, "read"):
        encoded = path.read_bytes()
    try:
        content: dict[str, Any] = json.loads(encoded)
        version = content.pop(FORMAT_VERSION_KEY)
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise UserError(f"{path} is corrupt or is not a worldmodel_rl file: {error!r}.") from error
    check_format_version(path, version)
    return content
