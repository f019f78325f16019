"""Writing for a person. A model's text, or a file's, must not command their terminal."""

import io
import os
import sys
from typing import TextIO

_CONTROLS = {code: f"\\x{code:02x}" for code in (*range(0x20), *range(0x7F, 0xA0)) if chr(code) not in "\t\n"}


def visible(text: str) -> str:
    """With control characters spelled out."""
    return text.translate(_CONTROLS)


def note(text: str) -> None:
    print(visible(text), file=sys.stderr, flush=True)


def prepare_streams() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # for terminals that are not UTF-8
    if sys.platform == "win32":
        import colorama

        colorama.just_fix_windows_console()  # the old console shows styles only if it is asked to
        for stream in sys.stdout, sys.stderr:  # a pipe or a file would get a code page of a few hundred characters
            if isinstance(stream, io.TextIOWrapper) and not (stream.isatty() or os.environ.get("PYTHONIOENCODING")):
                stream.reconfigure(encoding="utf-8", errors=stream.errors)


def is_terminal(stream: TextIO | None) -> bool:
    if not (stream and stream.isatty()):
        return False
    if sys.platform == "win32":
        from forerun.windows import is_console

        return is_console(stream.fileno())
    return True


def has_styles(stream: TextIO) -> bool:
    return stream.isatty() and os.environ.get("TERM") != "dumb" and not os.environ.get("NO_COLOR")
