"""What the engine relies on, bit for bit, in every format."""

import random

import numpy as np
import pytest
from support.models import chain, logits_of

from forerun import _native
from forerun.core.protocols import Feed
from forerun.model import Model


@pytest.fixture(params=["none", "q8", "q4"])
def quant(request):
    return request.param


@pytest.fixture
def backend(tiny, quant):
    return Model(tiny, quant, threads=2).backend


def tokens(count, seed=0):
    return random.Random(seed).choices(range(261), k=count)


def path_to(node, parents):
    return [] if node < 0 else [*path_to(parents[node], parents), node]


@pytest.mark.parametrize("chunk", [1, 5, 7, 64])
def test_chunks_equal_one_pass(backend, chunk):
    text, cache, rows = tokens(140), backend.open(), []
    for start in range(0, len(text), chunk):
        feed = chain(cache, text[start : start + chunk])
        rows.append(backend.forward([feed]).copy())
        backend.commit(cache, list(range(feed.scored)))
    np.testing.assert_array_equal(np.concatenate(rows), logits_of(backend, text))


@pytest.mark.parametrize("seed", range(3))
def test_a_node_equals_the_same_token_in_a_chain(backend, seed):
    rng, cache, kept = random.Random(seed), backend.open(), []
    while len(kept) < 70:  # past the first page
        guesses = tokens(rng.choice([1, 4, 9, 40]), rng.random())
        parents = [-1] + [rng.randrange(max(0, node - 4), node) for node in range(1, len(guesses))]
        logits = backend.forward([Feed(cache, guesses, parents, len(guesses))]).copy()
        for node in rng.sample(range(len(guesses)), min(3, len(guesses))):
            path = path_to(node, parents)
            np.testing.assert_array_equal(logits[node], logits_of(backend, kept + [guesses[at] for at in path])[-1])
        backend.commit(cache, path)
        kept += [guesses[at] for at in path]
        assert cache.length == len(kept)


def test_a_batch_equals_its_members_alone(backend):
    texts = [tokens(count, count) for count in (1, 130, 17, 3)]
    feeds = [
        chain(backend.open(), text)._replace(scored=scored) for text, scored in zip(texts, (1, 130, 0, 1), strict=True)
    ]
    together = backend.forward(feeds).copy()
    alone = [logits_of(backend, texts[0]), logits_of(backend, texts[1]), logits_of(backend, texts[3])[-1:]]
    np.testing.assert_array_equal(together, np.concatenate(alone))


@pytest.mark.parametrize("threads", [1, 3, 16])
def test_threads_change_nothing(tiny, quant, backend, threads):
    np.testing.assert_array_equal(
        logits_of(Model(tiny, quant, threads).backend, tokens(70)), logits_of(backend, tokens(70))
    )


@pytest.mark.parametrize("isa", _native.instruction_sets())
def test_every_instruction_set_converts_and_runs_alike(tiny, quant, backend, isa, monkeypatch, tmp_path):
    monkeypatch.setenv("FORERUN_ISA", isa.upper())
    monkeypatch.setenv("FORERUN_HOME", str(tmp_path / "other"))
    forced = Model(tiny, quant).backend
    assert forced.isa == isa
    np.testing.assert_array_equal(forced.weights.bytes, backend.weights.bytes)
    np.testing.assert_array_equal(logits_of(forced, tokens(70)), logits_of(backend, tokens(70)))


def test_top_k(backend):
    logits = backend.forward([chain(backend.open(), tokens(9))])
    top = backend.top_k(logits, 8)
    np.testing.assert_array_equal(top.tokens, np.argsort(-logits)[:, :8])
    shares = np.exp(logits) / np.exp(logits).sum(1, keepdims=True)
    np.testing.assert_allclose(top.probabilities, np.take_along_axis(shares, top.tokens, 1), rtol=1e-4)


def test_the_cache_grows_with_its_tokens(backend):
    short, long = backend.open(), backend.open()
    assert short.bytes == 0
    backend.forward([chain(short, tokens(64)), chain(long, tokens(129))])
    assert long.bytes == 3 * short.bytes > 0


@pytest.mark.parametrize(
    ("guesses", "parents", "scored", "cause"),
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
def test_a_malformed_tree_is_an_error_and_not_a_crash(tiny, guesses, parents, scored, cause):
    backend = Model(tiny, "q8").backend
    with pytest.raises(ValueError, match=cause):
        backend.forward([Feed(backend.open(), guesses, parents, scored)])


def test_misuse_of_a_cache_is_an_error_and_not_a_crash(tiny):
    backend, other = Model(tiny, "q8").backend, Model(tiny, "none").backend
    cache = backend.open()
    for caches, cause in ([cache, cache], "twice"), ([other.open()], "another model"):
        with pytest.raises(ValueError, match=cause):
            backend.forward([chain(each, [1]) for each in caches])
    backend.forward([Feed(cache, [1, 2, 3], [-1, 0, 0], 0)])
    for path in [1], [0, 1, 2], [0, 3], [0, -1]:
        with pytest.raises(ValueError, match="path"):
            backend.commit(cache, path)
    backend.commit(cache, [0, 2])
    with pytest.raises(ValueError, match="path"):
        backend.commit(cache, [0])
