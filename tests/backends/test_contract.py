"""What the engine relies on, on every back end: bit for bit on the native one, and to rounding on the others."""

import random
import sys

import numpy as np
import pytest
import torch
import transformers
from safetensors.numpy import load_file
from support.gguf_models import write_gguf
from support.library import on_llama, rounding
from support.models import chain, load, logits_of

from forerun.core.protocols import Feed, Pass, StateNeeds


@pytest.fixture(
    params=[
        "none",
        "q8",
        "q4",
        "torch",
        pytest.param("tuned", marks=pytest.mark.triton),
        *(pytest.param(f"llama {kind}", marks=pytest.mark.llama) for kind in ("f32", "f16")),
    ]
)
def backend(request, tiny, tmp_path):
    if request.param.startswith("llama"):
        model = transformers.AutoModelForCausalLM.from_pretrained(tiny, dtype=torch.float32)
        return on_llama(write_gguf(tmp_path / "tiny.gguf", model), cache_type=request.param[-3:])
    if request.param not in ("torch", "tuned"):
        return load(tiny, request.param, threads=2, backend="native").backend
    general = load(tiny, backend="torch", device="cpu").backend
    if request.param == "torch":
        return general
    if sys.platform != "linux":
        pytest.skip("Triton is for Linux")
    from forerun.backends.pytorch.tuned import TunedBackend

    return TunedBackend(general.model.to("cuda" if torch.cuda.is_available() else "cpu"))


@pytest.fixture
def reference(backend):
    """The logits of a text in one pass. Triton's interpreter is slow, so the tuned path is held to the general one."""
    if backend.name == "torch":
        from forerun.backends.pytorch.general import GeneralBackend

        backend = GeneralBackend(backend.model)
    return lambda text: logits_of(backend, text)


def is_interpreted(backend):
    return "tuned" in backend.summary and backend.device.type == "cpu"


def assert_same(backend, found, expected):
    np.testing.assert_allclose(found, expected, rtol=0, atol=0 if backend.name == "native" else rounding(backend))


def tokens(count, seed=0):
    return random.Random(seed).choices(range(261), k=count)


def path_to(node, parents):
    return [] if node < 0 else [*path_to(parents[node], parents), node]


@pytest.mark.parametrize("chunk", [1, 5, 7, 64])
def test_chunks_equal_one_pass(backend, reference, chunk):
    text, cache, rows = tokens(chunk + 3 if is_interpreted(backend) else 140), backend.open(), []
    for start in range(0, len(text), chunk):
        feed = chain(cache, text[start : start + chunk])
        rows.append(np.array(backend.forward(Pass([feed])).logits))
        backend.commit(cache, list(range(feed.n_logits)))
    assert_same(backend, np.concatenate(rows), reference(text))


@pytest.mark.parametrize("seed", range(3))
def test_a_node_equals_the_same_token_in_a_chain(backend, reference, seed):
    rng, cache, kept = random.Random(seed), backend.open(), []
    while len(kept) < (4 if is_interpreted(backend) else 70):  # past the first page
        guesses = tokens(rng.choice([1, 4, 9, 40]), rng.random())
        parents = [-1] + [rng.randrange(max(0, node - 4), node) for node in range(1, len(guesses))]
        logits = np.array(backend.forward(Pass([Feed(cache, guesses, parents, len(guesses))])).logits)
        for node in rng.sample(range(len(guesses)), min(3, len(guesses))):
            path = path_to(node, parents)
            assert_same(backend, logits[node], reference(kept + [guesses[at] for at in path])[-1])
        backend.commit(cache, path)
        kept += [guesses[at] for at in path]
        assert cache.length == len(kept)


def test_a_batch_equals_its_members_alone(backend, reference):
    long = 66 if is_interpreted(backend) else 130
    texts = [tokens(count, count) for count in (1, long, 17, 3)]
    feeds = [
        chain(backend.open(), text)._replace(n_logits=n_logits)
        for text, n_logits in zip(texts, (1, long, 0, 1), strict=True)
    ]
    together = np.array(backend.forward(Pass(feeds)).logits)
    alone = [reference(texts[0]), reference(texts[1]), reference(texts[3])[-1:]]
    assert_same(backend, together, np.concatenate(alone))


def test_a_fork_and_its_source_go_their_own_ways(backend, reference):
    def assert_goes_on(cache, text):
        logits = backend.forward(Pass([Feed(cache, [1, 9, 2], [-1, 0, 0], 1)])).logits
        assert_same(backend, np.array(logits), reference([*text, 1, 2])[-1:])
        backend.commit(cache, [0, 2])

    text, source = tokens(70), backend.open()
    backend.forward(Pass([chain(source, text)._replace(n_logits=0)]))
    backend.commit(source, list(range(70)))
    forks = {length: backend.fork(source, length) for length in (0, 63, 64, 67)}
    for length, fork in forks.items():
        assert_goes_on(fork, text[:length])
    assert_goes_on(source, text)
    del source
    assert_goes_on(forks[63], [*text[:63], 1, 2])


