"""Models with recurrent layers: against transformers, and their bits in trees, batches and forks."""

import json
import random

import numpy as np
import pytest
import torch
import transformers
from gguf import GGMLQuantizationType as Type
from support.families import HYBRIDS, RECURRENT, error, native, reference, saved, tiny_model
from support.gguf_models import WIDE, mixed, write_gguf
from support.models import chain, edit_json, logits_of
from support.trees import assert_trees_equal_chains, committed, random_tree

from forerun import LLM, _native
from forerun.core.protocols import Feed, Pass
from forerun.errors import ModelError
from forerun.models.checkpoint import Checkpoint
from forerun.models.layers import DeltaNet

TOKENS = random.Random(0).choices(range(261), k=100)
DENSE, SPARSE = HYBRIDS
RELEASED_HEADS = {"linear_key_head_dim": 128, "linear_value_head_dim": 128, "head_dim": 256}
VARIANTS = {
    "dense": (DENSE, {}),
    "with experts": (SPARSE, {}),
    "the released heads, three to a key": (DENSE, RELEASED_HEADS | {"linear_num_value_heads": 6}),
    "a value head for each key, and two taps": (DENSE, {"linear_num_value_heads": 2, "linear_conv_kernel_dim": 2}),
    "attention first": (DENSE, {"layer_types": ["full_attention", *["linear_attention"] * 3]}),
    "Qwen3-Next": ("qwen3_next", {}),
    "Qwen3-Next, the released heads": ("qwen3_next", RELEASED_HEADS),
    "Granite 4": ("granitemoehybrid", {}),
    "Granite 4, dense": (
        "granitemoehybrid",
        {"num_local_experts": 0, "num_experts_per_tok": 0, "shared_intermediate_size": 64},
    ),
    "Granite 4, the released heads": (
        "granitemoehybrid",
        {"hidden_size": 96, "mamba_n_heads": 3, "mamba_d_state": 128},
    ),
    "Granite 4, with RoPE": ("granitemoehybrid", {"position_embedding_type": "rope", "mamba_conv_bias": False}),
    "LFM2": ("lfm2", {}),
    "LFM2, four taps and a head of its own": ("lfm2", {"conv_L_cache": 4, "tie_word_embeddings": False}),
    "LFM2 with experts": ("lfm2_moe", {}),
    "LFM2 with experts that are chosen without a bias": ("lfm2_moe", {"use_expert_bias": False}),
}


@pytest.mark.parametrize("name", VARIANTS)
def test_a_hybrid_from_safetensors_and_from_gguf(tmp_path, name):
    family, changes = VARIANTS[name]
    model = tiny_model(family, **changes)
    for path in saved(model, tmp_path / "model"), write_gguf(tmp_path / "model.gguf", model):
        np.testing.assert_allclose(logits_of(native(path), TOKENS), reference(model, TOKENS), atol=1e-3)


@pytest.mark.parametrize("family", RECURRENT)
def test_eight_bits_do_less_harm_than_a_hundredth_of_noise_in_the_weights(tmp_path, family):
    # A random recurrence amplifies any noise, so the model itself is the measure.
    model = tiny_model(family, **WIDE, num_experts_per_tok=6, mamba_n_heads=8)
    exact, rounded = reference(model, TOKENS), logits_of(native(saved(model, tmp_path / "model"), "q8"), TOKENS)
    for weight in model.parameters():
        weight.data *= 1 + 0.01 * (weight.dim() > 1) * torch.randn_like(weight)
    assert error(rounded, exact) < error(reference(model, TOKENS), exact)


@pytest.mark.parametrize("family", HYBRIDS)
def test_the_text_model_of_one_that_also_sees(tmp_path, family):
    eyes = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 48}
    text = tiny_model(family).config.to_dict()
    config = transformers.AutoConfig.for_model(family.removesuffix("_text"), text_config=text, vision_config=eyes)
    model = transformers.AutoModelForImageTextToText.from_config(config).eval()
    found = logits_of(native(saved(model, tmp_path / "model")), TOKENS)
    np.testing.assert_allclose(found, reference(model, TOKENS), atol=1e-3)


def test_a_gguf_with_merged_projections(tmp_path):
    def edit(tensors):
        merges = {"attn_qkv_gate": ("attn_qkv", "attn_gate"), "ssm_beta_alpha": ("ssm_beta", "ssm_alpha")}
        merges = {f"1.{name}": [f"1.{part}" for part in parts] for name, parts in merges.items()}
        for name, parts in (merges | {"3.attn_qkv": ["3.attn_q", "3.attn_k", "3.attn_v"]}).items():
            rows = [tensors.pop(f"blk.{part}.weight")[0] for part in parts]
            tensors[f"blk.{name}.weight"] = np.concatenate(rows), Type.F32

    model = tiny_model(DENSE)
    path = write_gguf(tmp_path / "m.gguf", model, header={"qwen35.attention.recurrent_layers": None}, edit=edit)
    np.testing.assert_allclose(logits_of(native(path), TOKENS), reference(model, TOKENS), atol=1e-3)


