"""Whether a GPU's kernels agree with each other.

The library picks a kernel by the number of rows, and on a faulty driver some give nonsense without an error. Drafting
uses sizes that plain decoding never does.
"""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from forerun.backends.llama.library import Gpu
from forerun.config import LoadConfig
from forerun.core.protocols import Backend, Feed, Pass
from forerun.core.sampling import Floats
from forerun.errors import DeviceError

_COMPARED, _PASS_SIZES = 8, (4, 32)  # rows
_MOST_ERROR = 0.5  # of a row's norm. Sums in 16 bits have moved one by 0.15, and a wrong kernel by about 1


def without_the_gpu(config: LoadConfig, error: DeviceError) -> LoadConfig:
    if config.device:  # the user has named it
        raise error
    warnings.warn(f"{error}, so it runs on the CPU; another driver may help", stacklevel=2)
    return replace(config, device="cpu")


def check_alike(found: Floats, expected: Floats, gpus: Sequence[Gpu]) -> None:
    """Most rows count, and not each: rounding may send one to another expert."""
    errors = np.linalg.norm(found - expected, axis=1) / np.maximum(np.linalg.norm(expected, axis=1), 1)
    if not np.median(errors) < _MOST_ERROR:  # which a NaN is not
        raise DeviceError(f"llama.cpp's library computes this model wrongly on {' and '.join(map(str, gpus))}")


def check_passes(backend: Backend[Any], gpus: Sequence[Gpu]) -> None:
    alone = _logits(backend, 1)
    for rows in _PASS_SIZES:
        check_alike(_logits(backend, rows), alone, gpus)


def _logits(backend: Backend[Any], rows: int) -> Floats:
    """Of the first tokens of one text, which is fed so many at a time."""
    cache, found = backend.open(), []
    tokens = [(100 + 37 * at) % backend.vocab_size for at in range(min(max(rows, _COMPARED), backend.max_context))]
    for start in range(0, len(tokens), rows):
        chunk = tokens[start : start + rows]
        logits = np.asarray(backend.forward(Pass([Feed.chain(cache, chunk, len(chunk))])).logits)[:_COMPARED]
        found.append(logits - logits.mean(1, keepdims=True))
        backend.commit(cache, list(range(len(chunk))))
    return np.concatenate(found)
