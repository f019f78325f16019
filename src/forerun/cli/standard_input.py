"""Text that is piped in. Many programs start a command with a pipe that they never write to."""

import os
import select
import stat
import sys
from contextlib import suppress
from time import monotonic, sleep

from forerun.cli.terminal import is_terminal, note
from forerun.errors import InputError
from forerun.prompts import decode_text
from forerun.text.tokenizer import MAX_CHARACTERS

PATIENCE_SECONDS = 2
_MAX_BYTES = 4 * MAX_CHARACTERS
_END_OF_INPUT = "Ctrl-Z and Enter" if sys.platform == "win32" else "Ctrl-D"


def read_all(start: bytes = b"") -> str:
    if is_terminal(sys.stdin):
        note(f"Type the prompt, then {_END_OF_INPUT}.")
    data = start + (sys.stdin.buffer.read(_MAX_BYTES + 1) if sys.stdin else b"")
    if len(data) > _MAX_BYTES:
        raise InputError(f"standard input is longer than the limit of {MAX_CHARACTERS} characters")
    return decode_text(data, "standard input").removesuffix("\n")  # as echo and editors add one


class OptionalInput:
    """Its patience runs from when it is made, so that the wait can pass while a model loads."""

    def __init__(self) -> None:
        self._deadline = monotonic() + PATIENCE_SECONDS

    def text(self) -> str:
        start = b""
        with suppress(OSError, AttributeError):  # there is none, or nohup has opened it for writing
            descriptor = sys.stdin.fileno()
            # A file that has been read in part is feeding a shell's loop.
            taken = stat.S_ISREG(os.fstat(descriptor).st_mode) and os.lseek(descriptor, 0, os.SEEK_CUR)
            if taken or is_terminal(sys.stdin):
                return ""
            if not _is_ready_by(descriptor, self._deadline):
                note("forerun: nothing has come on standard input; --stdin waits for it, and --no-stdin does not look")
                return ""
            start = os.read(descriptor, 1)
        return read_all(start) if start else ""


def _is_ready_by(descriptor: int, deadline: float) -> bool:
    if sys.platform == "win32":
        from forerun.windows import is_silent_pipe

        while is_silent_pipe(descriptor) and monotonic() < deadline:
            sleep(0.01)
        return not is_silent_pipe(descriptor)
    return bool(select.select([descriptor], [], [], max(0, deadline - monotonic()))[0])
