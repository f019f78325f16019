"""Every design of heads, on every back end, ranks as it does in training."""

import random
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from support.fakes import new_request
from support.families import HYBRIDS, native, saved, tiny_model
from support.gguf_models import write_gguf
from support.heads import (
    DESIGNS,
    SPRIG,
    assert_ranks,
    follow,
    label,
    logits_in_training,
    network_of,
    probabilities_in_training,
    random_heads,
    save_heads,
    states_of,
)
from support.models import load
from support.mtp import WithMtp

from forerun.checkpoint.safetensors_file import read_safetensors
from forerun.checkpoint.source_file import SourceFile
from forerun.core.protocols import Feed
from forerun.drafting.network import Query
from forerun.drafting.networks.head import HeadNetwork
from forerun.heads.design import Design
from forerun.heads.module import HeadModule
from forerun.heads.spec import HeadWeights

BACKENDS = {"native": {"quant": "none", "threads": 2}, "torch": {"backend": "torch", "device": "cpu"}}
# Parents among the nodes so far, and each new node's path.
ROUNDS = [([-1], [[]]), ([0, 0], [[5], [9]]), ([2, 1, 2], [[9, 3], [5, 8], [9, 260]]), ([4], [[5, 8, 1]])]


def loaded(model, tmp_path, design, size=261, **settings):
    model = load(model, **settings or BACKENDS["native"])
    objective = random_heads(model.checkpoint, design, size)
    return model.backend, objective, save_heads(tmp_path / "heads", model.checkpoint, objective)


def request_of(length, seed=0, **options):
    return new_request(random.Random(seed).choices(range(256), k=length), **options)


def rank_root(backend, network, request):
    follow(backend, network, request, backend.open())
    [tokens], [probabilities] = network.rank([Query(request, [-1], request.tokens[-1:])])
    return tokens, probabilities


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("design", DESIGNS, ids=label)
def test_each_node_of_a_batch_gets_the_ranking_for_its_path(tiny, tmp_path, design, backend):
    backend, objective, heads = loaded(tiny, tmp_path, design, **BACKENDS[backend])
    network, requests = network_of(backend, heads), [request_of(90), request_of(2, 1)]
    caches = [backend.open() for _ in requests]
    for step in range(3):
        for request, cache in zip(requests, caches, strict=True):
            follow(backend, network, request, cache)
        if network.unread(requests[0]):
            network.catch_up(requests[0])
        assert network.unread(requests[0]) == 0
        for parents, paths in ROUNDS[: network.levels or None]:
            top = network.rank([Query(one, parents, [(one.tokens + path)[-1] for path in paths]) for one in requests])
            expected = [
                probabilities_in_training(objective, backend, one.tokens, path) for one in requests for path in paths
            ]
            for tokens, probabilities, wanted in zip(*top, expected, strict=True):
                assert_ranks(tokens, probabilities, wanted)
        for request in requests:
            request.tokens += [9, 3, 1][: step + 1]


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("design", [SPRIG, Design("clover")], ids=label)
def test_they_rank_their_own_tokens_and_those_that_the_tenant_has_lately_used(
    tiny, tmp_path, design, backend, monkeypatch
):
    monkeypatch.setattr("forerun.backends.native.head._RECENT_BESIDE_TRAINED", 32)
    monkeypatch.setattr("forerun.backends.pytorch.head._RECENT_TOKENS", 32)
    backend, objective, heads = loaded(tiny, tmp_path, design, 20, **BACKENDS[backend])
    network, own = network_of(backend, heads), objective.vocabulary.tolist()
    others = [token for token in range(261) if token not in own]
    for tenant, text, recent in [
        ("ann", own, []),
        ("ann", own + others[:20] * 2, others[:20]),
        ("bob", own + others[100:103], others[100:103]),
        ("ann", others[10:50], others[18:50]),
        ("ann", others[:2], others[20:50] + others[:2]),
    ]:
        tokens, probabilities = rank_root(backend, network, new_request(text, tenant=tenant))
        expected = np.zeros(261)
        expected[own + recent] = logits_in_training(objective, backend, text)[own + recent].softmax(0)
        assert_ranks(tokens, probabilities, expected, 2e-3)


@pytest.mark.parametrize("family", ["qwen3", "gemma3_text", "phi3"])
@pytest.mark.parametrize("write", [saved, lambda model, path: write_gguf(path, model)], ids=["safetensors", "GGUF"])
def test_heads_on_other_families(tmp_path, family, write):
    model = tiny_model(family, partial_rotary_factor=0.5) if family == "phi3" else tiny_model(family)
    backend, objective, heads = loaded(write(model, tmp_path / "model"), tmp_path, Design("clover2"))
    top = rank_root(backend, network_of(backend, heads), request := request_of(40))
    assert_ranks(*top, probabilities_in_training(objective, backend, request.tokens))


@pytest.mark.parametrize("design", [SPRIG, Design("clover2")], ids=label)
@pytest.mark.parametrize("quant", ["q8", "q4"])
def test_quantised_heads_stay_close(tiny, tmp_path, design, quant):
    backend, objective, heads = loaded(tiny, tmp_path, design, quant=quant)
    network, requests = network_of(backend, heads), [request_of(length, 2) for length in range(2, 101)]
    tokens = np.array([rank_root(backend, network, request)[0] for request in requests])
    best = np.array([logits_in_training(objective, backend, request.tokens).argmax() for request in requests])
    assert (tokens[:, 0] == best).mean() > 0.5
    assert (tokens == best[:, None]).any(1).mean() > 0.95


def test_the_spec_of_an_mtp_layer_is_the_same_head_in_pytorch(tiny, tmp_path):
    """The families that have such a layer give PyTorch no states, so it is put on a plain model here."""
    source = WithMtp(next(iter(HYBRIDS))).saved(tmp_path / "hybrid")
    backends = [load(tiny, **settings).backend for settings in BACKENDS.values()]
    spec = replace(native(source).mtp.spec, block=backends[0].identity.config.block(1), model_width=72, state_part=72)
    save_file(
        {name: torch.randn_like(weight) / weight.dim() ** 3 for name, weight in HeadModule(spec).weights().items()},
        tmp_path / "mtp",
    )
    weights = HeadWeights(spec, read_safetensors([SourceFile(tmp_path / "mtp")]), np.arange(261, dtype=np.int32), None)
    results = []
    for backend in backends:
        network, request = HeadNetwork(backend.load_head(weights, False)), request_of(30)
        follow(backend, network, request, backend.open())
        queries = [
            Query(request, parents, [(request.tokens + path)[-1] for path in paths]) for parents, paths in ROUNDS
        ]
        results.append(np.concatenate([network.rank([query]).probabilities for query in queries]))
    np.testing.assert_allclose(*results, rtol=5e-3)


def test_a_callers_mistakes_are_errors(tiny, tmp_path):
    backend, _, heads = loaded(tiny, tmp_path, Design("clover"))
    head, states = backend.load_head(heads.weights_for(backend.identity), False), states_of(backend, [1, 2])
    for level, feed, cause in [
        (0, Feed.chain(head.open(), [1], 1), "one state"),
        (0, Feed.chain(backend.open(), [1, 2], 1), "another model"),
        (0, Feed.chain(head.open(), [1, 261], 1), "outside the vocabulary"),
        (0, Feed.chain(head.open(), [1, 2], 2), "do not fit the output nodes"),
        (3, Feed.chain(head.open(), [1, 2], 1), "no further head"),
    ]:
        with pytest.raises(ValueError, match=cause):
            head.forward(level, [feed], states, [head.shortlist()])
