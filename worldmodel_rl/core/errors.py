"""Errors that a user can correct. The command line prints them as one line, without a traceback."""

import difflib
from collections.abc import Iterable

EXIT_USER_ERROR = 2

_MIN_SIMILARITY = 0.7  # `difflib` ratio. One transposition in a four-letter name gives 0.75.
_MAX_LISTED_NAMES = 20


class UserError(ValueError):
    """An argument, setting, file or env supplied by the user is invalid. The message identifies it."""


class MissingCheckpointError(UserError, FileNotFoundError):
    """A directory does not contain the requested trained weights."""


class FileAccessError(UserError, OSError):
    """A file or directory is missing, or cannot be read or written."""


class EnvFaultError(UserError):
    """A real env timed out or returned an invalid value."""


class DivergedError(UserError):
    """Training produced a non-finite value. The first argument is the name of that value."""

    def __str__(self) -> str:
        return f"Training diverged: {self.args[0]} is not finite. The last finite weights are kept."


def make_unknown_name_error(category: str, name: str, valid_names: Iterable[str]) -> UserError:
    """Returns the error for a `name` that is not in `valid_names`. `category` is a noun such as "setting".

    The message suggests a close match if there is one, and otherwise lists `valid_names` if they are few.
    """
    names_by_lowercase = {valid_name.lower(): valid_name for valid_name in valid_names}
    message = f"Unknown {category} {name!r}."
    if matches := difflib.get_close_matches(name.lower(), names_by_lowercase, n=1, cutoff=_MIN_SIMILARITY):
        message += f" Did you mean {names_by_lowercase[matches[0]]!r}?"
    elif 0 < len(names_by_lowercase) <= _MAX_LISTED_NAMES:
        message += f" Valid values: {', '.join(names_by_lowercase.values())}."
    return UserError(message)
