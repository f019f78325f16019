"""What Windows needs and the standard library does not offer. Import it only there."""

import ctypes
import msvcrt
import os
import sys
from ctypes import wintypes
from pathlib import Path

assert sys.platform == "win32"  # and so mypy reads the rest only for Windows

_DENY_WRITING = 0x20
_runtime = ctypes.CDLL("ucrtbase", use_errno=True)
_kernel = ctypes.WinDLL("kernel32")


def open_unchangeable(path: Path) -> int:
    """A descriptor for reading. While it is open, no program can write, replace or delete the file."""
    descriptor: int = _runtime._wsopen(str(path), os.O_RDONLY | os.O_BINARY | os.O_NOINHERIT, _DENY_WRITING)
    if descriptor < 0:
        raise OSError(number := ctypes.get_errno(), os.strerror(number), str(path))
    return descriptor


def is_console(descriptor: int) -> bool:
    """`isatty` is true of NUL too."""
    handle = wintypes.HANDLE(msvcrt.get_osfhandle(descriptor))
    return bool(_kernel.GetConsoleMode(handle, ctypes.byref(wintypes.DWORD())))
