"""Which kernels to run, on how many threads, and in how much memory."""

import math
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path

import psutil

from forerun import _native
from forerun.errors import InputError

_LEAST_PERFORMANCE_CORES = 4  # with fewer, the efficiency cores are most of the CPU
_LITTLE_CAPACITY = 512  # Linux rates its fastest core at 1,024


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
    if sys.platform == "linux":
        return usable_cores(os.sched_getaffinity(0), Path("/"))
    return cores_worth_using(*_native.core_counts()) or os.cpu_count() or 1


def new_cpu(threads: int | None, isa: str | None = None) -> _native.Cpu:
    try:
        return _native.Cpu(isa or instruction_set(), count := thread_count(threads))
    except RuntimeError as error:
        raise InputError(f"cannot start {count} threads: {error}") from None


def cores_worth_using(cores: int, performance_cores: int) -> int:
    """Every loop of a pass would end by waiting for an efficiency core."""
    return performance_cores if performance_cores >= _LEAST_PERFORMANCE_CORES else cores


def usable_cores(cpus: set[int], root: Path) -> int:
    def count_cores(cpus: set[int]) -> int:
        return len({_about(cpu, "topology/thread_siblings_list", root) or cpu for cpu in cpus})

    cores = cores_worth_using(count_cores(cpus), count_cores(cpus - _efficiency_cpus(cpus, root)))
    return max(1, math.floor(min(cores, _quota(root))))


def _efficiency_cpus(cpus: set[int], root: Path) -> set[int]:
    """Arm's little cores and Intel's E-cores."""
    slow = {cpu for cpu in cpus if int(_about(cpu, "cpu_capacity", root) or _LITTLE_CAPACITY) < _LITTLE_CAPACITY}
    for first, last in re.findall(r"(\d+)(?:-(\d+))?", _read(root / "sys/devices/cpu_atom/cpus")):
        slow.update(range(int(first), int(last or first) + 1))
    return slow


def _about(cpu: int, name: str, root: Path) -> str:
    return _read(root / f"sys/devices/system/cpu/cpu{cpu}" / name)


def memory_bytes(root: Path = Path("/")) -> int:
    limits = (_read(folder / name) for folder in _groups(root) for name in ("memory.max", "memory.limit_in_bytes"))
    return min([psutil.virtual_memory().total, *map(int, filter(str.isdigit, limits))])


def usable_memory() -> float:
    """What models and their caches may take without crowding out the machine's other programs."""
    return 0.75 * memory_bytes()


def default_cache_gb() -> float:
    return min(4.0, memory_bytes() / 4e9)


def _groups(root: Path) -> Iterator[Path]:
    """This process's control groups and those above them, in version 2 or 1."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        group = Path(name.lstrip("/"))
        yield from (root / "sys/fs/cgroup" / controllers / level for level in (group, *group.parents))


def _quota(root: Path) -> float:
    limit = math.inf
    for folder in _groups(root):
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
