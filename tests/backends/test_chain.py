"""Models that take no tree run through PyTorch on their own caches."""

import pytest
import torch
from support.families import saved, tiny_model
from support.models import load

from forerun import LLM, ModelError
from forerun.backends.pytorch import paths
from forerun.core.protocols import Feed, Pass
from forerun.core.tree import Tree

_MAMBA2 = {"mamba_n_heads": 6, "mamba_d_head": 16, "mamba_d_state": 8, "mamba_chunk_size": 8}
# A family's changes to the tiny shape, and what its summary must say.
FAMILIES = {
    "mamba": ({}, "drafts are chains"),
    "bamba": (_MAMBA2 | {"attn_layer_indices": [1]}, "drafts are chains"),
    "bloom": ({}, "drafts are chains"),
    "rwkv": ({}, "allows no drafting"),
    "recurrent_gemma": ({"num_hidden_layers": 3}, "with no cache"),
}
PROMPTS = ["abc abc abc abc abc abc abc abc ab", "x"]


def greedy(model, tokens, count):
    with torch.no_grad():
        for _ in range(count):
            tokens = [*tokens, int(model(torch.tensor([tokens])).logits[0, -1].argmax())]
    return tokens[-count:]


@pytest.mark.filterwarnings("ignore:nothing is drafted")
@pytest.mark.parametrize("family", FAMILIES)
def test_it_gives_the_models_own_tokens_and_drafts_if_its_cache_can_rewind(tmp_path, family):
    changes, summary = FAMILIES[family]
    folder = saved(model := tiny_model(family, **changes), tmp_path / "model")
    loaded, llm = load(folder), LLM(folder, tree_nodes=6)
    assert summary in loaded.backend.summary
    expected = [greedy(model, loaded.encode(prompt), 20) for prompt in PROMPTS]
    first, again = (llm.generate_batch(PROMPTS, 20, ignore_eos=True) for _ in "ab")
    assert [output.token_ids for output in first] == [output.token_ids for output in again] == expected
    assert (again[0].stats.steps < 15) == loaded.backend.verifies
    assert again[0].stats.cached_tokens > 20


def test_a_dropped_pass_leaves_no_trace_and_a_tree_is_refused():
    backend = paths.chain_backend_for(model := tiny_model("mamba"))
    backend.forward(Pass([Feed.chain(cache := backend.open(), [1, 2, 3], 1)]))
    backend.commit(cache, [0, 1])
    backend.forward(Pass([Feed.chain(cache, [9, 9], 2)]))
    with pytest.raises(ValueError, match="not trees"):
        backend.forward(Pass([Feed(cache, [4, 5, 6], [-1, 0, 0], 3)]))
    with torch.no_grad():
        expected = model(torch.tensor([[1, 2, 4]])).logits[0, -1].numpy()
    assert backend.forward(Pass([Feed.chain(cache, [4], 1)])).logits[0] == pytest.approx(expected, abs=1e-4)


def test_such_a_model_is_no_draft_model(tmp_path):
    folder = saved(tiny_model("mamba"), tmp_path / "model")
    with pytest.raises(ModelError, match="cannot run a tree"):
        LLM(folder, draft_model=folder)


def test_the_likeliest_chain_follows_each_first_child():
    tree = Tree([1, 2, 3, 4, 5], [-1, 0, 0, 2, 1], [1, 0.5, 0.4, 0.3, 0.2], [0, 1, 1, 1, 2])
    assert tree.likeliest_chain() == Tree([1, 2, 5], [-1, 0, 1], [1, 0.5, 0.2], [0, 1, 2])
