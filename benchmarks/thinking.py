"""`auto` against plain decoding, step about, while a model thinks about maths. FORERUN_ISA chooses the kernels."""

import argparse
from pathlib import Path

import results
from networks import resumed_race

from forerun.bench.race import Contender, batches
from forerun.bench.report import rows_of
from forerun.config import EngineConfig, GenerationConfig, LoadConfig
from forerun.prompts import read_prompts
from forerun.runtime.build import Builder
from forerun.runtime.model import Model


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("prompts", type=Path)
    parser.add_argument("--count", type=int, default=4)
    parser.add_argument("--max-tokens", type=int, default=768)
    results.add_option(parser)
    options = parser.parse_args()
    model = Model(LoadConfig(model=options.model))
    contenders = {name: Contender(Builder(EngineConfig(drafter=name)), model, prefix_gb=4) for name in ("none", "auto")}
    maths = [prompt for prompt in read_prompts(options.prompts) if prompt.task.startswith("math")]
    config = GenerationConfig(max_tokens=options.max_tokens, think=True)
    resumed_race(model, contenders, batches(maths, options.count, 1), config)
    *_, plain, auto = rows_of({name: each.tallies for name, each in contenders.items()})
    row = {
        "Weights": Path(options.model).stem,
        "Kernels": f"`{model.backend.isa}`",
        "Tokens": f"{auto['tokens']:,}",
    }
    row |= {"Plain, tokens/s": f"{plain['tokens_per_second']:.1f}", "`auto`": f"{auto['tokens_per_second']:.1f}"}
    row |= {"Speed-up": f"{auto['speed_up']:.2f}x", "Tokens a step": f"{auto['tokens_per_step']:.2f}"}
    row |= {"Nodes": f"{auto['nodes_per_step']:.1f}", "Equal answers": f"{auto['equal']} of {auto['prompts']}"}
    results.report(options.save, [row])


if __name__ == "__main__":
    main()
