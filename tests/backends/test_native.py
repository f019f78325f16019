"""What the native back end promises beyond the contract."""

import multiprocessing
import os
import sys

import numpy as np
import pytest
from support.models import chain, load, logits_of, write_model

from forerun import _native
from forerun.core.protocols import Feed, Pass


@pytest.fixture(params=["none", "q8", "q4"])
def quant(request):
    return request.param


@pytest.fixture
def backend(tiny, quant):
    return load(tiny, quant, threads=2).backend


def tokens(count):
    return np.random.default_rng(0).integers(0, 261, count).tolist()


@pytest.mark.parametrize("threads", [1, 3, 16])
def test_threads_change_nothing(tiny, quant, backend, threads):
    np.testing.assert_array_equal(
        logits_of(load(tiny, quant, threads).backend, tokens(70)), logits_of(backend, tokens(70))
    )


@pytest.mark.parametrize("family", [{}, {"model_type": "mistral", "sliding_window": 1030}])
@pytest.mark.parametrize("head_dim", [12, 80])
def test_threads_that_share_a_long_context_change_nothing(tmp_path, family, head_dim):
    folder = write_model(tmp_path / "model", max_position_embeddings=2048, head_dim=head_dim, **family)

    def logits(threads):
        backend = load(folder, "q8", threads).backend
        cache, seen = backend.open(), []
        for _ in range(2):
            backend.forward(Pass([Feed.chain(cache, tokens(600), 0)]))
            backend.commit(cache, list(range(600)))
        for nodes in 1, 2, 7, 20:
            parents = [(node - 1) // 2 for node in range(nodes)]
            seen.append(backend.forward(Pass([Feed(cache, tokens(nodes), parents, nodes)])).logits.copy())
        return np.concatenate(seen)

    expected = logits(1)
    for threads in 3, 4, 7, 16:
        np.testing.assert_array_equal(logits(threads), expected)


@pytest.mark.parametrize("isa", _native.instruction_sets())
def test_every_instruction_set_converts_and_runs_alike(tiny, quant, backend, isa, monkeypatch, tmp_path):
    monkeypatch.setenv("FORERUN_ISA", isa.upper())
    monkeypatch.setenv("FORERUN_HOME", str(tmp_path / "other"))
    forced = load(tiny, quant).backend
    assert forced.isa == isa
    np.testing.assert_array_equal(forced.weights.bytes, backend.weights.bytes)
    np.testing.assert_array_equal(logits_of(forced, tokens(70)), logits_of(backend, tokens(70)))


def test_the_cache_grows_with_its_tokens(backend):
    short, long = backend.open(), backend.open()
    assert short.bytes == 0
    backend.forward(Pass([chain(short, tokens(64)), chain(long, tokens(129))]))
    assert long.bytes == 3 * short.bytes > 0


def test_a_cache_of_another_model_is_an_error_and_not_a_crash(tiny):
    with pytest.raises(ValueError, match="another model"):
        load(tiny, "q8").backend.forward(Pass([chain(load(tiny, "none").backend.open(), [1])]))


@pytest.mark.skipif(sys.platform != "linux", reason="counts threads in /proc")
@pytest.mark.filterwarnings("ignore:.*is multi-threaded:DeprecationWarning")
def test_a_forked_child_starts_its_own_workers(tiny):
    def in_child():
        np.testing.assert_array_equal(logits_of(backend, tokens(70)), expected)
        assert len(os.listdir("/proc/self/task")) == 3

    backend = load(tiny, "q8", threads=3).backend
    expected = logits_of(backend, tokens(70))
    child = multiprocessing.get_context("fork").Process(target=in_child, daemon=True)
    child.start()
    child.join(120)
    assert child.exitcode == 0


def test_only_the_last_tree_can_be_extended(tiny):
    backend = load(tiny).backend
    backend.forward(Pass([chain(cache := backend.open(), [1, 2, 3])]))
    for parents, computed in ([-1, 0, 0, 1], 3), ([-1, 0, 1, 2, 3], 4), ([-1, 0, 1], 3), ([-1, 0], -1):
        with pytest.raises(ValueError, match="extended"):
            backend.forward(Pass([Feed(cache, [1] * len(parents), parents, 0, computed=computed)]))
