import json

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from support.heads import random_heads, save_heads, sprig_for
from support.models import edit_json, write_model

from forerun import LLM, InputError, ModelError
from forerun.heads.design import Design
from forerun.models.checkpoint import Checkpoint, fingerprint_of


@pytest.fixture
def heads(tiny, tmp_path):
    checkpoint = Checkpoint(tiny)
    save_heads(tmp_path / "heads", checkpoint, random_heads(checkpoint, Design("clover")))
    return tmp_path / "heads"


def test_the_config_names_its_model_and_not_its_place(tiny, heads):
    assert json.loads((heads / "heads.json").read_text()) == {
        "version": 3,
        "model": {"name": tiny.name, "fingerprint": "f85d512d0ade0285"},
        "architecture": "clover",
        "depth": 3,
        "without": [],
        "width": 0,
        "taps": [],
        "private": False,
    }


def test_heads_suit_a_copy_of_their_model_at_any_quant(heads, tmp_path):
    copy = write_model(tmp_path / "copy", shards=2)
    assert LLM(copy, "q4", "clover", 4, heads=heads).generate("abc", max_tokens=9).stats.drafted_tokens


@pytest.mark.parametrize(
    "change",
    [{"hidden_size": 48}, {"edit": lambda tensors: tensors["model.layers.1.input_layernorm.weight"].fill(1)}],
    ids=["another shape", "a fine-tune"],
)
def test_heads_for_another_model_are_refused(tiny, heads, tmp_path, change):
    with pytest.raises(ModelError, match=f"were trained for {tiny.name}, and .*other is another model"):
        LLM(write_model(tmp_path / "other", **change), heads=heads)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 4}, "format 4, which needs a newer Forerun"),
        ({"version": None}, "damaged"),
        ({"architecture": "eagle"}, "unknown architecture 'eagle'"),
        ({"architecture": []}, "unknown architecture"),
        ({"depth": 10**9}, "number of heads"),
        ({"depth": 4}, "lack the tensor heads.3.linear.weight"),
        ({"depth": 2}, "hold the tensor heads.2"),
        ({"without": ["augmenting-block"]}, "hold the tensor block.0"),
        ({"without": [{}]}, "unknown part"),
        ({"model": "x"}, "damaged"),
        ({"taps": None}, 'list of "taps"'),
        ({"taps": [1]}, "only the architecture sprig"),
    ],
)
def test_a_wrong_config_is_refused(tiny, heads, change, message):
    edit_json(heads / "heads.json", **change)
    with pytest.raises(ModelError, match=message):
        LLM(tiny, heads=heads)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("vocabulary", np.array([3, 261], np.int32), "vocabulary in heads.safetensors"),
        ("vocabulary", np.array([3, 3], np.int32), "vocabulary in heads.safetensors"),
        ("vocabulary", np.array([3.0], np.float32), "list of integers"),
        ("decoder.query.weight", np.full((72, 72), np.nan, np.float16), "not finite"),
        ("heads.0.norm.weight", np.ones(71, np.float16), "has the shape"),
    ],
)
def test_wrong_weights_are_refused(tiny, heads, name, value, message):
    save_file(load_file(heads / "heads.safetensors") | {name: value}, heads / "heads.safetensors")
    with pytest.raises(ModelError, match=message):
        LLM(tiny, heads=heads)


@pytest.mark.parametrize("taps", [[2], [-1], ["1"], [[1]]])
def test_a_tap_that_the_model_lacks_is_refused(tiny, tmp_path, taps):
    edit_json(sprig_for(tiny, tmp_path / "heads") / "heads.json", taps=taps)
    with pytest.raises(ModelError, match="lacks the layers"):
        LLM(tiny, heads=tmp_path / "heads")


def test_a_cut_file_and_a_wrong_folder_are_named(tiny, heads):
    path = heads / "heads.safetensors"
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(ModelError, match="truncated or damaged"):
        LLM(tiny, heads=heads)
    with pytest.raises(ModelError, match=r"has no heads\.json"):
        LLM(tiny, heads=tiny)


@pytest.mark.parametrize("drafter", ["medusa", "lookup", "none"])
def test_heads_are_never_ignored(tiny, heads, drafter):
    with pytest.raises(InputError, match=f"are for the drafters 'clover' and 'auto', not '{drafter}'"):
        LLM(tiny, drafter=drafter, heads=heads)


def test_a_drafter_that_needs_heads_says_how_to_get_them(tiny):
    with pytest.raises(InputError, match="forerun train --arch clover2"):
        LLM(tiny, drafter="clover2")


def test_the_fingerprint_rounds_as_a_cast_to_bfloat16_does(tiny):
    config, bits = (
        Checkpoint(tiny).config,
        np.random.default_rng(0).integers(0x3000_0000, 0x4700_0000, 10**5, np.uint32),
    )
    bits[::2] = bits[::2] >> 15 << 15  # ties, and exact values
    gains = np.append(bits, bits | 1 << 31).view(np.float32)
    cast = gains.astype(ml_dtypes.bfloat16).astype(np.float32)
    assert fingerprint_of(config, lambda _: gains) == fingerprint_of(config, lambda _: cast)
    assert fingerprint_of(config, lambda _: gains) != fingerprint_of(config, lambda _: cast * 1.01)