@pytest.fixture(params=RECURRENT)
def quantised(request, tmp_path):
    widths = {key: 256 for key in RECURRENT[request.param] if key.endswith("_intermediate_size")}
    widths |= {key: 64 for key in RECURRENT[request.param] if key.endswith("head_dim")}
    widths |= {"mamba_n_heads": 8, "block_multiple_of": 256}
    model = tiny_model(request.param, **WIDE, **widths)
    return write_gguf(tmp_path / "model.gguf", model, lambda name: "F16" if "beta" in name else mixed(name))


def test_the_bits_are_the_same_on_any_kernels_threads_and_chunks(quantised, monkeypatch):
    expected = logits_of(native(quantised), TOKENS)
    for threads, isa in enumerate(_native.instruction_sets(), 1):
        monkeypatch.setenv("FORERUN_ISA", isa)
        backend, start = native(quantised, threads=threads), 0
        cache = backend.open()
        for count in range(1, 13):
            logits = backend.forward(Pass([chain(cache, TOKENS[start : start + count])])).logits
            np.testing.assert_array_equal(logits, expected[start : start + count])
            backend.commit(cache, list(range(count)))
            start += count


def test_batched_trees_on_forks_have_their_chains_bits(quantised):
    assert_trees_equal_chains(native(quantised, threads=3), TOKENS[:60], native(quantised, threads=1))


def test_a_tree_can_be_extended_and_a_pass_dropped(quantised):
    backend, (tokens, parents, paths) = native(quantised), random_tree(random.Random(2), 12)
    cache = committed(backend, TOKENS[:9])
    whole = np.array(backend.forward(Pass([Feed(cache, tokens, parents, 12)])).logits)
    for start, end in (0, 1), (1, 5), (5, 12):
        logits = backend.forward(Pass([Feed(cache, tokens[:end], parents[:end], end - start, computed=start)])).logits
        np.testing.assert_array_equal(logits, whole[start:end])
    backend.commit(cache, paths[-1])
    expected = logits_of(backend, [*TOKENS[:9], *(tokens[node] for node in paths[-1]), 7])[-1:]
    np.testing.assert_array_equal(backend.forward(Pass([chain(cache, [7])])).logits, expected)


def test_a_state_is_not_wound_back_or_moved_along_a_wrong_path(tmp_path, tiny):
    backend = native(saved(tiny_model(DENSE), tmp_path / "model"))
    cache = committed(backend, TOKENS[:9])
    with pytest.raises(ValueError, match="only be forked whole"):
        backend.fork(cache, 8)
    expected = np.array(backend.forward(Pass([chain(cache, [1, 2])])).logits)
    with pytest.raises(ValueError, match="not a path"):
        backend.commit(cache, [0, 2])
    with pytest.raises(ValueError, match="another model"):
        native(tiny).commit(cache, [0])
    np.testing.assert_array_equal(backend.forward(Pass([chain(cache, [1, 2])])).logits, expected)


@pytest.mark.parametrize("sampling", [{}, {"temperature": 0.9, "seed": 3}])
@pytest.mark.parametrize("family", sorted(RECURRENT.keys() - {DENSE}))
def test_drafters_and_a_reused_turn_change_no_token(tmp_path, family, sampling):
    folder = saved(tiny_model(family), tmp_path / "model")
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "</s>"}))
    first = [{"role": "system", "content": "Be brief. " * 4}, {"role": "user", "content": "ab ab ab ab ab"}]
    # The template has dropped the answer's thought, so the second prompt parts from the first where that answer starts.
    second = [*first, {"role": "assistant", "content": "Less."}, {"role": "user", "content": "Why?"}]
    other = [first[0], {"role": "user", "content": "Something else altogether"}]

    def answer(llm, messages):
        return llm.generate(messages, max_tokens=50, **sampling)

    expected = [answer(LLM(folder, drafter="none"), messages).token_ids for messages in (first, second, other)]
    for options in {"tree_nodes": 8}, {"tree_nodes": 8, "draft_model": folder}:
        llm = LLM(folder, **options)
        outputs = [answer(llm, messages) for messages in (first, second, other)]
        assert [output.token_ids for output in outputs] == expected
        system, user = (1 + len(f"{message['role']}: {message['content']}") for message in first)
        assert [output.stats.cached_tokens for output in outputs] == [0, system + 1 + user, system]


def test_an_older_config_gives_an_interval(tmp_path):
    folder = saved(tiny_model(DENSE), tmp_path / "model")
    assert "layer_types" in json.loads((folder / "config.json").read_text())
    edit_json(folder / "config.json", layer_types=None, full_attention_interval=2)
    assert [isinstance(one.mixer, DeltaNet) for one in Checkpoint(folder).config.layers] == [True, False] * 2


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"linear_num_key_heads": 3}, "3 recurrent key heads must divide"),
        ({"linear_key_head_dim": 24}, "multiple of 16"),
        ({"linear_conv_kernel_dim": 3}, "conv1d"),
        ({"layer_types": ["linear_attention"] * 4}, "at least one layer with attention"),
        ({"layer_types": ["sliding_attention"] * 4}, "'sliding_attention' among"),
    ],
)
def test_a_config_that_does_not_fit_is_refused(tmp_path, changes, message):
    folder = saved(tiny_model(DENSE), tmp_path / "model")
    edit_json(folder / "config.json", **changes)
    with pytest.raises(ModelError, match=message):
        native(folder)
