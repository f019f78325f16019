"""Each kind of cache and of file in llama.cpp's library, against the native core."""

import random

import numpy as np
import pytest
from support.adapters import adapted, write_adapter_gguf
from support.families import error, native, reference, tiny_model
from support.gguf_models import write_gguf
from support.library import EXACT, as_the_library_has, on_llama, rounding, write_cogvlm
from support.models import chain, logits_of
from support.mtp import WithMtp
from support.ollama_store import in_ollamas_layout
from support.trees import committed, random_tree

from forerun import LLM, InputError, ModelError
from forerun.backends.llama import placement
from forerun.core.protocols import Feed, Pass, StateNeeds

TOKENS = random.Random(0).choices(range(261), k=40)
FAMILIES = [
    "qwen2",
    "qwen3",
    "qwen3_moe",
    "smollm3",
    "granite",
    "ministral3",
    "phi3",
    "gpt_oss",
    "gemma4_text",
    "gemma3_text",
]
RECURRENT = ["qwen3_5_text", "qwen3_5_moe_text", "lfm2", "qwen3_next"]


def written(folder, family):
    model = tiny_model(family, **as_the_library_has(family))
    return write_gguf(folder / f"{family}.gguf", model)


def assert_close(backend, found, expected):
    assert error(found, expected) < rounding(backend) + 1e-3  # its activations have 16 bits


def follow_random_trees(backend, plain, steps=6):
    """In batches, on forks of one prompt, past the edge of any window."""
    rng, prefix = random.Random(1), committed(backend, TOKENS)
    caches, texts = [prefix, *(backend.fork(prefix, 40) for _ in range(2))], [list(TOKENS) for _ in range(3)]
    for step in range(steps):
        trees = [random_tree(rng, rng.choice([1, 3, 8]) if backend.verifies else 1) for _ in caches]
        if not backend.branches:
            paths = [list(range(end + 1)) for end in range(8)]
            trees = [(tokens, list(range(-1, len(tokens) - 1)), paths[: len(tokens)]) for tokens, _, _ in trees]
        feeds = [Feed(cache, *tree[:2], len(tree[0])) for cache, tree in zip(caches, trees, strict=True)]
        logits = list(np.array(backend.forward(Pass(feeds)).logits))
        for cache, text, (tokens, _, paths) in zip(caches, texts, trees, strict=True):
            rows = [logits.pop(0) for _ in tokens]
            for path in rng.choices(paths, k=3):
                assert_close(backend, rows[path[-1]], logits_of(plain, text + [tokens[node] for node in path])[-1])
            backend.commit(cache, path)
            text += [tokens[node] for node in path]
            assert cache.lanes  # nothing is to be computed again
        if step % 2:  # just after a rollback
            length = 20 if backend.branches else len(texts[0])
            caches[2], texts[2] = backend.fork(caches[0], length), texts[0][:length]
            assert caches[2].lanes or caches[2].saved is not None


@pytest.mark.parametrize("family", [*FAMILIES, *RECURRENT])
def test_logits_states_and_the_caches_size_are_the_native_cores(tmp_path, family):
    backend, plain = on_llama(path := written(tmp_path, family)), native(path)
    assert (backend.branches, backend.verifies) == (family not in RECURRENT, family not in RECURRENT[3:])
    follow_random_trees(backend, on_llama(path))
    for needs in StateNeeds((1, 0)), StateNeeds((1,), every_node=True):
        ours, theirs = (
            one.forward(
                Pass([Feed.chain(one.open(), TOKENS, 2), chain(one.open(), [3]), chain(one.open(), [4, 5])], needs)
            )
            for one in (backend, plain)
        )
        assert max(
            error(ours.logits, theirs.logits), error(ours.states.values, theirs.states.values)
        ) < 0.01 + rounding(backend)
    if not plain.forgets or plain.state_bytes:
        assert backend.token_bytes == pytest.approx(plain.token_bytes, rel=0.35)  # which pads a head to 16


@pytest.mark.parametrize("family", ["gemma3_text", "gpt_oss"])
def test_windows_keep_only_themselves_where_a_whole_cache_would_be_too_short(tmp_path, monkeypatch, family):
    path = written(tmp_path, family)
    whole = (plain := on_llama(path)).placement
    short = placement.place(whole.survey._replace(context=10**5), whole.offload.gpus, placement.Wish(1e6, 0, 1e10, 32))
    assert short.chains
    assert short.tokens >= 1.5 * 1e6 / whole.footprint.token
    monkeypatch.setattr("forerun.backends.llama.loading.place", lambda *_: short._replace(survey=whole.survey))
    backend = on_llama(path)
    assert (backend.branches, backend.verifies, backend.summary.count("chains")) == (False, True, 1)
    follow_random_trees(backend, plain)


