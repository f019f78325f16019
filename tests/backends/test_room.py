"""Where converted weights go, and what is said when there is no room."""

import numpy as np
import pytest
from support.models import load, logits_of

from forerun import ModelError
from forerun.backends.native import room
from forerun.backends.native.cpu import memory_bytes


def stored(home):
    return list(home.glob("weights/*.bin"))


def test_weights_in_memory_leave_no_copy_and_give_the_same_bits(tiny, home, recwarn):
    in_memory = logits_of(load(tiny, converted="memory").backend, [1, 2])
    assert not stored(home)
    assert not recwarn
    np.testing.assert_array_equal(in_memory, logits_of(load(tiny).backend, [1, 2]))
    assert stored(home)


@pytest.mark.parametrize(("largest", "free"), [(1000, 50e9), (8e9, 0.5e9)], ids=["a large model", "a disk nearly full"])
def test_a_copy_then_needs_the_users_say_once(tiny, home, monkeypatch, recwarn, largest, free):
    monkeypatch.setattr(room, "LARGEST_UNASKED", largest)
    monkeypatch.setattr("forerun.storage.free_bytes", lambda path: free)
    with pytest.warns(UserWarning, match=f"--converted disk keeps a copy .* has {free / 1e9} GB free"):
        load(tiny)
    assert not stored(home)
    load(tiny, converted="disk")
    assert load(tiny).backend.weights.path in stored(home)
    assert not recwarn


def test_what_does_not_fit_gets_both_numbers(tiny, home, monkeypatch):
    monkeypatch.setattr(room, "memory_bytes", lambda: 1e8)
    with pytest.raises(ModelError, match=r"needs 0\.2 GB of memory, and this machine has 0\.1 GB"):
        load(tiny)
    monkeypatch.setattr("forerun.storage.free_bytes", lambda path: 0)
    with pytest.raises(ModelError, match=r"need .* GB, and .* has 0\.0 GB free; --converted memory"):
        load(tiny, converted="disk")
    assert not stored(home)


def test_a_control_group_above_the_process_limits_its_memory(tmp_path):
    files = {"proc/self/cgroup": "0::/a/b", "sys/fs/cgroup/a/b/memory.max": "max", "sys/fs/cgroup/a/memory.max": "5000"}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert memory_bytes(tmp_path) == 5000
