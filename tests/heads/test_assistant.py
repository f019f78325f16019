"""Gemma 4's assistant, against transformers' own."""

import random

import pytest
from support.assistant import Assistant, gemma4
from support.fakes import new_request
from support.families import native, saved, tiny_model
from support.heads import assert_ranks_paths, network_of

from forerun import LLM, ModelError
from forerun.heads.files import read_heads


@pytest.mark.parametrize("length", [3, 70, 129])
@pytest.mark.parametrize("layout", ["folder", "clusters", "gguf", "no shared layers"])
def test_each_node_gets_the_assistants_ranking_for_its_path(tmp_path, layout, length):
    target = gemma4(num_kv_shared_layers=0) if layout == "no shared layers" else gemma4()
    assistant, backend = Assistant(target, clusters=layout == "clusters"), native(saved(target, tmp_path / "model"))
    files = assistant.gguf(tmp_path / "a.gguf") if layout == "gguf" else assistant.saved(tmp_path / "assistant")
    request = new_request(random.Random(0).choices(range(261), k=length))
    assert_ranks_paths(backend, network_of(backend, read_heads(files)), request, assistant.probabilities)


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        (lambda: tiny_model("qwen3"), "another family"),
        (lambda: gemma4(hidden_size=64), "width 48"),
        (lambda: gemma4(num_key_value_heads=1), "2 key heads of width .* has 1"),
        (lambda: gemma4(global_head_dim=16), "width 32 .* has 2 of width 16"),
    ],
)
def test_it_refuses_another_model_with_the_reason(tmp_path, model, cause):
    with pytest.raises(ModelError, match=cause):
        LLM(saved(model(), tmp_path / "model"), heads=Assistant(gemma4()).saved(tmp_path / "assistant"))


def test_clusters_must_hold_each_token_once(tmp_path):
    assistant = Assistant(target := gemma4(), clusters=True)
    assistant.model.masked_embedding.token_ordering[0] = 1000
    with pytest.raises(ModelError, match="token_ordering"):
        LLM(saved(target, tmp_path / "model"), draft_model=assistant.saved(tmp_path / "assistant"))
