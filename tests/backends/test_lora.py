"""LoRA adapters, against PEFT."""

import random
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from support.adapters import adapted, write_adapter_gguf
from support.families import error, native, reference, saved, tiny_model
from support.gguf_models import WIDE, mixed, write_gguf
from support.models import edit_json, load, logits_of
from support.ollama_store import add_to_ollama
from support.trees import assert_trees_equal_chains

from forerun import LLM, InputError, ModelError, _native

TOKENS = random.Random(0).choices(range(256), k=100)
EXPERTS = {"target_modules": ["q_proj"], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
MAMBA = {"target_modules": ["in_proj", "q_proj", "input_linear", "output_linear"]}
VARIANTS = {
    "every projection": ("llama", {}),
    "two projections, of a rank that fills no panel": ("llama", {"target_modules": ["q_proj", "v_proj"], "r": 3}),
    "half of a gated MLP, in one layer": ("qwen2", {"target_modules": ["up_proj"], "layers_to_transform": [1]}),
    "ranks and alphas of their own": ("qwen3", {"rank_pattern": {"k_proj": 40}, "alpha_pattern": {"1.mlp.up_proj": 5}}),
    "rank-stabilised": ("smollm3", {"use_rslora": True}),
    "the embedding and the head": ("llama", {"target_modules": ["embed_tokens", "lm_head"]}),
    "a tied and scaled embedding": ("gemma3_text", {"target_modules": ["embed_tokens", "o_proj"]}),
    "a tied head": ("smollm3", {"target_modules": ["lm_head"]}),
    "whole modules": ("llama", {"modules_to_save": ["lm_head", "input_layernorm"]}),
    "a whole embedding that was tied": ("smollm3", {"modules_to_save": ["embed_tokens"]}),
    "fused projections": ("phi3", {}),
    "norms after each part": ("gemma4_text", {}),
    "DeltaNet": ("qwen3_5_text", {}),
    "DeltaNet, fused": ("qwen3_next", {"target_modules": ["in_proj_qkvz", "in_proj_ba", "out_proj"]}),
    "Mamba": ("granitemoehybrid", MAMBA),
    "convolutions": ("lfm2", {}),
    "experts": ("qwen3_moe", EXPERTS),
    "transposed experts": ("gpt_oss", EXPERTS),
}


@pytest.mark.parametrize("name", VARIANTS)
def test_the_logits_are_pefts(tmp_path, name):
    family, options = VARIANTS[name]
    model = tiny_model(family, **{"query_pre_attn_scalar": 16} if family == "gemma3_text" else {})
    paths = [saved(model, tmp_path / "model")]
    paths += [write_gguf(tmp_path / "model.gguf", model)] * (
        family not in ("qwen2", "gemma3_text")
    )  # whose windows differ
    plain, expected = reference(model, TOKENS), reference(adapted(model, tmp_path / "lora", **options), TOKENS)
    assert error(plain, expected) > 0.05
    for path in paths:
        np.testing.assert_allclose(logits_of(native(path, lora=tmp_path / "lora"), TOKENS), expected, atol=1e-3)


@pytest.mark.parametrize("kind", ["F32", "F16"])
def test_a_gguf_adapter_fits_either_kind_of_model_and_comes_with_ollamas(tmp_path, kind):
    model = tiny_model()
    paths = saved(model, tmp_path / "model"), write_gguf(tmp_path / "model.gguf", model)
    modules = [f"{part}_proj" for part in ("q", "k", "v", "o", "gate", "up", "down")] + ["embed_tokens", "lm_head"]
    tuned = adapted(model, tmp_path / "lora", target_modules=modules)
    lora, expected = write_adapter_gguf(tmp_path / "lora.gguf", tuned, kind), reference(tuned, TOKENS)
    layers = {"model": paths[1].read_bytes(), "adapter": lora.read_bytes()}
    add_to_ollama(tmp_path / "ollama", "registry.ollama.ai/library/tuned/latest", **layers)
    for backend in *(native(path, lora=lora) for path in paths), native("tuned:latest"):
        assert error(logits_of(backend, TOKENS), expected) < (1e-4 if kind == "F32" else 3e-3)
    with pytest.raises(InputError, match="has an adapter of its own"):
        native("tuned:latest", lora=lora)


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_beside_quantised_weights_it_keeps_its_bits_and_adds_no_error(tmp_path, monkeypatch, family):
    model = tiny_model(family, **WIDE, head_dim=64, moe_intermediate_size=256, num_experts_per_tok=6)
    path, lora = write_gguf(tmp_path / "model.gguf", model, mixed), tmp_path / "lora"
    own_error = error(logits_of(native(path), TOKENS), reference(model, TOKENS))
    tuned = adapted(model, lora, size=0.02, **EXPERTS if "moe" in family else {})
    expected = logits_of(native(path, lora=lora), TOKENS)
    assert (
        error(expected, reference(tuned, TOKENS)) < 1.5 * own_error < error(logits_of(native(path), TOKENS), expected)
    )
    for threads, isa in enumerate(_native.instruction_sets(), 1):
        monkeypatch.setenv("FORERUN_ISA", isa)
        backend = native(path, lora=lora, threads=threads)
        np.testing.assert_array_equal(logits_of(backend, TOKENS), expected)
    assert_trees_equal_chains(backend, TOKENS[:40], native(path, lora=lora, threads=1))


@pytest.mark.parametrize("quant", ["q8", "q4"])
def test_beside_weights_that_are_rounded_here(tmp_path, quant):
    model = tiny_model(**WIDE)
    folder = saved(model, tmp_path / "model")
    own_error = error(logits_of(native(folder, quant), TOKENS), reference(model, TOKENS))
    expected = reference(adapted(model, tmp_path / "lora"), TOKENS)
    assert error(logits_of(native(folder, quant, lora=tmp_path / "lora"), TOKENS), expected) < 1.5 * own_error


@pytest.fixture
def pair(tmp_path):
    model = tiny_model()
    folder = saved(model, tmp_path / "model")
    adapted(model, tmp_path / "lora")
    return folder, tmp_path / "lora"


@pytest.mark.parametrize("sampling", [{}, {"temperature": 0.9, "seed": 3}])
def test_a_peft_folder_finds_its_model_and_drafting_changes_no_token(pair, cli, sampling):
    model, lora = pair
    edit_json(lora / "adapter_config.json", base_model_name_or_path="../model")
    options = {"max_tokens": 40, "logit_bias": {257: -100}} | sampling
    expected = LLM(model, lora=lora, drafter="none").generate("ab ab ab", **options).token_ids
    assert LLM(lora, tree_nodes=8).generate("ab ab ab", **options).token_ids == expected
    assert LLM(model).generate("ab ab ab", **options).token_ids != expected
    texts = [
        cli("run", "a", "--max-tokens", 20, "--model", *more)[1] for more in ([lora], [model, "--lora", lora], [model])
    ]
    assert texts[0] == texts[1] != texts[2]


def test_prefixes_and_converted_weights_are_never_shared_between_adapters(pair, tmp_path):
    model, lora = pair
    adapted(tiny_model(), tmp_path / "other", modules_to_save=["lm_head", "norm"])
    shutil.copytree(lora, tmp_path / "scaled")
    edit_json(tmp_path / "scaled" / "adapter_config.json", lora_alpha=3)
    prompt, firsts = TOKENS * 2, []
    for is_again in False, True:
        for at, one in enumerate([None, lora, tmp_path / "other", tmp_path / "scaled"]):
            with LLM(model, lora=one, disk_cache_gb=1, quant="q8") as llm:
                output = llm.generate(prompt, 3, logprobs=3)
            assert output.stats.cached_tokens == is_again * (len(prompt) - 1)
            assert (output.logprobs == firsts[at]) if is_again else (output.logprobs not in firsts)
            firsts.append(output.logprobs)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"use_dora": True}, "uses use_dora"),
        ({"peft_type": "IA3"}, "peft_type"),
        ({"init_lora_weights": "pissa"}, "changed the model's own weights"),
        ({"alora_invocation_tokens": [1]}, "uses alora"),
        ({"lora_alpha": "big"}, "lora_alpha"),
        ({"alpha_pattern": {"(": 2}}, "alpha_pattern"),
    ],
)
def test_another_method_is_refused_by_name(pair, changes, message):
    edit_json(pair[1] / "adapter_config.json", **changes)
    with pytest.raises(ModelError, match=message):
        native(pair[0], lora=pair[1])


