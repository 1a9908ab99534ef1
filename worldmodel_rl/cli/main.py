"""Dispatches to a subcommand, parses its flags, and reports user errors as one line."""

import errno
import io
import os
import signal
import sys
from collections.abc import Sequence
from types import ModuleType

from absl import flags

from worldmodel_rl.cli import (
    collect,
    evaluate,
    export,
    forecast,
    hparams,
    play,
    report,
    sweep,
    train,
    train_model_free,
)
from worldmodel_rl.core.errors import EXIT_USER_ERROR, UserError, make_unknown_name_error

# Each module has a docstring, `define_flags(flag_values)` and `run_command(flag_values, *arguments)`.
# It imports TensorFlow only inside `run_command`, so that `--help` is fast.
_COMMANDS: dict[str, ModuleType] = {
    "train": train,
    "train-model-free": train_model_free,
    "evaluate": evaluate,
    "forecast": forecast,
    "play": play,
    "collect": collect,
    "report": report,
    "export": export,
    "sweep": sweep,
    "hparams": hparams,
}
_HELP_FLAGS = {"-h", "--help", "-help", "--helpfull", "--helpshort"}
_DISK_FULL_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_STEP_HINT = " The completed real steps are saved. Rerun the same command to resume."
_RESUME_HINTS = dict.fromkeys(("train", "train-model-free", "collect", "sweep"), _STEP_HINT)


class _TerminationSignal(KeyboardInterrupt):
    """Raised on SIGTERM, so that a command shuts down as it does on Ctrl-C."""


def main(argv: Sequence[str] | None = None) -> None:
    """Runs `worldmodel-rl` with the arguments `argv`, by default `sys.argv[1:]`."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        # Printing a path that the locale cannot encode must not abort a run.
        sys.stdout.reconfigure(errors="backslashreplace")
    arguments = list(sys.argv[1:] if argv is None else argv)
    resume_hint = _RESUME_HINTS.get(arguments[0], "") if arguments else ""
    previous_handler = signal.signal(signal.SIGTERM, _handle_sigterm)
    try:
        _dispatch_command(arguments)
    except UserError as error:
        _exit_with_error(" ".join(str(error).split()), EXIT_USER_ERROR)
    except _TerminationSignal:
        _exit_with_error(f"Stopped by SIGTERM.{resume_hint}", 128 + signal.SIGTERM)
    except KeyboardInterrupt:
        _exit_with_error(f"Interrupted.{resume_hint}", 128 + signal.SIGINT)
    except OSError as error:
        if error.errno not in _DISK_FULL_ERRNOS:
            raise
        _exit_with_error(f"The disk is full: {error.strerror}.{resume_hint}", EXIT_USER_ERROR)
    finally:
        signal.signal(signal.SIGTERM, previous_handler)


def _handle_sigterm(*_: object) -> None:
    raise _TerminationSignal


def _exit_with_error(message: str, exit_code: int) -> None:
    print("worldmodel-rl:", message, file=sys.stderr)
    sys.exit(exit_code)


def _dispatch_command(argv: list[str]) -> None:
    if not argv or argv[0] in _HELP_FLAGS | {"help"}:
        print("usage: worldmodel-rl COMMAND [--help] [FLAGS]\n")
        for name, command in _COMMANDS.items():
            print(f"  {name:18}{str(command.__doc__).splitlines()[0]}")
        return
    if argv[0] not in _COMMANDS:
        raise make_unknown_name_error("command", argv[0], _COMMANDS)
    command = _COMMANDS[argv[0]]
    flag_values = flags.FlagValues()
    command.define_flags(flag_values)
    if _HELP_FLAGS & set(argv):
        print(f"worldmodel-rl {argv[0]}: {str(command.__doc__).strip()}\n")
        for name in flag_values:
            print(
                flags.text_wrap(f"--{name}: {flag_values[name].help}", indent="      ", firstline_indent="  ")
            )
        return
    try:
        arguments = flag_values(argv)[1:]
    except flags.UnrecognizedFlagError as error:
        raise make_unknown_name_error(
            "flag", f"--{error.flagname}", (f"--{name}" for name in flag_values)
        ) from None
    except flags.Error as error:
        raise UserError(str(error)) from None
    if len(arguments) > getattr(command, "MAX_ARGUMENTS", 0):
        raise UserError(f"Unexpected argument {arguments[-1]!r}. Quote overrides that contain spaces.")
    # As under `python -m`, so that `my_module:MyEnv-v0` is importable from the working directory.
    sys.path.append(os.getcwd())  # noqa: PTH109
    command.run_command(flag_values, *arguments)
