"""Gemma 4 and gpt-oss: against transformers, and their bits in trees, batches and narrowed prompts."""

import json
import random

import gguf
import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from support.families import error, native, reference, saved, tiny_model, to_mxfp4
from support.gguf_models import WIDE, mixed, write_gguf
from support.models import edit_json, logits_of
from support.trees import assert_trees_equal_chains

from forerun import LLM, ModelError
from forerun.core.protocols import Feed, Pass

TOKENS = random.Random(0).choices(range(261), k=100)
LARGE = {"hidden_size_per_layer_input": 0, "num_kv_shared_layers": 0, "attention_k_eq_v": True}
LARGE["num_global_key_value_heads"] = 1
SPARSE = LARGE | {"enable_moe_block": True, "num_experts": 6, "top_k_experts": 3, "moe_intermediate_size": 32}
VARIANTS = {
    "Gemma 4 E2B": ("gemma4_text", {"use_double_wide_mlp": True, "intermediate_size": 40}),
    "Gemma 4 E4B": ("gemma4_text", {}),
    "Gemma 4 31B": ("gemma4_text", LARGE),
    "Gemma 4 26B-A4B": ("gemma4_text", SPARSE),
    "the released heads": ("gemma4_text", {"head_dim": 256, "global_head_dim": 512}),
    "gpt-oss": ("gpt_oss", {"intermediate_size": 40}),
}


@pytest.mark.parametrize("name", VARIANTS)
def test_from_safetensors_and_from_gguf(tmp_path, name):
    family, changes = VARIANTS[name]
    model = tiny_model(family, **changes)
    for path in saved(model, tmp_path / "model"), write_gguf(tmp_path / "model.gguf", model):
        np.testing.assert_allclose(logits_of(native(path), TOKENS), reference(model, TOKENS), atol=1e-3)


def test_a_gemma_that_also_sees_with_the_released_config_and_unused_keys(tmp_path):
    eyes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    text = tiny_model("gemma4_text", use_bidirectional_attention="vision").config
    config = transformers.Gemma4Config(
        text_config=text, vision_config=eyes | {"num_key_value_heads": 2}, audio_config=None
    )
    model = transformers.Gemma4ForConditionalGeneration(config).eval()
    folder = saved(model, tmp_path / "model")
    released = json.loads((folder / "config.json").read_text())["text_config"]
    edit_json(folder / "config.json", text_config=released | {"per_layer_config": None, "global_head_dim": 32})
    unused = {"model.language_model.layers.4.self_attn.k_proj.weight": torch.ones(32, 48)}
    save_file(load_file(folder / "model.safetensors") | unused, folder / "unused.safetensors")
    (folder / "unused.safetensors").replace(folder / "model.safetensors")
    np.testing.assert_allclose(logits_of(native(folder), TOKENS), reference(model, TOKENS), atol=1e-3)


def test_gpt_oss_as_it_is_released_in_mxfp4(tmp_path):
    model = tiny_model("gpt_oss", hidden_size=64, num_experts_per_tok=6)
    to_mxfp4(model, folder := saved(model, tmp_path / "model"), range(121, 124))
    for quant, bound in ("none", 0.03), ("q8", 0.1):
        backend = native(folder, quant)
        assert "MXFP4" in backend.weights.types
        assert error(logits_of(backend, TOKENS), reference(model, TOKENS)) < bound
    name = "model.layers.1.mlp.experts.down_proj_scales"
    tensors = {name: values.clone() for name, values in load_file(folder / "model.safetensors").items()}
    tensors[name] = tensors[name][:, :, :1].contiguous()
    save_file(tensors, folder / "model.safetensors")
    with pytest.raises(ModelError, match=name):
        native(folder)


@pytest.fixture(params=["Gemma 4 E2B", "Gemma 4 26B-A4B", "gpt-oss"])
def quantised(request, tmp_path):
    family, changes = VARIANTS[request.param]
    changes = changes | WIDE | {"head_dim": 64}
    if family == "gemma4_text":
        changes |= {"global_head_dim": 128, "moe_intermediate_size": 256}
        changes["hidden_size_per_layer_input"] = 256 * ("E2B" in request.param)

    def types(name):
        return gguf.GGMLQuantizationType.MXFP4.name if "up_exps" in name else mixed(name)

    return write_gguf(tmp_path / "model.gguf", tiny_model(family, **changes), types)


def test_batched_trees_on_forks_have_their_chains_bits(quantised):
    assert_trees_equal_chains(native(quantised, threads=3), TOKENS[:60], native(quantised, threads=1))


def test_a_prompt_whose_states_are_not_wanted_has_the_same_bits(quantised):
    backend = native(quantised)
    expected, caches = logits_of(backend, TOKENS), [backend.open(), backend.open()]
    for start, end, scored in (0, 30, (0, 0)), (30, 70, (0, 3)), (70, 100, (1, 30)):
        feeds = [Feed.chain(cache, TOKENS[start:end], count) for cache, count in zip(caches, scored, strict=True)]
        logits = backend.forward(Pass(feeds)).logits
        np.testing.assert_array_equal(logits, np.concatenate([expected[end - count : end] for count in scored]))
        for cache in caches:
            backend.commit(cache, list(range(end - start)))


def test_drafting_changes_no_token(quantised):
    options = {"max_tokens": 40, "temperature": 0.5, "seed": 1, "ignore_eos": True}
    plain, drafted = (
        LLM(quantised, **one).generate("ab ab ab", **options) for one in ({"drafter": "none"}, {"tree_nodes": 8})
    )
    assert drafted.token_ids == plain.token_ids


@pytest.mark.parametrize(
    ("family", "changes", "cause"),
    [
        ("gemma4_text", {"num_kv_shared_layers": 4}, "there is none"),
        ("gemma4_text", {"per_layer_config": {"4": {"head_dim": 32}}}, "per_layer_config"),
        ("gemma4_text", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ("gpt_oss", {"swiglu_limit": 5}, "swiglu_limit"),
        ("gpt_oss", {"quantization_config": {"quant_method": "awq"}}, "quantization_config"),
    ],
)
def test_a_config_that_does_not_fit_is_refused(tmp_path, family, changes, cause):
    edit_json(saved(tiny_model(family), tmp_path / "model") / "config.json", **changes)
    with pytest.raises(ModelError, match=cause):
        native(tmp_path / "model")
