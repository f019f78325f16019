"""DFlash, DSpark and DFlash2: their arithmetic, and their files."""

import random

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from support.assistant import gemma4
from support.blocks import LAYOUTS, Block
from support.fakes import new_request
from support.families import HYBRIDS, native, saved, tiny_model
from support.gguf_models import write_gguf
from support.heads import assert_ranks_paths, follow, network_of
from support.models import edit_json

from forerun import LLM, ModelError
from forerun.drafting.network import Query
from forerun.heads.files import read_heads

_AS_GGUF = ["DFlash", "DFlash with windows", "DFlash with biases", "DSpark", "DSpark of speculators", "DFlash2"]


@pytest.fixture(scope="module")
def target():
    return tiny_model("qwen3", num_hidden_layers=4, hidden_size=64)


@pytest.fixture(scope="module")
def folder(target, tmp_path_factory):
    return saved(target, tmp_path_factory.mktemp("target") / "model")


def _assert_ranks(block, model, files, length=40):
    backend, rng = native(model), random.Random(0)
    network, request = network_of(backend, read_heads(files)), new_request(rng.choices(range(261), k=length))
    assert network.depth == block.slots
    assert_ranks_paths(backend, network, request, block.probabilities, deepest=block.slots)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_node_gets_the_ranking_for_its_depth_and_token(target, folder, tmp_path, layout):
    if LAYOUTS[layout].get("gemma"):
        folder = saved(target := gemma4(), tmp_path / "model")
    block = Block(target, **LAYOUTS[layout])
    _assert_ranks(block, folder, block.saved(tmp_path / "drafter"))
    assert read_heads(tmp_path / "drafter").architecture == block.kind


@pytest.mark.parametrize("layout", _AS_GGUF)
def test_a_gguf_file_ranks_alike(target, folder, tmp_path, layout):
    block = Block(target, **LAYOUTS[layout])
    _assert_ranks(block, folder, block.gguf(tmp_path / "drafter.gguf"))


@pytest.mark.parametrize("layout", ["DFlash with windows", "DFlash with two-way windows"])
def test_windows_hold_over_several_pages(target, folder, tmp_path, layout):
    block = Block(target, **LAYOUTS[layout])
    _assert_ranks(block, folder, block.saved(tmp_path / "drafter"), length=138)


@pytest.mark.parametrize("family", [*HYBRIDS, "qwen3_moe", "gpt_oss", "gemma4_text"])
def test_they_read_any_kind_of_model(tmp_path, family):
    """Gemma 4's last layers store nothing, so a prompt's pass could skip the very layers that are tapped."""
    target = tiny_model(family)
    block = Block(target, "dspark", "deepspec", outputs=(0, target.config.num_hidden_layers - 2))
    _assert_ranks(block, saved(target, tmp_path / "model"), block.saved(tmp_path / "drafter"))


def test_a_fork_ranks_as_the_text_itself_does(target, folder, tmp_path):
    """Even one from far behind the drafter's windows."""
    block, backend, rng = Block(target, **LAYOUTS["DFlash with windows"]), native(folder), random.Random(0)
    network = network_of(backend, read_heads(block.saved(tmp_path / "drafter")))
    first, cache = new_request(rng.choices(range(261), k=300)), backend.open()
    follow(backend, network, first, cache)
    second = new_request([*first.tokens[:20], 7, 8])
    network.resume(second, network.snapshot(first), 19)
    assert_ranks_paths(backend, network, second, block.probabilities, backend.fork(cache, 19))


@pytest.mark.parametrize("layout", ["DFlash", "DSpark", "DFlash2"])
def test_tokens_past_the_common_ones_are_ranked_once_the_tenant_has_used_them(
    target, folder, tmp_path, monkeypatch, layout
):
    monkeypatch.setattr("forerun.backends.native.block.common_tokens", lambda *_: 100)
    block, backend = Block(target, **LAYOUTS[layout]), native(folder)
    network = network_of(backend, read_heads(block.saved(tmp_path / "drafter")))
    requests = [new_request(list(range(261))), new_request(list(range(90, 105)), tenant="other")]
    for request in requests:
        follow(backend, network, request, backend.open())
    top = network.rank([Query(request, [-1], request.tokens[-1:]) for request in requests])
    wanted = block.probabilities(requests[0].tokens, [])
    np.testing.assert_allclose(top.probabilities[0], wanted[top.tokens[0]] * (top.probabilities[0] > 0), atol=1e-4)
    assert top.tokens[0].max() >= 105 > top.tokens[1].max()
    assert top.tokens[0, 0] == wanted.argmax()


