"""The check that the tuned GPU path must pass at load, against planted faults."""

import gc
import warnings
import weakref

import pytest
import torch
from support.families import tiny_model
from transformers import AttentionInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from forerun.backends.pytorch import paths
from forerun.backends.pytorch.general import GeneralBackend
from forerun.backends.pytorch.pool import PagedCache, PagePool
from forerun.errors import UnsupportedError

tuned = pytest.importorskip("forerun.backends.pytorch.tuned", reason="Triton is for Linux")
pytestmark = pytest.mark.triton
Tuned = tuned.TunedBackend
DIFFER = "differ from the general path's"


@pytest.fixture
def model(monkeypatch):
    monkeypatch.setattr(paths, "_wants_tuning", lambda model: True)
    small = tiny_model(num_hidden_layers=1, num_attention_heads=2, num_key_value_heads=1)
    return small.to("cuda" if torch.cuda.is_available() else "cpu")


@pytest.fixture
def flash_model(model):
    """Its attention is right for plain text, and has a name that the general path refuses."""
    AttentionInterface.register("causal_only", sdpa_attention_forward)
    model.config._attn_implementation = "causal_only"
    return model


def spoiling(when, spoil):
    def run(self, feeds, taps, real=Tuned._run):
        logits, states = real(self, feeds, taps)
        return spoil(logits) if when(feeds) else logits, states

    return Tuned, "_run", run


def one_logit(value):
    return lambda logits: logits.index_put(tuple(torch.tensor([[0], [7]])), logits.new_tensor(value))


def stale_replay(self, layout, real=Tuned._step):
    """As a graph would that had captured its inputs' values and not their addresses."""
    shape = len(layout.tokens), len(layout.tiles), layout.tile_rows
    return vars(self).setdefault("first_results", {}).setdefault(shape, real(self, layout))


def broken_construction(self, model, real=Tuned.__init__):
    real(self, model)
    raise torch.OutOfMemoryError("planted")


def broken_pass(self, layout):
    self.cycle = self
    raise RuntimeError("planted")


FAULTS = {
    "a prompt chunk": (spoiling(lambda feeds: len(feeds[0].tokens) > 64, torch.neg), DIFFER),
    "a batch": (spoiling(lambda feeds: len(feeds) > 1, lambda logits: logits.roll(1, 0)), DIFFER),
    "a tree": ((tuned, "_walk", lambda parents: (list(range(len(parents))), [999] * len(parents))), DIFFER),
    "a commit": ((PagePool, "commit", lambda self, cache, path: cache.advance(len(path))), DIFFER),
    "a fork": ((PagePool, "fork", lambda self, cache, length: PagedCache(length, cache.pages)), DIFFER),
    "a replay": ((Tuned, "_step", stale_replay), DIFFER),
    "NaN": (spoiling(lambda feeds: len(feeds) > 1, one_logit(torch.nan)), "by nan"),
    "infinity": (spoiling(lambda feeds: len(feeds) > 1, one_logit(torch.inf)), "by nan"),
    "construction": ((Tuned, "__init__", broken_construction), "OutOfMemoryError: planted"),
    "a pass": ((Tuned, "_step", broken_pass), "RuntimeError: planted"),
}


@pytest.mark.parametrize("kind", ["model", "flash_model"])
def test_a_sound_path_is_taken_in_silence(kind, request):
    with warnings.catch_warnings(action="error", category=UserWarning):
        assert isinstance(paths.backend_for(request.getfixturevalue(kind)), Tuned)


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_frees_the_path_and_leaves_the_model_to_the_general_one(model, fault, monkeypatch, request):
    def spied_pool(*arguments):
        pool = PagePool(*arguments)
        tensors.append(weakref.ref(pool.tensor))
        return pool

    tensors, (patch, reason) = [], FAULTS[fault]
    text = torch.arange(9, device=model.device)[None]
    before = model(text).logits
    monkeypatch.setattr(tuned, "PagePool", spied_pool)
    monkeypatch.setattr(*patch)
    gc.disable()  # a collection that came by chance would hide a leak
    request.addfinalizer(gc.enable)
    with pytest.warns(UserWarning, match=f"tuned GPU path failed its check.*{reason}"):
        assert isinstance(paths.backend_for(model), GeneralBackend)
    assert [tensor() is None for tensor in tensors] == [True]
    torch.testing.assert_close(model(text).logits, before)


def test_a_model_that_only_the_tuned_path_can_run_is_held_to_its_plain_forward(flash_model, monkeypatch):
    monkeypatch.setattr(*FAULTS["a commit"][0])
    with (
        pytest.warns(UserWarning, match="differ from those for plain text"),
        pytest.raises(UnsupportedError, match="takes no tree mask"),
    ):
        paths.backend_for(flash_model)


@pytest.mark.triton
def test_a_reserved_pool_holds_its_share_and_a_pass_without_growing():
    from forerun.backends.pytorch.tuned import TunedBackend

    backend = TunedBackend(tiny_model())
    backend.reserve_cache(10_000 * backend.token_bytes)
    reserved, caches = backend.pool.tensor, [backend.open() for _ in range(32)]
    for cache in caches:
        backend.pool.reserve(cache, (10_000 + 1024) // 32)
    assert backend.pool.tensor is reserved
