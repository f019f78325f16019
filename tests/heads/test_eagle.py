"""Published EAGLE-3 heads."""

import random

import pytest
from safetensors.torch import load_file, save_file
from support.eagle import LAYOUTS, Eagle
from support.fakes import new_request
from support.families import saved, tiny_model
from support.heads import assert_ranks_paths, network_of
from support.models import edit_json, load

from forerun import LLM, ModelError
from forerun.heads.files import read_heads


@pytest.fixture(scope="module")
def target():
    return tiny_model(num_hidden_layers=6)


@pytest.fixture(scope="module")
def folder(target, tmp_path_factory):
    return saved(target, tmp_path_factory.mktemp("target") / "model")


@pytest.mark.parametrize(
    "settings", [{"quant": "none"}, {"backend": "torch", "device": "cpu"}], ids=["native", "torch"]
)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_node_gets_the_heads_ranking_for_its_path(target, folder, tmp_path, layout, settings):
    eagle, backend, rng = Eagle(target, **LAYOUTS[layout]), load(folder, **settings).backend, random.Random(0)
    network = network_of(backend, read_heads(eagle.saved(tmp_path / "heads")))
    assert_ranks_paths(backend, network, new_request(rng.choices(range(261), k=40)), eagle.probabilities)


@pytest.mark.parametrize("layout", ["authors", "speculators", "own layers", "ids of outputs"])
def test_a_gguf_file_ranks_alike(target, folder, tmp_path, layout):
    eagle, backend = Eagle(target, **LAYOUTS[layout]), load(folder, "none").backend
    network = network_of(backend, read_heads(eagle.gguf(tmp_path / "eagle3.gguf")))
    assert_ranks_paths(backend, network, new_request(list(range(40))), eagle.probabilities)


@pytest.mark.parametrize("options", [{}, {"temperature": 0.5, "seed": 1}], ids=["greedy", "seeded"])
def test_they_change_no_token_and_can_be_recorded_beside(target, folder, tmp_path, home, options):
    heads, prompts = Eagle(target, **LAYOUTS["speculators"]).saved(tmp_path / "heads"), ["a", "Once upon a time, " * 8]
    expected = [output.token_ids for output in LLM(folder, drafter="none").generate_batch(prompts, 30, **options)]
    for drafter, nodes in ("auto", None), ("auto", 12), ("eagle3", 6):
        with LLM(folder, drafter=drafter, tree_nodes=nodes, heads=heads, record=True) as llm:
            for _ in range(2):  # the second time from the cache
                outputs = llm.generate_batch(prompts, 30, **options)
                assert [output.token_ids for output in outputs] == expected
    assert outputs[0].stats.drafted_tokens > 100


def _edit_weights(folder, **changes):
    tensors = load_file(folder / "model.safetensors")
    save_file(tensors | {name: change(tensors) for name, change in changes.items()}, folder / "model.safetensors")


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda heads: edit_json(heads / "config.json", hidden_size=128), "width 128"),
        (lambda heads: edit_json(heads / "config.json", vocab_size=50_000), "50000 tokens"),
        (lambda heads: edit_json(heads / "config.json", num_hidden_layers=2), "one layer"),
        (lambda heads: edit_json(heads / "config.json", eagle_aux_hidden_state_layer_ids=[2, 3, 9]), "has 6"),
        (lambda heads: edit_json(heads / "config.json", fc_norm=True), "fc_norm.0"),
        (lambda heads: edit_json(heads / "config.json", parallel_drafting=True), "parallel_drafting"),
        (lambda heads: (heads / "model.safetensors").rename(heads / "pytorch_model.bin"), "pickle"),
        (lambda heads: _edit_weights(heads, d2t=lambda tensors: tensors["d2t"] + 999), "d2t"),
        (lambda heads: _edit_weights(heads, d2t=lambda tensors: tensors["d2t"][:50].clone()), "lm_head"),
        (lambda heads: _edit_weights(heads, more=lambda tensors: tensors["norm.weight"].clone()), "tensor more"),
    ],
)
def test_heads_that_do_not_fit_are_refused(target, folder, tmp_path, damage, cause):
    damage(heads := Eagle(target).saved(tmp_path / "heads"))
    with pytest.raises(ModelError, match=cause):
        LLM(folder, heads=heads)