@pytest.mark.parametrize(
    "types",
    ["F16", "Q8_0", "Q4_0", lambda name: "Q5_0" if "attn_v" in name else "F16"],
    ids=["F16", "Q8_0", "Q4_0", "mixed"],
)
def test_beside_a_quantised_model_its_layers_run_at_four_bits_and_rank_nearly_alike(target, folder, tmp_path, types):
    block, backend, rng = Block(target, **LAYOUTS["DSpark"]), native(folder, "q8"), random.Random(0)
    network, distances = network_of(backend, read_heads(block.gguf(tmp_path / "drafter.gguf", types))), []
    for _ in range(10):
        follow(backend, network, request := new_request(rng.choices(range(261), k=40)), backend.open())
        [tokens], [probabilities] = network.rank([Query(request, [-1], request.tokens[-1:])])
        texts = request.tokens, [*rng.choices(range(261), k=39), request.tokens[-1]]
        distances.append([np.abs(np.log(probabilities / block.probabilities(one, [])[tokens])).mean() for one in texts])
    own, after_another_text = np.mean(distances, 0)
    assert own < after_another_text / 3
    assert network._drafter._weights.part("0.down").format.name == "q4"


def _edit_weights(folder, **changes):
    tensors = load_file(folder / "model.safetensors") | changes
    save_file({name: values for name, values in tensors.items() if values is not None}, folder / "model.safetensors")


def _edit(**changes):
    return lambda drafter: edit_json(drafter / "config.json", **changes)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (_edit(hidden_size=128), "width 128"),
        (_edit(vocab_size=50_000), "50000 tokens"),
        (_edit(num_target_layers=36), "a model of 36 layers"),
        (_edit(target_layer_ids=[0, 9]), r"layers \[1, 10\], and model has 4"),
        (_edit(target_layer_ids=[0]), "fc.weight has the shape"),
        (_edit(target_layer_ids=None), "target_layer_ids must be a list"),
        (_edit(mask_token_id=None), "mask_token_id must be"),
        (_edit(mask_token_id=261), "mask_token_id must be"),
        (_edit(block_size=1000), "block_size must be"),
        (_edit(markov_head_type="rnn"), "markov_head_type must be 'vanilla'"),
        (_edit(dflash_config={"attention_value_scale": 0.7}), "attention_value_scale"),
        (_edit(layer_types=["sliding_attention"] * 2), "sliding_window must be"),
        (_edit(hidden_act="relu"), "hidden_act"),
        (lambda drafter: (drafter / "mask_embedding.pt").touch(), "pickle"),
        (lambda drafter: (drafter / "model.safetensors").rename(drafter / "pytorch_model.bin"), "pickle"),
        (lambda drafter: _edit_weights(drafter, more=torch.ones(3)), "tensor more"),
        (lambda drafter: _edit_weights(drafter, **{"hidden_norm.weight": None}), "lack the tensor context_norm"),
        (lambda drafter: _edit_weights(drafter, d2t=torch.full((261,), 5)), "d2t"),
    ],
)
def test_one_that_does_not_fit_is_refused_with_the_reason(target, folder, tmp_path, damage, cause):
    damage(drafter := Block(target, **LAYOUTS["DSpark"]).saved(tmp_path / "drafter"))
    with pytest.raises(ModelError, match=cause):
        LLM(folder, heads=drafter)


def test_the_torch_back_end_says_that_it_cannot(target, folder, tmp_path):
    with pytest.raises(ModelError, match="do not run on the torch back end"):
        LLM(folder, heads=Block(target, "dflash").saved(tmp_path / "drafter"), backend="torch", device="cpu")


def test_a_drafter_is_no_model_and_a_model_no_drafter(target, tmp_path, folder):
    with pytest.raises(ModelError, match=r"is a drafter.*--heads"):
        LLM(Block(target, "dflash").gguf(tmp_path / "drafter.gguf"))
    with pytest.raises(ModelError, match="no drafter of a kind"):
        LLM(folder, heads=write_gguf(tmp_path / "model.gguf"))
