"""The `forerun` command."""

import errno
import os
import sys
import warnings
from collections.abc import Sequence
from importlib import import_module

from forerun.cli.terminal import note, prepare_streams
from forerun.errors import ForerunError, InputError

_INTERRUPTED, _BROKEN_PIPE = 130, 141  # what a shell reports for SIGINT and SIGPIPE


def main(arguments: Sequence[str] | None = None) -> int:
    try:
        return _run(arguments)
    except KeyboardInterrupt:
        print(file=sys.stderr)
        return _INTERRUPTED
    except (ForerunError, OSError, MemoryError) as error:
        if _reader_has_left(error):
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or the last flush fails again
            return _BROKEN_PIPE
        cause = "out of memory" if isinstance(error, MemoryError) else " ".join(str(error).splitlines())
        note(f"forerun: {cause}")
        return 2 if isinstance(error, InputError) else 1


def _reader_has_left(error: Exception) -> bool:
    if sys.platform == "win32" and isinstance(error, OSError) and error.errno == errno.EINVAL:
        return not (error.filename or error.winerror)  # as a write to a closed pipe fails there
    return isinstance(error, BrokenPipeError)


def _run(arguments: Sequence[str] | None) -> int:
    from forerun.cli.commands import parse  # here, where Ctrl-C is handled

    prepare_streams()
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: note(f"forerun: warning: {message}")
        options = parse(sys.argv[1:] if arguments is None else arguments)
        module, function = options.command
        return getattr(import_module(f"forerun.cli.{module}"), function)(options) or 0
