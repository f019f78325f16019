import os
from types import SimpleNamespace

import pytest

from forerun import InputError
from forerun.backends.native.cpu import instruction_set, thread_count, usable_cores

SIBLINGS = {
    f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list": f"{cpu % 4},{cpu % 4 + 4}" for cpu in range(8)
}
ATOMS = "sys/devices/cpu_atom/cpus"
GROUP = {"proc/self/cgroup": "0::/pod/job\n"}


def capacities(*ratings):
    return {f"sys/devices/system/cpu/cpu{cpu}/cpu_capacity": str(rating) for cpu, rating in enumerate(ratings)}


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({}, 8),
        (SIBLINGS, 4),
        ({ATOMS: "4,6-7\n"}, 5),
        ({ATOMS: "2-7\n"}, 8),
        ({ATOMS: "\n"}, 8),
        (capacities(*[400] * 3, *[850] * 4, 1024), 5),
        (capacities(*[1024] * 8), 8),
        (GROUP | {"sys/fs/cgroup/pod/job/cpu.max": "max 100000"}, 8),
        (GROUP | {"sys/fs/cgroup/pod/job/cpu.max": "600000 100000", "sys/fs/cgroup/pod/cpu.max": "250000 100000"}, 2),
        (GROUP | {"sys/fs/cgroup/cpu.max": "50000 100000"}, 1),
        (
            {
                "proc/self/cgroup": "4:cpu,cpuacct:/\n",
                "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": "300000",
                "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": "100000",
            },
            3,
        ),
    ],
)
def test_usable_cores(tmp_path, files, cores):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert usable_cores(set(range(8)), tmp_path) == cores


def test_an_instruction_set_that_cannot_run_is_refused(monkeypatch):
    monkeypatch.setenv("FORERUN_ISA", "altivec")
    with pytest.raises(InputError, match=r"altivec.*scalar"):
        instruction_set()


@pytest.mark.parametrize("system", ["darwin", "win32"])
@pytest.mark.parametrize(("counts", "threads"), [((10, 6), 6), ((10, 2), 10), ((8, 8), 8), ((0, 0), os.cpu_count())])
def test_other_systems_use_their_performance_cores_if_there_are_enough(monkeypatch, system, counts, threads):
    monkeypatch.setattr("forerun.backends.native.cpu.sys", SimpleNamespace(platform=system))
    monkeypatch.setattr("forerun._native.core_counts", lambda: counts)
    assert thread_count(None) == threads
