"""Files that another program has open or mapped. Windows refuses to change them; other systems keep the old bytes."""

import os
import sys
import threading

import numpy as np
import pytest
from support.models import load, logits_of, write_model

from forerun import LLM, storage
from forerun.checkpoint.files import known_as
from forerun.ownership import TABLE

WINDOWS = sys.platform == "win32"


def test_a_writer_waits_for_a_brief_reader(tmp_path):
    storage.publish(path := tmp_path / "table", TABLE, b"old")
    reader, read = path.open("rb"), []
    finishing = threading.Timer(0.3, lambda: (read.append(reader.read()), reader.close()))
    finishing.start()
    storage.publish(path, TABLE, b"new")
    finishing.join()
    assert (read, path.read_bytes(), list(tmp_path.iterdir())) == ([b"old"], b"new", [path])


def test_a_model_in_use_outlives_a_new_version_of_itself(tmp_path, recwarn):
    old = load(folder := write_model(tmp_path / "model"), "q8").backend
    before = logits_of(old, [1, 2])
    write_model(folder, edit=lambda tensors: tensors["model.norm.weight"].fill(2))
    os.utime(folder / "model.safetensors", (1e9, 1e9))
    new = load(folder, "q8").backend
    assert any("is in use by a running program" in str(warning.message) for warning in recwarn) == WINDOWS
    np.testing.assert_array_equal(logits_of(old, [1, 2]), before)
    np.testing.assert_array_equal(
        logits_of(new, [1, 2]), logits_of(load(folder, "q8", converted="memory").backend, [1, 2])
    )
    assert not np.array_equal(logits_of(new, [1, 2]), before)


def test_clearing_weights_leaves_their_user_alone(tiny, cli):
    backend = load(tiny, "q8").backend
    before = logits_of(backend, [1, 2])
    status, _, errors = cli("weights", "clear")
    assert (status, "is in use by a running program" in errors) == ((1, True) if WINDOWS else (0, False))
    if WINDOWS:
        with pytest.raises(PermissionError):
            backend.weights.path.open("r+b")
    np.testing.assert_array_equal(logits_of(backend, [1, 2]), before)


def test_a_second_start_maps_the_weights_without_reading_them(tiny, monkeypatch):
    expected = logits_of(load(tiny, "q8").backend, [1, 2])
    monkeypatch.setattr("forerun.backends.native.weights_file.zlib", None)
    np.testing.assert_array_equal(logits_of(load(tiny, "q8").backend, [1, 2]), expected)


def test_two_users_of_one_table_both_store_what_they_learn(tiny, cli, recwarn):
    with LLM(tiny, quant="q8", learn=True) as first, LLM(tiny, quant="q8", learn=True) as second:
        first.generate("one", 20, ignore_eos=True)
        second.generate("two", 20, ignore_eos=True)
    status, listing, errors = cli("table", "info")
    assert (status, listing.count(".npz"), len(recwarn)) == (0, 1, 0), errors


@pytest.mark.parametrize("name", ["model (1).gguf", "modèle Q4_K_M.GGUF"])
def test_a_folder_stands_for_its_gguf_file_whatever_that_is_called(tmp_path, name):
    for file in name, f"._{name}":  # macOS leaves the second on a disk of another system
        (tmp_path / file).touch()
    assert known_as(tmp_path).path == tmp_path / name
