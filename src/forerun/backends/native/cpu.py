"""Which kernels to run, and on how many threads."""

import math
import os
from pathlib import Path

from forerun import _native
from forerun.errors import InputError


def instruction_set() -> str:
    usable = _native.instruction_sets()
    forced = os.environ.get("FORERUN_ISA", "").strip().lower()
    if forced and forced not in usable:
        raise InputError(f"FORERUN_ISA is {forced!r}, but this CPU runs only: {', '.join(usable)}")
    return forced or usable[0]


def thread_count(threads: int | None) -> int:
    """By default, one for each core that this process may really use. A core's second thread adds no bandwidth."""
    if threads is not None:
        return threads
    if not hasattr(os, "sched_getaffinity"):
        return os.cpu_count() or 1
    return usable_cores(os.sched_getaffinity(0), Path("/"))


def usable_cores(cpus: set[int], root: Path) -> int:
    topology = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    cores = {_read(root / topology.format(cpu)) or cpu for cpu in cpus}
    return max(1, math.floor(min(len(cores), _quota(root))))


def _quota(root: Path) -> float:
    """The tightest CPU limit of this process's control group and those above it, in version 2 or 1."""
    limit = math.inf
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        group = Path(name.lstrip("/"))
        for level in group, *group.parents:
            folder = root / "sys/fs/cgroup" / controllers / level
            words = _read(folder / "cpu.max").split() or [
                _read(folder / f"cpu.cfs_{part}_us") for part in ("quota", "period")
            ]
            if all(word.isdigit() for word in words):
                limit = min(limit, int(words[0]) / int(words[1]))
    return limit


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
