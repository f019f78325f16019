"""The speed with a random LoRA on every projection, as a share of the model's own. The two take turns."""

import argparse
import json
import tempfile
from pathlib import Path
from statistics import median
from time import perf_counter

import numpy as np
import results
from safetensors.numpy import save_file

from forerun.config import LoadConfig
from forerun.core.protocols import Feed, Pass
from forerun.runtime.model import Model

REPEATS = {1: 100, 4: 60, 8: 40, 96: 10}  # by a pass's rows


def write_lora(checkpoint, rank, folder):
    random, factors = np.random.default_rng(0), {}
    for name, tensor in checkpoint.tensors.by_name.items():
        if name.endswith("_proj.weight"):
            for half, shape in ("A", (rank, tensor.shape[1])), ("B", (tensor.shape[0], rank)):
                factors[name.replace("weight", f"lora_{half}.weight")] = random.normal(0, 0.01, shape).astype("f4")
    save_file(factors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": rank, "lora_alpha": rank}))
    return folder


def seconds(backend, rows):
    feed, start = Feed.chain(backend.open(), list(range(rows)), 1 if rows == max(REPEATS) else rows), perf_counter()
    backend.forward(Pass([feed]))
    return perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+")
    parser.add_argument("--rank", type=int, default=16)
    results.add_option(parser)
    options, table = parser.parse_args(), []
    for name in options.models:
        plain = Model(LoadConfig(model=name))
        with tempfile.TemporaryDirectory() as folder:
            tuned = Model(LoadConfig(model=name, lora=write_lora(plain.checkpoint, options.rank, Path(folder))))
        table.append({"Model": Path(name).stem, "Rank": options.rank})
        for rows, repeats in REPEATS.items():
            shares = [seconds(plain.backend, rows) / seconds(tuned.backend, rows) for _ in range(repeats)]
            table[-1][f"{rows} row{'s' * (rows > 1)}"] = f"{median(shares):.2f}x"
    results.report(options.save, table)


if __name__ == "__main__":
    main()
