"""Mixtures of experts: their layouts in files, their bits in any pass, and what a pass reads."""

import json
import random

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from support.families import error, native, reference, saved, tiny_model
from support.gguf_models import WIDE, mixed, write_gguf
from support.models import chain, edit_json, logits_of

from forerun import LLM, _native
from forerun.core.protocols import Feed, Pass
from forerun.errors import ModelError

TOKENS = random.Random(0).choices(range(261), k=90)
SPARSE = ["granitemoe", "qwen3_moe"]
WIDE_EXPERTS = {"moe_intermediate_size": 256, "head_dim": 64}
VARIANTS = {
    "weights that do not add up to 1": ("qwen3_moe", {"norm_topk_prob": False}),
    "a dense first layer": ("qwen3_moe", {"mlp_only_layers": [0]}),
    "every other layer dense": ("qwen3_moe", {"decoder_sparse_step": 2, "num_hidden_layers": 4}),
    "only dense layers": ("qwen3_moe", {"mlp_only_layers": [0, 1]}),
    "Qwen3-30B-A3B's routing": ("qwen3_moe", {"num_local_experts": 128, "num_experts_per_tok": 8}),
    "sizes that fill no panel": ("granitemoe", {"hidden_size": 56, "intermediate_size": 40}),
    "one expert used": ("granitemoe", {"num_experts_per_tok": 1}),
    "all experts used": ("granitemoe", {"num_local_experts": 16, "num_experts_per_tok": 16}),
}


@pytest.mark.parametrize("family", SPARSE)
def test_a_family_from_safetensors_and_from_gguf(tmp_path, family):
    model = tiny_model(family)
    for path in saved(model, tmp_path / "model"), write_gguf(tmp_path / "model.gguf", model):
        np.testing.assert_allclose(logits_of(native(path), TOKENS), reference(model, TOKENS), atol=3e-4)


@pytest.mark.parametrize("quant", ["q8", "q4"])
def test_experts_are_rounded_as_finely_as_a_plain_mlp(tmp_path, quant):
    # With all experts in use, since rounding may tip a close choice, which changes a random model's logits by far more.
    models = (
        tiny_model("qwen3", **WIDE, head_dim=64),
        tiny_model("qwen3_moe", **WIDE, **WIDE_EXPERTS, num_experts_per_tok=6),
    )
    plain, sparse = (
        error(
            logits_of(native(saved(model, tmp_path / model.config.model_type), quant), TOKENS), reference(model, TOKENS)
        )
        for model in models
    )
    assert sparse < plain


def test_experts_in_a_mix_of_gguf_types_keep_their_values(tmp_path):
    model = tiny_model("qwen3_moe", **WIDE, **WIDE_EXPERTS, num_experts_per_tok=6)
    backend = native(write_gguf(tmp_path / "model.gguf", model, mixed))
    assert error(logits_of(backend, TOKENS), reference(model, TOKENS)) < 0.06


@pytest.mark.parametrize("name", VARIANTS)
def test_a_variant_is_as_in_transformers(tmp_path, name):
    family, changes = VARIANTS[name]
    model = tiny_model(family, **changes)
    folder = saved(model, tmp_path / "model")
    np.testing.assert_allclose(logits_of(native(folder), TOKENS), reference(model, TOKENS), atol=3e-4)


@pytest.mark.parametrize("family", SPARSE)
def test_experts_saved_as_transformers_holds_them(tmp_path, family):
    model = tiny_model(family)
    folder = saved(model, tmp_path / "model")
    assert load_file(folder / "model.safetensors").keys() != model.state_dict().keys()
    save_file(model.state_dict(), folder / "model.safetensors", {"format": "pt"})
    np.testing.assert_allclose(logits_of(native(folder), TOKENS), reference(model, TOKENS), atol=3e-4)