def test_states_are_those_that_the_lm_head_reads(backend, tiny):
    weights = {name: values.astype(np.float32) for name, values in load_file(tiny / "model.safetensors").items()}
    feeds = [chain(backend.open(), tokens(20))._replace(n_logits=1), chain(backend.open(), tokens(2, 1))]
    result = backend.forward(Pass(feeds, StateNeeds(every_node=True)))
    logits, states = np.array(result.logits), result.states.of(())
    normed = states / np.sqrt((states**2).mean(1, keepdims=True)) * weights["model.norm.weight"]
    np.testing.assert_allclose(logits, normed[19:] @ weights["lm_head.weight"].T, atol=0.1)


def test_taps_give_the_inputs_of_layers_for_all_nodes_or_the_scored_ones(backend, tiny):
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny, dtype=torch.float32)
    texts = [tokens(20), tokens(2, 1)]
    inputs = [model(torch.tensor([text]), output_hidden_states=True).hidden_states for text in texts]
    expected = torch.cat([torch.cat([layers[1], layers[0]], 2)[0] for layers in inputs]).detach().numpy()
    found = []
    for every_node in True, False:
        feeds = [chain(backend.open(), texts[0])._replace(n_logits=1), chain(backend.open(), texts[1])]
        found.append(backend.forward(Pass(feeds, StateNeeds((1, 0), every_node))).states.of((1, 0)))
    assert backend.forward(Pass(feeds)).states is None
    assert np.linalg.norm(found[0][:, :144] - expected) < 0.2 * np.linalg.norm(expected)  # at four bits too
    assert_same(backend, found[1], found[0][19:])


def test_top_k(backend):
    logits = backend.forward(Pass([chain(backend.open(), tokens(9))])).logits
    top, logits = backend.top_k(logits, 8), np.array(logits)
    np.testing.assert_array_equal(top.tokens, np.argsort(-logits)[:, :8])
    shares = np.exp(logits) / np.exp(logits).sum(1, keepdims=True)
    np.testing.assert_allclose(top.probabilities, np.take_along_axis(shares, top.tokens, 1), rtol=1e-4)


@pytest.mark.parametrize(
    ("guesses", "parents", "n_logits", "cause"),
    [
        ([], [], 0, "root"),
        ([1, 2], [-1], 1, "parent for each"),
        ([261], [-1], 1, "vocabulary"),
        ([-1], [-1], 1, "vocabulary"),
        ([1, 2], [-1, 1], 1, "before its children"),
        ([1, 2], [-1, -1], 1, "before its children"),
        ([1], [0], 1, "before its children"),
        ([1], [-1], 2, "scored"),
        ([1] * 321, list(range(-1, 320)), 0, "context"),
        ([1] * 1025, [-1] + [0] * 1024, 0, "1024"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_malformed_tree_is_an_error_and_not_a_crash(backend, guesses, parents, n_logits, cause):
    with pytest.raises(ValueError, match=cause):
        backend.forward(Pass([Feed(backend.open(), guesses, parents, n_logits)]))


def test_misuse_of_a_cache_is_an_error_and_not_a_crash(backend):
    cache = backend.open()
    with pytest.raises(ValueError, match="twice"):
        backend.forward(Pass([chain(cache, [1]), chain(cache, [1])]))
    backend.forward(Pass([Feed(cache, [1, 2, 3], [-1, 0, 0], 0)]))
    for path in [1], [0, 1, 2], [0, 3], [0, -1]:
        with pytest.raises(ValueError, match="path"):
            backend.commit(cache, path)
    backend.commit(cache, [0, 2])
    with pytest.raises(ValueError, match="path"):
        backend.commit(cache, [0])


@pytest.mark.parametrize("seed", range(3))
def test_a_tree_that_is_extended_equals_the_whole_tree(backend, seed):
    rng, text, cache, other = random.Random(seed), tokens(58), backend.open(), backend.open()
    backend.forward(Pass([chain(cache, text)]))
    backend.commit(cache, list(range(58)))
    nodes, parents = tokens(11, seed), [-1, *(rng.randrange(max(0, node - 3), node) for node in range(1, 11))]
    whole = np.array(backend.forward(Pass([Feed(twin := backend.fork(cache, 58), nodes, parents, 11)])).logits)
    for start, end in (0, 2), (2, 3), (3, 11):  # the last crosses a page
        feed = Feed(cache, nodes[:end], parents[:end], end - start, computed=start)
        assert_same(backend, np.array(backend.forward(Pass([chain(other, [1]), feed])).logits)[1:], whole[start:end])
    for one in cache, twin:
        backend.commit(one, path_to(10, parents))
    assert_same(backend, *np.array(backend.forward(Pass([chain(cache, [4]), chain(twin, [4])])).logits))
