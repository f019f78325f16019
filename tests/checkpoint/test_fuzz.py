"""Damaged models either run or get one line. FORERUN_FUZZ_ROUNDS lengthens the search."""

import json
import os
import random

import gguf
import pytest
from support.families import saved, tiny_model
from support.gguf_models import write_gguf
from support.models import load, logits_of

from forerun.chat.request import ChatRequest
from forerun.errors import ForerunError

ROUNDS = int(os.environ.get("FORERUN_FUZZ_ROUNDS", 150))
ODD_VALUES = [None, True, 0, 1, 3, -1, 2**20, 2**70, 0.5, 1e38, float("nan"), "", "a\nb", [], [0], ["x"], [[1]], {}]
SMALL = {"hidden_size": 64, "intermediate_size": 32}


def runs(path):
    try:
        model = load(path, threads=1, backend="native")
        tokens = model.encode(ChatRequest([{"role": "user", "content": "ab é"}]))
    except ForerunError as error:
        assert len(str(error)) < 1000  # noqa: PT017 (either outcome is right)
        return False
    assert logits_of(model.backend, [0]).shape == (1, model.backend.vocab_size)
    assert all(token < model.backend.vocab_size for token in tokens)
    return True


def damaged(data, places, rng):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 3])):
        at = rng.choice(places)
        patch = rng.choice([bytes([data[at] ^ 1 << rng.randrange(8)]), b"\0" * 4, b"\xff" * 8, rng.randbytes(2)])
        data[at : at + len(patch)] = patch
    return data


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "phi3", "granitemoe", "qwen3_5_text"])
def test_gguf_headers(tmp_path, family):
    path, rng = write_gguf(tmp_path / "model.gguf", tiny_model(family, **SMALL), "Q5_0"), random.Random(0)
    whole, reader = path.read_bytes(), gguf.GGUFReader(path)
    long_lists = range(*(reader.fields[f"tokenizer.ggml.{key}"].offset + 60 for key in ("tokens", "token_type")))
    places = [at for at in range(reader.data_offset) if at not in long_lists or at % 20 == 0]
    outcomes = set()
    for _ in range(ROUNDS):
        path.write_bytes(damaged(whole, places, rng))
        outcomes.add(runs(path))
    assert outcomes == {True, False}


def test_safetensors_headers(tmp_path):
    folder, rng = saved(tiny_model("phi3"), tmp_path / "model"), random.Random(0)
    whole = (folder / "model.safetensors").read_bytes()
    outcomes = {runs(folder)}
    for _ in range(ROUNDS):
        (folder / "model.safetensors").write_bytes(damaged(whole, range(int.from_bytes(whole[:8], "little")), rng))
        outcomes.add(runs(folder))
    assert outcomes == {True, False}


@pytest.mark.parametrize("family", ["qwen2", "gemma3_text", "phi3", "granitemoe", "qwen3_moe", "qwen3_5_moe_text"])
def test_configs(tmp_path, family):
    folder, rng = saved(tiny_model(family), tmp_path / "model"), random.Random(0)
    whole, outcomes = (folder / "config.json").read_text(), set()
    for _ in range(ROUNDS):
        place = config = json.loads(whole)
        while isinstance(place[key := rng.choice(list(place))], dict) and rng.random() < 0.8:
            place = place[key]
        place[key] = rng.choice(ODD_VALUES)
        (folder / "config.json").write_text(json.dumps(config))
        outcomes.add(runs(folder))
    assert outcomes == {True, False}
