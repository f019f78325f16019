"""What the machine is, how fast its memory is, and what a step costs on it."""

from statistics import median
from time import perf_counter
from typing import Any

from forerun.backends.native.backend import NativeBackend
from forerun.core.protocols import PREFILL_ROWS, Backend, Feed

TREE_SIZES = (1, 2, 3, 4, 5, 6, 8, 12, 16, 32)
CONTEXT = 256


def cpu_name() -> str:
    import cpuinfo

    return str(cpuinfo.get_cpu_info().get("brand_raw", "unknown CPU"))


def describe(backend: Backend) -> dict[str, Any]:
    about: dict[str, Any] = {"cpu": cpu_name(), "summary": backend.summary, "quant": "none"}
    if not isinstance(backend, NativeBackend):
        return about
    timings = []
    for _ in range(7):
        start = perf_counter()
        backend.cpu.stream(backend.weights.bytes)
        timings.append(perf_counter() - start)
    return about | {
        "quant": backend.quant,
        "isa": backend.isa,
        "threads": backend.threads,
        "weights_gb": backend.weights.bytes_per_pass / 1e9,
        "bandwidth_gb_per_s": len(backend.weights.bytes) / median(timings) / 1e9,
    }


def step_seconds(backend: Backend, repeats: int = 7) -> dict[int, float]:
    """The median time of a pass by tree size, after CONTEXT tokens. The sizes take turns."""
    cache, context = backend.open(), max(0, min(CONTEXT, backend.context - 8))
    for start in range(0, context, PREFILL_ROWS):
        count = min(PREFILL_ROWS, context - start)
        backend.forward([Feed.chain(cache, [0] * count, 0)])
        backend.commit(cache, list(range(count)))
    timings: dict[int, list[float]] = {size: [] for size in TREE_SIZES}
    for _ in range(repeats):
        for size in TREE_SIZES:
            feed = Feed(cache, [0] * size, [(node - 1) // 2 for node in range(size)], size)
            begin = perf_counter()
            backend.forward([feed])
            timings[size].append(perf_counter() - begin)
    return {size: median(seconds) for size, seconds in timings.items()}