def test_cells_that_have_left_a_window_are_kept_for_a_fork(tmp_path):
    """The library would hand them to another sequence, once its search for free cells has come round."""
    backend, plain = on_llama(path := written(tmp_path, "gpt_oss")), on_llama(path)
    first, kept = committed(backend, [7] * 3), committed(backend, TOKENS)
    del first
    committed(backend, TOKENS[::-1] * 5)
    found = backend.forward(Pass([chain(backend.fork(kept, 20), [1])])).logits
    assert_close(backend, found[0], logits_of(plain, [*TOKENS[:20], 1])[-1])


@pytest.mark.parametrize("family", ["qwen3", "gpt_oss", "qwen3_5_text"])
def test_more_caches_than_the_library_has_sequences_or_cells(tmp_path, family):
    backend, plain = on_llama(path := written(tmp_path, family), cache_gb=1e-4), on_llama(path)
    texts = [[start, *TOKENS[: 2 + start % 30]] for start in range(200 if backend.branches else 12)]
    caches = [committed(backend, text) for text in texts]
    assert not caches[0].lanes
    for at in 0, 1, -1, 0:
        found = backend.forward(Pass([chain(caches[at], [9])])).logits
        assert_close(backend, found[0], logits_of(plain, [*texts[at], 9])[-1])


def test_a_graph_that_ignores_which_rows_are_outputs_gives_the_right_ones(tmp_path):
    backend = on_llama(path := write_cogvlm(tmp_path / "m.gguf"))
    feeds = [Feed.chain(backend.open(), TOKENS[:length], wanted) for length, wanted in [(40, 1), (9, 0), (20, 2)]]
    found = np.array(backend.forward(Pass(feeds)).logits)
    assert_close(backend, found, logits_of(backend, TOKENS)[[39, 18, 19]])
    answer = LLM(path, **EXACT).generate(TOKENS, 20, ignore_eos=True).token_ids
    logits = logits_of(backend, TOKENS + answer)[39:-1]
    assert (logits.max(1) - logits[range(20), answer]).max() < rounding(backend)


def test_lanes_pass_from_cache_to_cache(tmp_path):
    backend, plain = on_llama(path := written(tmp_path, "qwen3")), native(path)
    caches, star = [committed(backend, TOKENS[start:]) for start in range(4)], list(range(backend.max_drafts + 1))
    for start, cache in [*enumerate(caches)] * 2:
        found = np.array(backend.forward(Pass([Feed(cache, star, [-1] + [0] * (len(star) - 1), len(star))])).logits)
        assert_close(backend, found[50], logits_of(plain, [*cache.tokens, 0, 50])[-1])
        backend.commit(cache, [0, 9 + start])
        assert all(one.lanes for one in caches)


@pytest.mark.parametrize(
    "family", ["gemma4_text", "gpt_oss", "ministral3", "lfm2", "qwen3_5_text", "qwen3_next", "mtp"]
)
def test_a_file_in_ollamas_layout_is_rewritten_once(tmp_path, home, cli, family):
    usual = (
        WithMtp("qwen3_5_text", **as_the_library_has("qwen3_5")).gguf(tmp_path / "m.gguf")
        if family == "mtp"
        else written(tmp_path, family)
    )
    blob = in_ollamas_layout(usual, tmp_path / "blob", keeps_vocabulary=True)
    with pytest.raises(ModelError, match=r"needs a copy of .* which --converted disk allows"):
        on_llama(blob, converted="memory")
    backend = on_llama(blob)
    assert_close(backend, logits_of(backend, TOKENS), logits_of(on_llama(usual), TOKENS))
    [copy] = (home / "weights").glob("*.bin")
    written_at = copy.stat().st_mtime_ns
    on_llama(blob)
    assert copy.stat().st_mtime_ns == written_at
    assert (cli("rm", blob)[0], copy.exists(), blob.exists()) == (0, False, True)


def test_an_adapter_applies_if_it_is_a_gguf_file(tmp_path):
    path = write_gguf(tmp_path / "model.gguf", model := tiny_model())
    tuned = adapted(model, tmp_path / "lora", target_modules=["q_proj", "v_proj", "down_proj"])
    backend = on_llama(path, lora=write_adapter_gguf(tmp_path / "lora.gguf", tuned, "F32"))
    assert_close(backend, logits_of(backend, TOKENS), reference(tuned, TOKENS))
    with pytest.raises(InputError, match="a LoRA that is not a GGUF file does not go with the llama back end"):
        LLM(path, lora=tmp_path / "lora", **EXACT)


def test_an_mtp_layer_reads_a_prompt_without_its_logits(tmp_path, monkeypatch):
    backend, outputs = on_llama(written(tmp_path, "qwen3_5_text")), []
    decode = backend._context.decode
    monkeypatch.setattr(
        backend._context, "decode", lambda rows: outputs.append(sum(row.is_output for row in rows)) or decode(rows)
    )
    states = backend.forward(Pass([Feed.chain(backend.open(), TOKENS, 1)], StateNeeds(every_node=True))).states
    assert (np.abs(states.values).sum((1, 2)).all(), len(states.values), outputs[-1]) == (True, 40, 1)
