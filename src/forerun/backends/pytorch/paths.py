"""Which path a model takes. Each must first show, in a few short passes, that it gives the right logits."""

import warnings
from contextlib import nullcontext
from importlib.util import find_spec
from itertools import product
from typing import Any

import numpy as np
import torch

from forerun.backends.pytorch.base import TorchBackend
from forerun.backends.pytorch.chain import ChainBackend
from forerun.backends.pytorch.device import give_back
from forerun.backends.pytorch.general import GeneralBackend
from forerun.core.protocols import Feed, Pass
from forerun.core.sampling import Floats
from forerun.errors import UnsupportedError

# Of the logits' spread. Rounding stays well below these, and a wrong mask or position goes well above.
_TOLERANCES = {torch.float32: 0.002, torch.float64: 0.002, torch.float16: 0.03, torch.bfloat16: 0.15}
_TUNED_PROMPT_LENGTHS = 3, 70  # so short that one wrong key shows, and past the cache's first page


def _logits(backend: TorchBackend[Any], *feeds: Feed[Any]) -> Floats:
    return np.array(backend.forward(Pass(feeds)).logits)


class _Probe:
    """Two random texts that part after a prompt and one more token, and two ways to the same logits of them."""

    def __init__(self, backend: TorchBackend[Any], prompt_length: int) -> None:
        length = max(1, min(prompt_length, backend.max_context - 4))
        tokens = np.random.default_rng(0).integers(backend.vocab_size, size=length + 5).tolist()
        self._prompt, self._root = tokens[:length], tokens[length]
        self._accepted, self._rejected = tokens[-4:-2], tokens[-2:]

    def through(self, backend: TorchBackend[Any]) -> Floats:
        """By way of a prompt chunk, a batch with a tree, a commit that moves keys, and a fork."""
        prompt, accepted, rejected = self._prompt, self._accepted, self._rejected
        cache = backend.open()
        logits = [_logits(backend, Feed.chain(cache, prompt, 1))]
        backend.commit(cache, list(range(len(prompt))))
        tree = Feed(cache, [self._root, *rejected, accepted[0]], [-1, 0, 1, 0], 4)
        logits.append(_logits(backend, Feed.chain(backend.open(), prompt[:1], 1), tree))
        backend.commit(cache, [0, 3])
        # The tuned path pads this pass to the size of the last, so it replays that CUDA graph on other inputs.
        fork = Feed.chain(backend.fork(cache, len(prompt) + 1), rejected, 2)
        logits.append(_logits(backend, fork, Feed.chain(cache, accepted[1:], 1)))
        return np.concatenate(logits)

    @torch.no_grad()
    def plain(self, model: Any) -> Floats:
        """The same rows, from the model's own `forward` with no cache."""
        texts = [[*self._prompt, self._root, *end] for end in (self._accepted, self._rejected)]
        accepted, rejected = model(input_ids=torch.tensor(texts, device=model.device), return_dict=True).logits
        rows = accepted[[-4, 0, -3]], rejected[-2:], accepted[-2:-1], rejected[-2:], accepted[-1:]
        return torch.cat(rows).float().cpu().numpy()


def _distance(found: Floats, expected: Floats) -> float:
    """The worst row's error, as a share of its spread. NaN if a logit is not finite."""
    with np.errstate(all="ignore"):
        return float(((found - expected).std(1) / (expected.std(1) + 1e-9)).max())


def disagreement(backend: TorchBackend[Any], prompt_length: int = 3) -> float:
    """How far a back end's logits stray from those of the model's plain `forward`."""
    probe = _Probe(backend, prompt_length)
    return _distance(probe.through(backend), probe.plain(backend.model))


def _require_close(distance: float, dtype: torch.dtype, reference: str) -> None:
    if not distance <= _TOLERANCES.get(dtype, 0):  # so that NaN fails
        raise UnsupportedError(f"its logits in a trial differ from {reference}, by {distance:.2g} of their spread")


def _general(model: Any) -> GeneralBackend:
    try:
        backend = GeneralBackend(model)
        _require_close(disagreement(backend), backend.dtype, "those for plain text")
    except (UnsupportedError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # a model's own code can raise anything at a mask or a cache that it does not expect
        raise UnsupportedError(f"it does not take a tree's mask and cache ({type(error).__name__}: {error})") from error
    return backend


def _tuned(model: Any) -> TorchBackend[Any] | None:
    """None if the model is not of its families."""
    from forerun.backends.pytorch.llama import fits
    from forerun.backends.pytorch.tuned import TunedBackend

    if not fits(model):
        return None
    try:
        general = _general(model)
    except UnsupportedError:  # as with flash attention, which takes no tree mask
        general = None
    backend = TunedBackend(model)
    # A capture that fails may leave its own stream current; leaving this block restores the caller's.
    with torch.cuda.stream(torch.cuda.current_stream(model.device)) if model.device.type == "cuda" else nullcontext():
        for length in _TUNED_PROMPT_LENGTHS:
            probe = _Probe(backend, length)
            distance = _distance(probe.through(backend), probe.through(general) if general else probe.plain(model))
            _require_close(distance, backend.dtype, "the general path's" if general else "those for plain text")
    return backend


def _wants_tuning(model: Any) -> bool:
    return bool(model.device.type == "cuda" and find_spec("triton"))


def backend_for(model: Any) -> TorchBackend[Any]:
    """Raises an UnsupportedError that says why, if the model cannot verify a tree."""
    if not _wants_tuning(model):
        return _general(model)
    try:
        backend = _tuned(model)
    except Exception as error:  # Triton's, CUDA's and the check's
        failure = f"{type(error).__name__}: {error}"  # only the text: the traceback holds the path's cache and graphs
    else:
        return backend or _general(model)
    give_back(model.device)
    warnings.warn(
        f"the tuned GPU path failed its check, so Forerun falls back to the general one ({failure})", stacklevel=2
    )
    return _general(model)


@torch.no_grad()
def chain_backend_for(model: Any) -> ChainBackend:
    """With as much as the model's own cache proves to allow."""
    tokens = np.random.default_rng(0).integers(model.config.get_text_config(decoder=True).vocab_size, size=14).tolist()
    text, rejected, cause = tokens[:12], tokens[12:], ""
    for rewinds, continues in product((True, False), repeat=2):
        try:
            backend = ChainBackend(model, rewinds=rewinds, continues=continues)
            cache, logits = backend.open(), []
            for start, end, drafts in (0, 4, 0), (4, 7, 0), (7, 9, 2), (9, 10, 1), (10, 11, 0), (11, 12, 0):
                cache, chain = backend.fork(cache, start), text[start:end] + rejected[: drafts * rewinds]
                logits.append(_logits(backend, Feed.chain(cache, chain, 1 + drafts * rewinds))[0])
                backend.commit(cache, list(range(end - start)))
            plain = model(input_ids=torch.tensor([text], device=model.device), return_dict=True).logits
            expected = plain[0, [3, 6, 8, 9, 10, 11]].float().cpu().numpy()
            _require_close(_distance(np.array(logits), expected), backend.dtype, "those for plain text")
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # a model's own code can raise anything
            cause = f"{type(error).__name__}: {error}"
        else:
            return backend
    raise UnsupportedError(f"it does not decode step by step with its own cache ({cause.splitlines()[0]})")
