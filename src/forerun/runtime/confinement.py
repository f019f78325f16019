"""Limits for a process that compiles a grammar, since a deep one overflows llguidance's stack and ends that process."""

import json
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from functools import cache, lru_cache, partial
from typing import Any, TypeVar

import psutil

from forerun.chat.request import GenerationRequest, Schema
from forerun.chat.rules import Rules
from forerun.chat.values import answer_rule
from forerun.errors import InputError

CPU_SECONDS, STACK_BYTES, _MEMORY_BYTES = 5, 4 << 20, 2 << 30
_SAFE_CHARACTERS = 16_384  # a shorter schema cannot nest deeply enough
_LOOK_SECONDS = 0.02
_NICENESS = 5  # a quarter of a busy core
_OVER_LIMIT = 3  # an exit status

# They often go to a server's whole group of processes, while it drains. The last is Ctrl-Break on Windows.
STOP_SIGNALS = [number for number in signal.Signals if number.name in ("SIGINT", "SIGTERM", "SIGBREAK")]

_Result = TypeVar("_Result")


def too_complex(cpu_seconds: int = CPU_SECONDS) -> str:
    limits = f"{cpu_seconds} seconds, {_MEMORY_BYTES >> 30} GiB of memory or {STACK_BYTES >> 20} MiB of stack"
    return f"is too complex: it passed the limit of {limits}"


def give_way() -> None:
    """To the engine's threads, all of which wait for one that loses its core. On Linux this is for one thread alone."""
    if sys.platform == "win32":
        psutil.Process().nice(psutil.BELOW_NORMAL_PRIORITY_CLASS)
    else:
        os.nice(_NICENESS)


_give_way_once = cache(give_way)


@cache
def _confine() -> int:
    """Returns the bytes of memory that the process may fill."""
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    threading.stack_size(STACK_BYTES)
    process = psutil.Process()
    # A crash must leave no dump, which would hold the request's text.
    if sys.platform == "win32":
        import msvcrt

        msvcrt.SetErrorMode(msvcrt.SEM_NOGPFAULTERRORBOX)
    else:
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        with suppress(OSError, ValueError):  # macOS may refuse
            resource.setrlimit(resource.RLIMIT_AS, (process.memory_info().vms + _MEMORY_BYTES,) * 2)
    return int(process.memory_info().rss + _MEMORY_BYTES)


def within_limits(work: Callable[[], _Result], cpu_seconds: int = CPU_SECONDS) -> _Result:
    """For a process that can die alone. Where the system does not hold it to a limit, this thread does."""
    most_bytes, deadline = _confine(), time.process_time() + cpu_seconds
    if sys.platform != "win32":
        signal.setitimer(signal.ITIMER_PROF, cpu_seconds)  # its signal ends the process
    with ThreadPoolExecutor(1) as thread:
        working = thread.submit(work)
        while not wait([working], _LOOK_SECONDS).done:
            if time.process_time() > deadline or psutil.Process().memory_info().rss > most_bytes:
                os._exit(_OVER_LIMIT)
        return working.result()


def work_aside(pickled_work: bytes, cpu_seconds: int) -> Any:
    """For a server's worker. Unpickling imports much, so it comes after giving way."""
    _give_way_once()
    return within_limits(pickle.loads(pickled_work), cpu_seconds)


def check_survivable(request: GenerationRequest) -> None:
    """Tries each long schema, or a long grammar, in another process first."""
    tools = request.tools.offered if request.tools else ()
    for source in filter(None, [request.schema, request.grammar, *(tool.parameters for tool in tools)]):
        if len(text := json.dumps(source)) > _SAFE_CHARACTERS and not _survives(text):
            raise InputError(f"the schema {too_complex()}")


@lru_cache(16)
def _survives(text: str) -> bool:
    trial = subprocess.run([sys.executable, "-P", "-m", __name__], input=text.encode(), capture_output=True)
    return trial.returncode in (0, 1)  # an exception will come again in this process, with its message


def _compile(source: Schema | str) -> None:
    from forerun.chat.grammar import as_lark, try_grammar  # slow to import

    rules = Rules({}, {})
    try_grammar(as_lark(source) if isinstance(source, str) else rules.lark(answer_rule(rules, source, strict=False)))


if __name__ == "__main__":
    within_limits(partial(_compile, json.load(sys.stdin)))
