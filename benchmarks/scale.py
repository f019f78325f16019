"""Step costs at scale: a large model of random weights, or a long context. docs/benchmarks.md shows how to run it."""

import argparse
import resource
from pathlib import Path
from time import perf_counter

import results

from forerun.backends.native.backend import NativeBackend
from forerun.backends.native.cpu import instruction_set, thread_count
from forerun.bench.machine import CONTEXT, cpu_name, step_seconds
from forerun.core.protocols import Feed, Pass
from forerun.models.checkpoint import Checkpoint

NODES = 1, 2, 4, 6, 8, 16, 32


def plain_seconds(backend, tokens=32):
    """A token's time from an empty context, as llama-bench takes it, with the commit that a step's cost leaves out."""
    cache, start = backend.open(), perf_counter()
    for token in range(tokens):
        backend.forward(Pass([Feed.chain(cache, [token], 1)]))
        backend.commit(cache, [0])
    return (perf_counter() - start) / tokens


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--quant", default="none")
    parser.add_argument("--contexts", type=int, nargs="+", default=[CONTEXT])
    parser.add_argument("--isa", default=instruction_set())
    parser.add_argument("--cache-type")
    results.add_option(parser)
    options = parser.parse_args()
    start = perf_counter()
    settings = options.quant, options.isa, thread_count(None)
    backend = NativeBackend(Checkpoint(options.model), *settings, cache_type=options.cache_type)
    print(f"{cpu_name()}; {backend.summary}; loaded in {perf_counter() - start:.1f} s")
    name = Path(options.model).stem if options.quant == "none" else f"`{options.quant}`"
    about = {
        "Weights": name + f", cache `{options.cache_type}`" * bool(options.cache_type),
        "Kernels": f"`{options.isa}`",
    }
    rows = []
    for context in options.contexts:
        costs = step_seconds(backend, 15, context)
        rows.append(about | {"Context": f"{context:,}"} | {str(size): round(1e3 * costs[size]) for size in NODES})
    results.report(options.save, rows)
    print(f"Plain decoding: {1 / plain_seconds(backend):.1f} tokens/s")
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024  # Linux counts KiB
    print(f"Weights {len(backend.weights.bytes) / 1e6:.0f} MB; peak memory {peak / 1e6:.0f} MB")


if __name__ == "__main__":
    main()
