"""Which path a model takes. Each must first show that it gives the model's own logits."""

import warnings
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch

from forerun.backends.pytorch.base import TorchBackend
from forerun.backends.pytorch.general import GeneralBackend
from forerun.core.protocols import Feed
from forerun.errors import UnsupportedError

# Of the logits' spread. Rounding stays well below these, and a wrong mask or position goes well above.
_TOLERANCES = {torch.float32: 0.002, torch.float64: 0.002, torch.float16: 0.03, torch.bfloat16: 0.15}


def disagreement(backend: TorchBackend[Any], prompt_length: int = 3) -> float:
    """How far logits stray from those of the model's plain `forward`, through a tree, a batch and a commit."""
    length = max(1, min(prompt_length, backend.max_context - 4))
    *prompt, root, rejected, kept, last = (
        np.random.default_rng(0).integers(backend.vocab_size, size=length + 4).tolist()
    )
    cache, other = backend.open(), backend.open()
    backend.forward([Feed.chain(cache, prompt, 0)])
    backend.commit(cache, list(range(length)))
    tree = Feed(cache, [root, rejected, rejected, kept], [-1, 0, 1, 0], 4)
    found = np.array(backend.forward([Feed.chain(other, prompt[:1], 1), tree]))[[0, 1, 4]]
    backend.commit(cache, [0, 3])
    found = np.concatenate([found, np.array(backend.forward([Feed.chain(cache, [last], 1)]))])
    with torch.no_grad():
        text = torch.tensor([[*prompt, root, kept, last]], device=backend.device)
        expected = backend.model(input_ids=text, return_dict=True).logits[0, [0, -3, -2, -1]].float().cpu().numpy()
    return float(((found - expected).std(1) / (expected.std(1) + 1e-9)).max())


def _checked(backend: TorchBackend[Any], prompt_length: int) -> TorchBackend[Any]:
    if not (found := disagreement(backend, prompt_length)) <= _TOLERANCES.get(backend.dtype, 0):
        raise UnsupportedError(
            f"its logits for a tree differ from those for plain text, by {found:.2g} of their spread"
        )
    return backend


def _wants_tuning(model: Any) -> bool:
    return bool(model.device.type == "cuda" and find_spec("triton"))


def backend_for(model: Any) -> TorchBackend[Any]:
    """Raises an UnsupportedError that says why, if the model cannot check a tree."""
    if _wants_tuning(model):
        try:
            from forerun.backends.pytorch.llama import fits
            from forerun.backends.pytorch.tuned import TunedBackend

            if fits(model):
                return _checked(TunedBackend(model), prompt_length=70)  # past the first page
        except Exception as error:  # Triton's, CUDA's and the check's
            warnings.warn(f"the tuned GPU path failed its check, so the general one is used: {error}", stacklevel=2)
    try:
        return _checked(GeneralBackend(model), prompt_length=3)
    except (UnsupportedError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # a model's own code can raise anything at a mask or a cache that it does not expect
        raise UnsupportedError(f"it does not take a tree's mask and cache ({type(error).__name__}: {error})") from error
