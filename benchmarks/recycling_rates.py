"""Measures RANK_RATES of drafting/baselines/recycling.py, on prompts that no benchmark uses."""

import argparse
from pathlib import Path

from forerun.bench.race import Contender, batches, race
from forerun.config import EngineConfig, GenerationConfig, LoadConfig
from forerun.drafting.baselines.recycling import TEMPLATE, RecyclingDrafter
from forerun.prompts import read_prompts
from forerun.runtime.build import Builder
from forerun.runtime.model import Model


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--per-task", type=int, default=5)
    options = parser.parse_args()
    model = Model(LoadConfig(model=options.model))
    drafter = RecyclingDrafter(model.backend.vocab_size, memory=1)
    builder = Builder(EngineConfig(drafter="recycling", tree_nodes=len(TEMPLATE)))
    contender = Contender(builder, model, new_drafter=lambda with_table: drafter)
    for batch in batches(read_prompts(options.prompts), options.per_task, 1):
        race(model, {"recycling": contender}, batch, False, GenerationConfig(max_tokens=128))
    print(f"# {sum(tally.tokens for tally in contender.tallies.values())} tokens")
    for rates in drafter.rank_rates:
        # A later rank that seems to beat an earlier one is noise.
        print(f"{tuple(round(rate, 3) for rate in sorted(rates, reverse=True))},")


if __name__ == "__main__":
    main()
