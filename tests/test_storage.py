"""A full disk, and a home that cannot be written. Permissions would not stop root, so neither relies on them."""

import errno
import warnings

import numpy as np
import pytest
from support.disks import full_disk
from support.models import load, logits_of

from forerun import storage
from forerun.checkpoint.files import ModelFiles
from forerun.ownership import TABLE


@pytest.mark.parametrize("size", [2000, 200_000], ids=["when flushed", "at once"])
@pytest.mark.parametrize("durable", [True, False])
def test_a_full_disk_names_the_file_and_keeps_its_old_version(tmp_path, size, durable):
    storage.publish(path := tmp_path / "result", TABLE, b"old")
    with (
        pytest.raises(OSError, match=f"{path}'") as caught,
        full_disk(1000),
        storage.replacing(path, TABLE, durable=durable) as file,
    ):
        file.write(bytes(size))
    assert caught.value.errno == errno.EFBIG
    assert (list(tmp_path.iterdir()), path.read_bytes()) == ([path], b"old")


def test_a_full_disk_ends_a_conversion_with_its_path(tiny, home):
    with pytest.raises(OSError, match=rf"{home}/weights/.*-q8\.bin"), full_disk(50_000):
        load(tiny, "q8")
    assert {path.suffix for path in home.glob("weights/*")} <= {".lock"}


def test_without_a_home_the_weights_are_converted_into_memory(tiny, tmp_path, monkeypatch):
    expected = logits_of(load(tiny, "q8").backend, [1, 2])
    (tmp_path / "file").touch()
    monkeypatch.setenv("FORERUN_HOME", str(tmp_path / "file" / "home"))
    with pytest.warns(UserWarning, match=f"nothing is stored, as {tmp_path}/file/home") as caught:
        models = load(tiny, "q8"), load(tiny, "q8")
    assert len(caught) == 1
    for model in models:
        np.testing.assert_array_equal(logits_of(model.backend, [1, 2]), expected)


def test_converted_weights_are_used_without_a_write(tiny, home):
    path = load(tiny, "q8").backend.weights.path
    for ending in ".lock", ".partial":  # a folder in their place fails every write
        path.with_name(path.name + ending).unlink(missing_ok=True)
        path.with_name(path.name + ending).mkdir()
    with warnings.catch_warnings(action="error"):
        expected = logits_of(load(tiny, "q8").backend, [1, 2])
    path.write_bytes(b"stale")
    with pytest.warns(UserWarning, match="nothing is stored"):
        np.testing.assert_array_equal(logits_of(load(tiny, "q8").backend, [1, 2]), expected)


def test_the_hubs_note_on_a_full_disk_is_only_a_warning(home):
    with pytest.warns(UserWarning, match=f"{home}/models/"), full_disk(5):
        ModelFiles("owner/name").remember()
    assert {path.suffix for path in home.glob("models/*")} <= {".lock"}
