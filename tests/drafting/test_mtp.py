"""A model's own MTP layer as a source of `auto`."""

import random

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from support.fakes import new_request
from support.families import HYBRIDS, native
from support.heads import follow
from support.mtp import WithMtp

from forerun import LLM
from forerun.drafting.network import Query
from forerun.drafting.networks.head import HeadNetwork

DENSE = next(iter(HYBRIDS))
PROMPTS = ["x", "Once upon a time, in a land far away, there was"]


def network_of(backend):
    return HeadNetwork(backend.load_head(backend.mtp, False))


@pytest.mark.parametrize("family", HYBRIDS)
@pytest.mark.parametrize("write", [WithMtp.saved, WithMtp.gguf])
def test_each_node_gets_the_layers_ranking_for_its_path(tmp_path, family, write):
    model, rng = WithMtp(family), random.Random(0)
    backend = native(write(model, tmp_path / "model"))
    network = network_of(backend)
    requests = [new_request(rng.choices(range(261), k=length)) for length in (2, 70)]
    caches = [backend.open() for _ in requests]
    for _ in range(3):
        for request, cache in zip(requests, caches, strict=True):
            follow(backend, network, request, cache)
        for parents, paths in ([-1], [[]]), ([0, 0], [[5], [9]]), ([2, 0, 1], [[9, 3], [7], [5, 8]]):
            queries = [Query(one, parents, [(one.tokens + path)[-1] for path in paths]) for one in requests]
            expected = [model.probabilities(one.tokens, path) for one in requests for path in paths]
            for tokens, probabilities, wanted in zip(*network.rank(queries), expected, strict=True):
                np.testing.assert_allclose(probabilities, np.sort(wanted)[::-1][: len(tokens)], atol=1e-3)
                np.testing.assert_allclose(probabilities, wanted[tokens], atol=1e-3)
        for request in requests:
            request.tokens += [9, 3, 1][: rng.randint(1, 3)]


def test_a_reused_prefix_gives_the_same_drafts(tmp_path):
    model, text = WithMtp(DENSE), random.Random(0).choices(range(261), k=40)
    backend = native(model.saved(tmp_path / "model"))
    network, first, second = network_of(backend), new_request(text[:30]), new_request(text)
    follow(backend, network, first, cache := backend.open())
    network.rank([Query(first, [-1], text[29:30])])
    network.resume(second, network.snapshot(first), 29)
    follow(backend, network, second, cache)
    [tokens], [probabilities] = network.rank([Query(second, [-1], text[-1:])])
    np.testing.assert_allclose(probabilities, model.probabilities(text, [])[tokens], atol=1e-3)


def test_it_ranks_common_tokens_and_those_seen_lately(tmp_path, monkeypatch):
    monkeypatch.setattr("forerun.heads.published.mtp.COMMON_TOKENS", 16)
    monkeypatch.setattr("forerun.backends.native.head.RECENT_TOKENS", 2)
    model = WithMtp(DENSE)
    backend = native(model.saved(tmp_path / "model"))
    network, request, cache = network_of(backend), new_request([1]), backend.open()
    for more, others in ([100, 260], [100, 260]), ([2, 40, 70], [40, 70]):
        request.tokens += more
        follow(backend, network, request, cache)
        [tokens], _ = network.rank([Query(request, [-1], request.tokens[-1:])])
        wanted = model.probabilities(request.tokens, [])
        assert tokens.tolist() == sorted([*range(16), *others], key=lambda token: -wanted[token])[: len(tokens)]


@pytest.fixture
def foreseen(tmp_path):
    """A model that mostly looks at its last token, and a layer that does the same."""
    model = WithMtp(DENSE)
    for name, weight in model.model.named_parameters():
        weight.data *= 0.002 if name.endswith(("o_proj.weight", "out_proj.weight", "down_proj.weight")) else 1
    model.model.lm_head.weight.data *= 3
    model.own = {name: 0 * values for name, values in model.own.items()}
    model.own |= {"fc": torch.eye(48, 96), "norm": model.model.model.norm.weight.data.clone()}
    return model.saved(tmp_path / "model")


@pytest.mark.parametrize("options", [{}, {"temperature": 0.7, "seed": 2}], ids=["greedy", "seeded"])
def test_it_drafts_with_nothing_set_and_changes_no_token(foreseen, options):
    def outputs(**settings):
        llm = LLM(foreseen, learn=False, **settings)
        return [output for _ in "ab" for output in llm.generate_batch(PROMPTS, 24, ignore_eos=True, **options)]

    plain, without, drafted = outputs(drafter="none"), outputs(tree_nodes=8, mtp=False), outputs(tree_nodes=8)
    for others in drafted, outputs():
        assert [output.token_ids for output in others] == [output.token_ids for output in plain]
    assert sum(output.stats.steps for output in drafted[:2]) < 0.7 * sum(output.stats.steps for output in without[:2])
    assert drafted[3].stats.cached_tokens > 30


def test_it_drafts_up_to_the_end_of_the_context(foreseen):
    options = {"max_tokens": None, "temperature": 0.7, "seed": 1, "ignore_eos": True}
    drafted = LLM(foreseen, tree_nodes=16).generate("a" * 300, **options).token_ids
    assert drafted == LLM(foreseen, drafter="none").generate("a" * 300, **options).token_ids
    assert len(drafted) == 20


def test_a_model_runs_without_the_layer_that_its_config_names(foreseen, recwarn):
    expected = LLM(foreseen).generate("a", 8).token_ids
    for dropped, warnings in ("mtp.fc.", 1), ("mtp.", 0):
        recwarn.clear()
        tensors = load_file(path := foreseen / "model.safetensors")
        save_file({name: tensors[name].clone() for name in tensors if not name.startswith(dropped)}, path)
        assert LLM(foreseen).generate("a", 8).token_ids == expected
        assert sum("MTP layer does not draft" in str(warning.message) for warning in recwarn) == warnings
