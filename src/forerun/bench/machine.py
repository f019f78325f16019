"""What the machine is, how fast its memory is, and what a step costs on it."""

from statistics import median
from time import perf_counter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from forerun import _native
from forerun.backends.native.backend import NativeBackend
from forerun.core.protocols import PREFILL_ROWS, Backend, Feed, Pass

TREE_SIZES = (1, 2, 3, 4, 5, 6, 8, 12, 16, 32)
CONTEXT = 256


def cpu_name() -> str:
    import cpuinfo

    return str(cpuinfo.get_cpu_info().get("brand_raw", "unknown CPU"))


def bandwidth(cpu: _native.Cpu, data: NDArray[np.uint8]) -> float:
    """Bytes a second, when the threads do nothing but read."""
    timings = []
    for _ in range(7):
        start = perf_counter()
        cpu.stream(data)
        timings.append(perf_counter() - start)
    return len(data) / median(timings)


def describe(backend: Backend[Any]) -> dict[str, Any]:
    about: dict[str, Any] = {"cpu": cpu_name(), "summary": backend.summary, "quant": "none"}
    if not isinstance(backend, NativeBackend):
        return about | ({"threads": backend.threads} if hasattr(backend, "threads") else {})
    return about | {
        "quant": backend.quant,
        "isa": backend.isa,
        "threads": backend.threads,
        "weights_gb": backend.bytes_read() / 1e9,
        "bandwidth_gb_per_s": bandwidth(backend.cpu, backend.weights.bytes) / 1e9,
    }


def step_seconds(backend: Backend[Any], repeats: int = 7, context: int = CONTEXT) -> dict[int, float]:
    """The median time of a pass by tree size, after a context. The sizes take turns."""
    cache, context = backend.open(), max(0, min(context, backend.max_context - 8))
    for start in range(0, context, PREFILL_ROWS):
        count = min(PREFILL_ROWS, context - start)
        backend.forward(Pass([Feed.chain(cache, [0] * count, 0)]))
        backend.commit(cache, list(range(count)))
    random = np.random.default_rng(0)
    timings: dict[int, list[float]] = {size: [] for size in TREE_SIZES}
    for _ in range(repeats):
        for size in TREE_SIZES:
            tokens = random.integers(backend.vocab_size, size=size).tolist()  # equal ones would share their experts
            feed = Feed(cache, tokens, [(node - 1) // 2 for node in range(size)], size)
            begin = perf_counter()
            backend.forward(Pass([feed]))
            timings[size].append(perf_counter() - begin)
    return {size: median(seconds) for size, seconds in timings.items()}