def test_the_released_name_for_the_count_of_experts(tmp_path):
    model = tiny_model("qwen3_moe")
    folder = saved(model, tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    config.pop("num_local_experts", None)
    (folder / "config.json").write_text(json.dumps(config | {"num_experts": 6}))
    np.testing.assert_allclose(logits_of(native(folder), TOKENS), reference(model, TOKENS), atol=3e-4)


@pytest.fixture(params=["a mix of GGUF types", "q8", "q4"])
def quantised(request, tmp_path):
    """A path and its quant."""
    model = tiny_model("qwen3_moe", **WIDE, **WIDE_EXPERTS)
    if request.param in ("q8", "q4"):
        return saved(model, tmp_path / "model"), request.param
    return write_gguf(tmp_path / "model.gguf", model, mixed), "none"


def test_the_bits_are_the_same_on_any_kernels_threads_and_chunks(quantised, monkeypatch):
    expected = logits_of(native(*quantised), TOKENS)
    for threads, isa in enumerate(_native.instruction_sets(), 1):
        monkeypatch.setenv("FORERUN_ISA", isa)
        backend, start = native(*quantised, threads=threads), 0
        cache = backend.open()
        for count in range(1, 13):
            logits = backend.forward(Pass([chain(cache, TOKENS[start : start + count])])).logits
            np.testing.assert_array_equal(logits, expected[start : start + count])
            backend.commit(cache, list(range(count)))
            start += count


def test_a_node_of_any_batch_of_trees_has_its_chains_bits(quantised):
    backend, rng = native(*quantised), random.Random(1)
    prefix = backend.open()
    backend.forward(Pass([chain(prefix, TOKENS)]))
    backend.commit(prefix, list(range(len(TOKENS))))
    feeds, texts = [], []
    for kept, size in (70, 9), (64, 1), (3, 20):
        tokens = rng.choices(range(261), k=size)
        parents, paths = [-1, *(rng.randrange(node) for node in range(1, size))], []
        for token, parent in zip(tokens, parents, strict=True):
            paths.append([*(paths[parent] if parent >= 0 else TOKENS[:kept]), token])
        feeds.append(Feed(backend.fork(prefix, kept), tokens, parents, size))
        texts += paths
    for logits, text in zip(np.array(backend.forward(Pass(feeds)).logits), texts, strict=True):
        np.testing.assert_array_equal(logits, logits_of(backend, text)[-1])


@pytest.mark.parametrize("sampling", [{}, {"temperature": 0.9, "seed": 3}])
def test_drafting_changes_no_token(tmp_path, sampling):
    folder = saved(tiny_model("granitemoe"), tmp_path / "model")
    plain, drafted = (
        LLM(folder, backend="native", **options).generate("ab ab ab", max_tokens=80, ignore_eos=True, **sampling)
        for options in ({"drafter": "none"}, {"tree_nodes": 8})
    )
    assert drafted.token_ids == plain.token_ids
    assert drafted.stats.steps < plain.stats.steps


def test_more_rows_read_more_experts_up_to_all(tmp_path, tiny):
    backend = native(saved(tiny_model("qwen3_moe", num_local_experts=32), tmp_path / "model"))
    read = [backend.weights_read(rows) for rows in range(1, 9)]
    assert read[0] == 1
    assert all(np.diff(read) > 0)
    assert all(np.diff(read, 2) < 0)
    assert backend.bytes_read(10_000) == pytest.approx(len(backend.weights.bytes), rel=0.1)
    assert native(tiny).weights_read(8) == 1


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"num_experts_per_tok": 7}, "uses 7 of 6 experts"),
        ({"num_local_experts": 64, "num_experts_per_tok": 17}, "uses 17 of 64 experts"),
        ({"num_local_experts": 40_000}, "80000 experts in all"),
        ({"num_local_experts": 5}, "input_linear.* implies 5 matrices"),
    ],
)
def test_a_config_that_does_not_fit_is_refused(tmp_path, changes, message):
    folder = saved(tiny_model("granitemoe"), tmp_path / "model")
    edit_json(folder / "config.json", **changes)
    with pytest.raises(ModelError, match=message):
        native(folder)


@pytest.mark.parametrize(
    ("change", "message"), [(torch.Tensor.half, "in one type"), (lambda weight: weight / 0, "experts.4.up_proj")]
)
def test_one_odd_expert_is_refused(tmp_path, change, message):
    file = saved(tiny_model("qwen3_moe"), tmp_path / "model") / "model.safetensors"
    tensors, name = load_file(file), "model.layers.1.mlp.experts.4.up_proj.weight"
    save_file({key: weight.clone() for key, weight in tensors.items()} | {name: change(tensors[name])}, file)
    with pytest.raises(ModelError, match=message):
        native(file.parent)


@pytest.mark.parametrize("key", ["moe_every_n_layers", "expert_group_count"])
def test_kinds_of_experts_that_are_not_implemented_are_refused(tmp_path, key):
    path = write_gguf(tmp_path / "model.gguf", tiny_model("granitemoe"), header={f"granitemoe.{key}": 2})
    with pytest.raises(ModelError, match=f"{key} is not supported"):
        native(path)