FIRST = "base_model.model.model.layers.0.self_attn.q_proj.lora_"


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda tensors: tensors.pop(f"{FIRST}A.weight"), "only one of the two factors"),
        (lambda tensors: tensors[f"{FIRST}B.weight"].fill_(np.inf), "not finite"),
        (lambda tensors: tensors.update({f"{FIRST}A.weight": torch.ones(5, 48)}), "does not fit the other"),
        (lambda tensors: tensors.update({f"{FIRST}A.weight": torch.ones(16, 50)}), "is for another model"),
        (
            lambda tensors: tensors.update(
                {k.replace(".0.", ".7."): v.clone() for k, v in tensors.items() if FIRST in k}
            ),
            r"layers\.7\..* for no matrix",
        ),
        (lambda tensors: tensors.update({"base_model.model.model.extra.weight": torch.ones(4)}), "extra"),
        (dict.clear, "changes none"),
    ],
)
def test_factors_that_do_not_fit_are_refused_by_name(pair, edit, message):
    file = pair[1] / "adapter_model.safetensors"
    edit(tensors := {name: values.clone() for name, values in load_file(file).items()})
    save_file(tensors, file)
    with pytest.raises(ModelError, match=message):
        native(pair[0], lora=pair[1])


def test_what_is_no_adapter_or_has_no_model_is_refused(pair, tmp_path):
    model, lora = pair
    with pytest.raises(ModelError, match="not of a LoRA"):
        load(model, lora=write_gguf(tmp_path / "model.gguf"))
    with pytest.raises(ModelError, match="does not name its model; give the model, and --lora"):
        load(lora)
    with pytest.raises((InputError, ModelError), match="a LoRA does not go with the torch back end"):
        load(model, lora=lora, backend="torch")
    (lora / "adapter_model.safetensors").rename(lora / "adapter_model.bin")
    with pytest.raises(ModelError, match="only as a pickle"):
        load(model, lora=lora)
