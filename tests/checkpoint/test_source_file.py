"""A model's own files, changed by another program while they are converted."""

import os

import pytest
from support.gguf_models import write_gguf
from support.models import load, write_model

from forerun import ModelError
from forerun.backends.native.parts import Part


def overwrite(path):
    with path.open("r+b") as file:
        file.seek(-4096, os.SEEK_END)
        file.write(bytes(4096))


@pytest.mark.parametrize("kind", ["safetensors", "gguf"])
@pytest.mark.parametrize("change", [lambda path: os.truncate(path, 100), overwrite, os.unlink])
def test_a_change_is_named_and_nothing_of_it_is_kept(tmp_path, home, monkeypatch, kind, change):
    path = tmp_path / f"model.{kind}"
    model = write_gguf(path) if kind == "gguf" else write_model(tmp_path)
    os.utime(path, (1, 1))  # as if made long ago, however coarse the file system's clock
    pack, packed = Part.pack, []

    def change_midway(part, *arguments):
        packed.append(part)
        if len(packed) == 3:
            change(path)
        return pack(part, *arguments)

    monkeypatch.setattr(Part, "pack", change_midway)
    with pytest.raises(ModelError, match=f"{path} (changed|cannot be read)"):
        load(model, "q8")
    assert {file.suffix for file in home.glob("weights/*")} <= {".lock"}
