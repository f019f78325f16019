"""llguidance recurses over a grammar, and the limits on one assume the 8 MiB of stack that Linux and macOS give.

Windows gives a thread 2 MiB or so, and an overflow ends the process.
"""

import sys
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

_STACK_BYTES = 16 << 20
_resizing = threading.Lock()  # the size of new threads' stacks is one setting for the whole process

_Result = TypeVar("_Result")


def deep_thread() -> ThreadPoolExecutor:
    thread = ThreadPoolExecutor(1, "grammar")
    if sys.platform == "win32":
        with _resizing:
            usual = threading.stack_size(_STACK_BYTES)
            try:
                thread.submit(int)  # which starts it
            finally:
                threading.stack_size(usual)
    return thread


def on_deep_stack(work: Callable[[], _Result]) -> _Result:
    if sys.platform == "win32":
        with deep_thread() as thread:
            return thread.submit(work).result()
    return work()
