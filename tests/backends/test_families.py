"""Every family and GGUF type on the native core, against transformers in float32."""

import random

import gguf
import numpy as np
import pytest
import transformers
from support.families import error, native, reference, saved, tiny_model
from support.gguf_models import WIDE, mixed, write_gguf
from support.models import LLAMA3_ROPE, chain, edit_json, logits_of
from support.trees import assert_trees_equal_chains

from forerun import _native
from forerun.checkpoint.tensors import FLOATS, QUANTISED, REPACKED
from forerun.core.protocols import Feed, Pass
from forerun.models.json_config import parse_config
from forerun.models.registry import BY_MODEL_TYPE

TOKENS = random.Random(0).choices(range(261), k=150)
LONGROPE = {
    "original_max_position_embeddings": 160,
    "partial_rotary_factor": 0.5,
    "rope_scaling": {"type": "longrope", "short_factor": [1.0, 1.5, 2.5], "long_factor": [2.0, 4.0, 8.0]},
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 80}
# As in the released models: five layers slide and the sixth does not, and scores are scaled by the heads' width.
GEMMA = {"num_hidden_layers": 6, "layer_types": None, "query_pre_attn_scalar": 16}
IN_EITHER_FILE = {
    "Llama 2": ("llama", {"num_key_value_heads": 4}),
    "Llama 3": ("llama", {"rope_scaling": LLAMA3_ROPE, "tie_word_embeddings": True}),
    "Mistral": ("mistral", {"sliding_window": None, "head_dim": 16}),
    "Qwen2": ("qwen2", {"use_sliding_window": False}),
    "Qwen3": ("qwen3", {}),
    "Qwen3, YaRN": ("qwen3", {"rope_scaling": YARN}),
    "Gemma 3": ("gemma3_text", GEMMA),
    "Gemma 3, scaled": ("gemma3_text", GEMMA | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}}),
    "Granite": ("granite", {"tie_word_embeddings": True}),
    "SmolLM3": ("smollm3", {}),
    "SmolLM3, other layers without RoPE": ("smollm3", {"no_rope_layers": [0, 1, 0, 1]}),
    "Ministral 3": ("ministral3", {}),
    "Phi-3": ("phi3", {}),
    "Phi-3, LongRoPE": ("phi3", LONGROPE),
}
NESTING = {"gemma3", "gemma4", "gemma4_unified", "qwen3_5", "qwen3_5_moe", "mistral3", "lfm2_vl"}
WINDOWED = ["mistral", "qwen2", "gemma3_text", "phi3"]


@pytest.mark.parametrize("name", IN_EITHER_FILE)
def test_a_family_from_safetensors_and_from_gguf(tmp_path, name):
    family, changes = IN_EITHER_FILE[name]
    model = tiny_model(family, **changes)
    expected = reference(model, TOKENS)
    for path in saved(model, tmp_path / "model"), write_gguf(tmp_path / "model.gguf", model):
        np.testing.assert_allclose(logits_of(native(path), TOKENS), expected, atol=3e-4)
        assert error(logits_of(native(path, "q8"), TOKENS), expected) < 0.1


@pytest.mark.parametrize("family", WINDOWED)
@pytest.mark.parametrize("window", [1, 6, 70])
def test_windows_slide_inside_trees(tmp_path, family, window):
    model, rng = tiny_model(family, sliding_window=window), random.Random(window)
    backend = native(saved(model, tmp_path / "model"))
    np.testing.assert_allclose(logits_of(backend, TOKENS), reference(model, TOKENS), atol=3e-4)
    cache, kept = backend.open(), []
    while len(kept) < 140:
        guesses = rng.choices(range(261), k=24)
        parents = [-1] + [rng.randrange(max(0, node - 3), node) for node in range(1, 24)]
        logits, paths = np.array(backend.forward(Pass([Feed(cache, guesses, parents, 24)])).logits), [[0]]
        for node in range(1, 24):
            paths.append([*paths[parents[node]], node])
        for node in rng.sample(range(24), 4):
            alone = logits_of(backend, kept + [guesses[at] for at in paths[node]])
            np.testing.assert_array_equal(logits[node], alone[-1])
        backend.commit(cache, paths[-1])
        kept += [guesses[at] for at in paths[-1]]


def test_the_text_model_of_a_gemma_that_also_sees(tmp_path):
    eyes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.Gemma3Config(text_config=tiny_model("gemma3_text").config, vision_config=eyes)
    model = transformers.Gemma3ForConditionalGeneration(config).eval()
    found = logits_of(native(saved(model, tmp_path / "model")), TOKENS)
    np.testing.assert_allclose(found, reference(model, TOKENS), atol=3e-4)


@pytest.mark.parametrize("family", sorted(BY_MODEL_TYPE.keys() - NESTING))
def test_what_a_config_leaves_out_is_as_in_transformers(family):
    sizes = {"vocab_size": 99, "hidden_size": 128, "intermediate_size": 64, "num_hidden_layers": 30}
    sizes |= {"num_attention_heads": 64, "use_sliding_window": True}
    if family == "granitemoehybrid":  # which has no attention unless it says so
        sizes |= {"layer_types": ["mamba", "attention"] * 15, "mamba_n_heads": 16}
    whole = transformers.AutoConfig.for_model(family, **sizes).to_dict()
    assert parse_config({"model_type": family, **sizes}) == parse_config(whole)


