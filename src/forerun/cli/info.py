"""`forerun info` and `forerun weights`."""

import argparse
import platform
from importlib import metadata
from pathlib import Path

import numpy as np

from forerun import _native, storage
from forerun.backends.native.cpu import instruction_set, memory_bytes, thread_count
from forerun.backends.native.weights import stored_weights
from forerun.bench.machine import bandwidth, cpu_name
from forerun.drafting.tables.store import stored_tables
from forerun.ownership import TABLE, WEIGHTS, Kind
from forerun.runtime.library import label_of

_PROBE_BYTES = 1 << 29  # more than most CPUs' caches hold
_PACKAGES = ("forerun", "numpy", "tokenizers", "gguf", "torch", "transformers", "ray")


def info(options: argparse.Namespace) -> None:
    isa, threads = instruction_set(), thread_count(None)
    versions = [f"{name} {found.version}" for name in _PACKAGES for found in metadata.distributions(name=name)]
    memory = memory_bytes()
    print(f"Versions: {', '.join(dict.fromkeys(versions))}")
    print(f"System: {platform.platform()}, Python {platform.python_version()}")
    print(f"CPU: {cpu_name()}")
    print(f"Kernels: {isa}, of {', '.join(_native.instruction_sets())}")
    print(f"Threads: {threads}")
    speed = bandwidth(_native.Cpu(isa, threads), np.ones(min(_PROBE_BYTES, memory // 8), np.uint8))
    print(f"Memory: {memory / 1e9:.1f} GB, read at {speed / 1e9:.1f} GB/s")
    paths = dict.fromkeys(stored_weights(), WEIGHTS) | dict.fromkeys(stored_tables(), TABLE)
    print(f"Stored in {storage.home()}:{'' if paths else ' nothing'}")
    for path, kind in paths.items():
        print(f"{_size(path, kind)}  {path.relative_to(storage.home())}")


def weights(options: argparse.Namespace) -> None:
    paths = stored_weights("*" if options.model is None else label_of(options.model))
    if not paths:
        whose = f" for {options.model}" if options.model else ""
        print(f"No converted weights are stored in {storage.home() / 'weights'}{whose}")
    for path in paths:
        if options.action == "clear":
            storage.remove(path, WEIGHTS)
        print(f"Removed {path}" if options.action == "clear" else f"{_size(path, WEIGHTS)}  {path}")


def _size(path: Path, kind: Kind) -> str:
    return f"{storage.size(path, kind) / 1e6:10,.1f} MB"
