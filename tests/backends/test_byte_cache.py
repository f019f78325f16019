"""The KV cache of 8 bits."""

import random

import numpy as np
import pytest
from support.assistant import Assistant, gemma4
from support.families import error, native, saved, tiny_model
from support.models import logits_of, write_model
from support.trees import assert_trees_equal_chains, committed, random_tree

from forerun import LLM, InputError, _native
from forerun.core.protocols import Feed, Pass

TOKENS = random.Random(0).choices(range(261), k=1010)
# Padded heads, whole blocks, windows, sinks, shared caches, and recurrent layers between those that attend.
SHAPES = {
    "llama": {},
    "qwen3": {"head_dim": 96},
    "mistral": {"sliding_window": 70},
    "gpt_oss": {"sliding_window": 37},
    "gemma4_text": {},
    "qwen3_5_text": {},
}


@pytest.fixture(params=SHAPES)
def folder(request, tmp_path):
    return saved(tiny_model(request.param, **SHAPES[request.param]), tmp_path / "model")


def test_a_node_of_a_tree_has_the_bits_of_a_chain_on_any_threads(folder):
    backend, plain = (native(folder, cache_type="q8", threads=threads) for threads in (3, 1))
    assert_trees_equal_chains(backend, TOKENS[:110], plain)


def test_it_is_close_to_float32(folder):
    exact, rounded = (logits_of(native(folder, cache_type=kind), TOKENS[:200]) for kind in ("f32", "q8"))
    assert 0 < np.median(list(map(error, rounded, exact))) < 0.05


def test_every_instruction_set_gives_the_same_bits(folder, monkeypatch):
    expected = logits_of(native(folder, cache_type="q8"), TOKENS[:150])
    for isa in _native.instruction_sets():
        monkeypatch.setenv("FORERUN_ISA", isa)
        np.testing.assert_array_equal(logits_of(native(folder, cache_type="q8"), TOKENS[:150]), expected)


def test_threads_that_share_one_head_of_a_long_context_keep_the_bits(tmp_path):
    folder = write_model(tmp_path / "model", num_key_value_heads=1, head_dim=64, max_position_embeddings=2048)
    found = []
    for threads in 5, 1:
        backend, (tokens, parents, _) = (
            native(folder, cache_type="q8", threads=threads),
            random_tree(random.Random(0), 40),
        )
        feed = Feed(committed(backend, TOKENS), tokens, parents, len(tokens))
        found.append(np.array(backend.forward(Pass([feed])).logits))
    np.testing.assert_array_equal(*found)


def test_it_takes_little_more_than_half_of_the_default(tmp_path):
    folder = write_model(tmp_path / "model", head_dim=64)
    default, half, byte = (
        committed(native(folder, "q8", cache_type=kind), TOKENS[:128]).bytes for kind in (None, "f16", "q8")
    )
    assert default == half == byte * 32 / 17


@pytest.mark.parametrize("sampling", [{}, {"temperature": 0.8, "seed": 5}], ids=["greedy", "seeded"])
def test_drafters_and_batches_change_no_bit(tmp_path, sampling):
    """The assistant reads the model's own cache."""
    model, assistant = saved(target := gemma4(), tmp_path / "model"), Assistant(target).saved(tmp_path / "assistant")
    prompts, options = ["a", "Once upon a time, " * 6], {"max_tokens": 50, "logprobs": 2, "ignore_eos": True}
    plain = LLM(model, cache_type="q8", drafter="none")
    expected = [plain.generate(prompt, **options, **sampling).logprobs for prompt in prompts]
    for heads in False, assistant:
        llm = LLM(model, cache_type="q8", heads=heads, tree_nodes=9)
        assert [output.logprobs for output in llm.generate_batch(prompts, **options, **sampling)] == expected


@pytest.mark.parametrize("option", [{"cache_type": "q8"}, {"disk_cache_gb": 1}], ids=str)
def test_pytorch_refuses_the_native_cores_options(tiny, option):
    with pytest.raises(InputError, match=f"{next(iter(option))} does not go with the torch back end"):
        LLM(tiny, backend="torch", **option)
