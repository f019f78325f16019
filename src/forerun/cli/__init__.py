"""The `forerun` command."""

import os
import sys
import warnings
from collections.abc import Sequence

from forerun.cli import answer, bench, table
from forerun.cli.options import Parser, note
from forerun.errors import ForerunError, InputError

_INTERRUPTED, _BROKEN_PIPE = 130, 141  # what a shell reports for SIGINT and SIGPIPE


def main(arguments: Sequence[str] | None = None) -> int:
    parser = Parser(prog="forerun", description="The same tokens from a language model, sooner, with no draft model.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for module in answer, bench, table:
        module.add_commands(commands)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: note(f"forerun: warning: {message}")
            options = parser.parse_args(arguments)
            return options.command(options) or 0
    except KeyboardInterrupt:
        note("")
        return _INTERRUPTED
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or the last flush fails again
        return _BROKEN_PIPE
    except (ForerunError, OSError, MemoryError) as error:
        note(
            "forerun: " + (" ".join(str(error).splitlines()) if not isinstance(error, MemoryError) else "out of memory")
        )
        return 2 if isinstance(error, InputError) else 1
