import json

import numpy as np
import pytest
from support.models import edit_json, load, logits_of, write_model

from forerun import ModelError


@pytest.fixture
def folder(tmp_path):
    return write_model(tmp_path / "model")


def refusal(model):
    with pytest.raises(ModelError) as caught:
        load(model, "q8")
    assert "\n" not in str(caught.value)
    return str(caught.value)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model_type": "gpt2"}, "'gpt2' is not supported"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"attention_bias": True}, "attention_bias"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"rope_scaling": {"rope_type": "dynamic"}}, "dynamic"),
        ({"rope_theta": "big"}, "rope_theta"),
        ({"hidden_size": None}, "hidden_size"),
        ({"num_hidden_layers": 10**9}, "num_hidden_layers"),
        ({"num_hidden_layers": 3}, "lack the tensor model.layers.2"),
        ({"num_hidden_layers": 1}, "model.layers.1"),
        ({"num_key_value_heads": 4}, "must divide"),
        ({"intermediate_size": 105}, "shape (104, 72)"),
    ],
    ids=str,
)
def test_a_config_that_cannot_be_honoured_is_refused_by_name(folder, changes, cause):
    edit_json(folder / "config.json", **changes)
    assert cause in refusal(folder)


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "model.safetensors"])
@pytest.mark.parametrize("kept", [None, 0, 0.01, 0.9])
def test_a_missing_or_truncated_file_is_named(folder, name, kept):
    data = (folder / name).read_bytes()
    (folder / name).unlink()
    if kept is not None:
        (folder / name).write_bytes(data[: int(len(data) * kept)])
    assert name in refusal(folder)


@pytest.mark.parametrize(
    "header",
    [
        [],
        {"t": None},
        {"t": {"dtype": "F32", "shape": [2]}},
        {"t": {"dtype": 3, "shape": [2], "data_offsets": [0, 8]}},
        {"t": {"dtype": "F32", "shape": [3], "data_offsets": [0, 8]}},
        {"t": {"dtype": "F32", "shape": [-1, -2], "data_offsets": [0, 8]}},
        {"t": {"dtype": "F32", "shape": [2.0], "data_offsets": [0, 8]}},
        {"t": {"dtype": "F32", "shape": [1], "data_offsets": [4, 8]}},
        {"t": {"dtype": "F32", "shape": [1], "data_offsets": [0, 4]}},
        {name: {"dtype": "F32", "shape": [2], "data_offsets": [0, 8]} for name in "tu"},
    ],
    ids=str,
)
def test_a_header_that_does_not_describe_its_file_is_refused(folder, header):
    text = json.dumps(header).encode()
    (folder / "model.safetensors").write_bytes(len(text).to_bytes(8, "little") + text + bytes(8))
    assert "model.safetensors is truncated or damaged" in refusal(folder)


def test_integer_weights_are_refused(tmp_path):
    assert "I8" in refusal(write_model(tmp_path / "model", dtype=np.int8))


def test_an_index_cannot_point_outside_its_folder(tmp_path):
    folder = write_model(tmp_path / "model", shards=2)
    edit_json(folder / "model.safetensors.index.json", weight_map={"model.norm.weight": "../other.safetensors"})
    assert "beside it" in refusal(folder)


def test_a_path_that_is_no_folder_is_refused_without_the_network(folder):
    assert "not a GGUF file" in refusal(folder / "config.json")
    for name in str(folder / "missing"), "./missing", "~nobody-at-all/x", "a/b/c", "", "x" * 5000:
        assert "neither a folder nor" in refusal(name)


def test_files_saved_with_a_bom_and_crlf_give_the_same_model(folder, tiny):
    for path in folder.glob("*.json"):
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    model, clean = load(folder, "q8"), load(tiny, "q8")
    assert model.tokenizer.digest == clean.tokenizer.digest
    np.testing.assert_array_equal(logits_of(model.backend, [1, 2]), logits_of(clean.backend, [1, 2]))


def test_end_tokens_come_from_every_file_that_names_them(folder):
    edit_json(folder / "config.json", eos_token_id=3)
    (folder / "generation_config.json").write_text('{"eos_token_id": [4, 5]}')
    assert load(folder, "q8").end_ids == {3, 4, 5, 257}
