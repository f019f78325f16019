"""Step costs at scale: a large model of random weights, or a long context. docs/benchmarks.md shows how to run it."""

import argparse
import math
import resource
from pathlib import Path
from time import perf_counter

import gguf
import numpy as np

from forerun.backends.native.backend import NativeBackend
from forerun.backends.native.cpu import instruction_set, thread_count
from forerun.bench.machine import CONTEXT, cpu_name, step_seconds
from forerun.models.checkpoint import Checkpoint

HIDDEN, INNER, KEYS, LAYERS, VOCABULARY = 4096, 14336, 1024, 32, 128256  # Llama 3 8B's
LAYER = {
    **dict.fromkeys(("attn_norm", "ffn_norm"), (HIDDEN,)),
    **dict.fromkeys(("attn_q", "attn_output"), (HIDDEN, HIDDEN)),
    **dict.fromkeys(("attn_k", "attn_v"), (KEYS, HIDDEN)),
    **dict.fromkeys(("ffn_gate", "ffn_up"), (INNER, HIDDEN)),
    "ffn_down": (HIDDEN, INNER),
}


def write_8b(path, kind):
    """Every matrix repeats one random slab, which changes no timing."""
    shapes = {"token_embd": (VOCABULARY, HIDDEN), "output": (VOCABULARY, HIDDEN), "output_norm": (HIDDEN,)}
    shapes |= {f"blk.{layer}.{name}": shape for layer in range(LAYERS) for name, shape in LAYER.items()}
    slab = gguf.quantize(np.random.default_rng(0).normal(0, 0.02, 256 * HIDDEN).astype(np.float32), kind)
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(LAYERS)
    writer.add_context_length(8192)
    writer.add_embedding_length(HIDDEN)
    writer.add_feed_forward_length(INNER)
    writer.add_head_count(32)
    writer.add_head_count_kv(8)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_token_list(["a"])
    slabs = {name: math.prod(shape) // (256 * HIDDEN) for name, shape in shapes.items()}
    for name, shape in shapes.items():
        size, stored = (slabs[name] * slab.nbytes, kind) if slabs[name] else (4 * HIDDEN, None)
        writer.add_tensor_info(f"{name}.weight", shape, np.dtype(np.float32), size, stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for count in slabs.values():
        writer.write_tensor_data(np.tile(slab, count) if count else np.ones(HIDDEN, np.float32))
    writer.close()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--write-8b", choices=("F16", "Q4_0", "Q8_0"), help="only write the model, as GGUF")
    parser.add_argument("--quant", default="none")
    parser.add_argument("--contexts", type=int, nargs="+", default=[CONTEXT])
    options = parser.parse_args()
    if options.write_8b:
        write_8b(Path(options.model), gguf.GGMLQuantizationType[options.write_8b])
        return
    start = perf_counter()
    backend = NativeBackend(Checkpoint(options.model), options.quant, instruction_set(), thread_count(None))
    print(f"{cpu_name()}; {backend.summary}; loaded in {perf_counter() - start:.1f} s")
    for context in options.contexts:
        costs = step_seconds(backend, 5, context)
        print(f"After {context} tokens, ms by nodes:", *(f"{size}: {1e3 * cost:.0f}" for size, cost in costs.items()))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024  # Linux counts KiB
    print(f"Weights {len(backend.weights.bytes) / 1e6:.0f} MB; peak memory {peak / 1e6:.0f} MB")


if __name__ == "__main__":
    main()
