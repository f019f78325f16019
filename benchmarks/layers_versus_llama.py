"""A plain step beside llama-bench's, on random Q4_K_M weights in the shapes of models with other kinds of layer."""

import argparse
import json
import subprocess
import tempfile
from pathlib import Path
from statistics import median

import random_models
import results
from scale import plain_seconds

from forerun.bench.machine import step_seconds
from forerun.config import LoadConfig
from forerun.runtime.model import Model

TOKENS, ROUNDS = 32, 3


def peer_seconds(llama_bench, path, threads):
    """The better of its two ways to attend."""
    command = [llama_bench, "-m", path, "-t", threads, "-p", 0, "-n", TOKENS, "-r", 1, "-fa", "0,1", "-o", "json"]
    done = subprocess.run(list(map(str, command)), capture_output=True, check=True)
    return 1 / max(run["avg_ts"] for run in json.loads(done.stdout))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("llama_bench")
    parser.add_argument("shapes", nargs="+", choices=random_models.SHAPES)
    results.add_option(parser)
    options, rows = parser.parse_args(), []
    for shape in options.shapes:
        with tempfile.TemporaryDirectory() as folder:
            random_models.write(path := Path(folder, "model.gguf"), "Q4_K_M", *random_models.SHAPES[shape]())
            backend = Model(LoadConfig(model=path, converted="memory", progress=False)).backend
            costs = step_seconds(backend, 3)
            pairs = [
                (plain_seconds(backend, TOKENS), peer_seconds(options.llama_bench, path, backend.threads))
                for _ in range(ROUNDS)
            ]
        own, peer = map(median, zip(*pairs, strict=True))
        row = {"Shape": shape, "Forerun, ms": f"{1e3 * own:.1f}", "llama.cpp, ms": f"{1e3 * peer:.1f}"}
        rows.append(row | {"As fast": f"{peer / own:.2f}x", "4 nodes against 1": f"{costs[4] / costs[1]:.2f}"})
        print(rows[-1], flush=True)
    results.report(options.save, rows)


if __name__ == "__main__":
    main()
