"""Text that is piped in."""

import io
import os
import stat
import sys
import threading
from collections.abc import Iterator

from forerun.cli.terminal import is_terminal, note
from forerun.errors import InputError
from forerun.prompts import decode_text
from forerun.text.tokenizer import MAX_CHARACTERS, MAX_TEXT_BYTES

_SILENT_SECONDS = 2  # a longer wait is named
_END_OF_INPUT = "Ctrl-Z and Enter" if sys.platform == "win32" else "Ctrl-D"
_TOO_LONG = f"is longer than the limit of {MAX_CHARACTERS} characters"


def read_all() -> str:
    if is_terminal(sys.stdin):
        note(f"Type the prompt, then {_END_OF_INPUT}.")
    data = sys.stdin.buffer.read(MAX_TEXT_BYTES + 1) if sys.stdin else b""
    if len(data) > MAX_TEXT_BYTES:
        raise InputError(f"standard input {_TOO_LONG}")
    return decode_text(data, "standard input").removesuffix("\n")  # as echo and editors add one


def read_if_piped() -> str:
    """All of a pipe or a file, however long that takes. Programs that start a command often leave it a socket open."""
    try:
        descriptor = sys.stdin.fileno()
        mode = os.fstat(descriptor).st_mode
    except (OSError, AttributeError):  # there is none
        return ""
    if stat.S_ISSOCK(mode):
        note("forerun: standard input is a socket, which only --stdin reads")
    elif stat.S_ISREG(mode) and os.lseek(descriptor, 0, os.SEEK_CUR):
        note("forerun: standard input is a file that a shell's loop has begun on, so only --stdin reads it")
    elif stat.S_ISREG(mode) or stat.S_ISFIFO(mode):
        waiting = "forerun: waiting for the end of standard input; --no-stdin answers without it"
        (reminder := threading.Timer(_SILENT_SECONDS, note, [waiting])).start()
        try:
            return read_all()
        finally:
            reminder.cancel()
    return ""


def piped_lines() -> Iterator[str]:
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(encoding="utf-8")  # whatever the system's code page is
    try:
        while line := sys.stdin and sys.stdin.readline(MAX_CHARACTERS + 1):
            if len(line) > MAX_CHARACTERS:
                raise InputError(f"a line of standard input {_TOO_LONG}")
            yield line.removeprefix("\ufeff").strip()
    except UnicodeDecodeError:
        raise InputError("standard input is not UTF-8 text") from None
