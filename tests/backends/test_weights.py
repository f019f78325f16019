from types import SimpleNamespace

import numpy as np
import pytest
from support.models import load, logits_of, write_model

from forerun import ModelError
from forerun.backends.native import weights_file
from forerun.backends.native.parts import Part


def test_weights_are_converted_once(tiny, capsys):
    load(tiny, "q8", progress=True)
    assert "Converting" in capsys.readouterr().err
    load(tiny, "q8", progress=True)
    assert "Converting" not in capsys.readouterr().err


@pytest.mark.parametrize("damage", [lambda data: data[:-1], lambda data: b"", lambda data: b"x" + data[1:]])
def test_a_cut_or_foreign_file_is_made_again(tiny, damage, monkeypatch):
    monkeypatch.setattr(weights_file, "time", SimpleNamespace(time=lambda: 1.7e9))  # the file holds its own date
    path = load(tiny, "q8").backend.weights.path
    whole = path.read_bytes()
    path.write_bytes(damage(whole))
    load(tiny, "q8")
    assert path.read_bytes() == whole


def test_changed_weights_replace_their_conversion(tmp_path, home):
    before = logits_of(load(write_model(tmp_path / "m"), "q8").backend, [1])
    write_model(tmp_path / "m", edit=lambda tensors: tensors["model.norm.weight"].fill(0))
    assert before.any()
    assert not logits_of(load(tmp_path / "m", "q8").backend, [1]).any()
    assert len(list(home.glob("weights/*.bin"))) == 1


def test_an_interrupted_conversion_leaves_no_file(tiny, home, monkeypatch):
    def interrupt(*arguments):
        assert list(home.glob("weights/*.partial"))
        raise KeyboardInterrupt

    monkeypatch.setattr(Part, "pack", interrupt)
    with pytest.raises(KeyboardInterrupt):
        load(tiny, "q8")
    assert not [path for path in home.glob("weights/*") if path.stat().st_size and path.suffix != ".lock"]


@pytest.mark.parametrize(
    ("quant", "value"), [("none", np.nan), ("q8", np.inf), ("q4", np.nan), ("q8", 1e12), ("q4", 1e30)]
)
def test_a_weight_that_cannot_be_packed_is_named(tmp_path, quant, value):
    folder = write_model(
        tmp_path / "m", edit=lambda tensors: tensors["model.layers.1.mlp.down_proj.weight"].put(5, value)
    )
    with pytest.raises(ModelError, match=r"layers\.1\.mlp\.down_proj"):
        load(folder, quant)


@pytest.mark.parametrize("quant", ["q8", "q4"])
def test_weights_that_are_all_zero_stay_finite(tmp_path, quant):
    folder = write_model(tmp_path / "m", edit=lambda tensors: [values.fill(0) for values in tensors.values()])
    assert not logits_of(load(folder, quant).backend, [1, 2]).any()