def test_gemmas_older_config_gives_the_same_model(tmp_path):
    model = tiny_model("gemma3_text", **GEMMA, rope_scaling={"rope_type": "linear", "factor": 8.0})
    folder = saved(model, tmp_path / "model")
    older = {"rope_theta": 1e6, "rope_local_base_freq": 1e4, "rope_scaling": {"rope_type": "linear", "factor": 8.0}}
    edit_json(folder / "config.json", rope_parameters=None, layer_types=None, sliding_window_pattern=6, **older)
    np.testing.assert_allclose(logits_of(native(folder), TOKENS), reference(model, TOKENS), atol=3e-4)


@pytest.mark.parametrize("family", ["smollm3", "ministral3"])
def test_other_positions_have_a_chains_bits_in_batched_trees(tmp_path, family):
    path = write_gguf(tmp_path / "model.gguf", tiny_model(family, **WIDE, head_dim=64), mixed)
    assert_trees_equal_chains(native(path, threads=3), TOKENS[:35], native(path, threads=1))


def test_the_text_model_of_a_ministral_that_also_sees(tmp_path):
    eyes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.Mistral3Config(text_config=tiny_model("ministral3").config, vision_config=eyes)
    model = transformers.Mistral3ForConditionalGeneration(config).eval()
    found = logits_of(native(saved(model, tmp_path / "model")), TOKENS)
    np.testing.assert_allclose(found, reference(model, TOKENS), atol=3e-4)


@pytest.mark.parametrize("kind", FLOATS + REPACKED)
def test_a_gguf_type_keeps_its_values(tmp_path, kind):
    model = tiny_model(**WIDE)
    backend = native(write_gguf(tmp_path / "model.gguf", model, kind))
    rows = np.empty((261, 256), np.float32)
    backend.cpu.unpack(backend.weights.matrix("head"), list(range(261)), rows)
    # A minimum is added in another order, which moves the last bit of a float.
    has_minimum = gguf.GGMLQuantizationType[kind].name in ("Q4_1", "Q5_1")
    np.testing.assert_allclose(rows, model.lm_head.weight.detach(), rtol=0, atol=3e-8 * has_minimum)
    assert error(logits_of(backend, TOKENS), reference(model, TOKENS)) < (1e-5 if kind in FLOATS else 0.03)


@pytest.mark.parametrize("kind", ["IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S", "TQ1_0", "TQ2_0"])
def test_a_type_without_kernels_is_widened_beside_those_with(tmp_path, kind):
    model = tiny_model(**WIDE)
    widened = ("attn_k", "attn_v", "ffn_up", "0.ffn_gate", "output")
    backend = native(
        write_gguf(tmp_path / "model.gguf", model, lambda name: kind if name.endswith(widened) else "Q8_0")
    )
    rows = np.empty((261, 256), np.float32)
    backend.cpu.unpack(backend.weights.matrix("head"), list(range(261)), rows)
    assert error(rows, model.lm_head.weight.detach().numpy()) < 0.01
    expected, all_rounded = reference(model, TOKENS), logits_of(native(saved(model, tmp_path / "model"), "q8"), TOKENS)
    assert error(logits_of(backend, TOKENS), expected) < error(all_rounded, expected)


def test_every_type_that_the_package_decodes_is_read():
    assert {kind.name for kind in gguf.quants._type_traits} <= {*FLOATS, *QUANTISED}


@pytest.mark.parametrize(
    "options",
    [
        {"truncate": False, "beta_fast": 8, "beta_slow": 2},
        {"attention_factor": 1.5},
        {"mscale": 2, "mscale_all_dim": 1},
    ],
    ids=str,
)
def test_yarns_options(tmp_path, options):
    model = tiny_model("qwen3", rope_scaling=YARN | options, max_position_embeddings=80)
    backend = native(saved(model, tmp_path / "model"))
    np.testing.assert_allclose(logits_of(backend, TOKENS), reference(model, TOKENS), atol=3e-4)
    assert backend.max_context == 320


@pytest.mark.parametrize("family", ["llama", "phi3", "gemma3_text", "smollm3", "ministral3"])
def test_a_mix_of_types_is_the_same_on_any_kernels_threads_and_chunks(tmp_path, monkeypatch, family):
    model = tiny_model(family, **WIDE, **GEMMA | {"head_dim": 64, "query_pre_attn_scalar": 64})
    path = write_gguf(tmp_path / "model.gguf", model, mixed)
    expected = logits_of(native(path), TOKENS)
    assert error(expected, reference(model, TOKENS)) < 0.06
    for threads, isa in enumerate(_native.instruction_sets(), 1):
        monkeypatch.setenv("FORERUN_ISA", isa)
        backend, start = native(path, threads=threads), 0
        cache = backend.open()
        for count in range(1, 15):
            logits = backend.forward(Pass([chain(cache, TOKENS[start : start + count])])).logits
            np.testing.assert_array_equal(logits, expected[start : start + count])
            backend.commit(cache, list(range(count)))
            start += count
