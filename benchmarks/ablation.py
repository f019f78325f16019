"""Tokens per step of the `auto` drafter at a fixed tree size, with one part changed at a time."""

import argparse
from pathlib import Path

from forerun.bench.race import Contender, Tally, batches, race
from forerun.config import EngineConfig, GenerationConfig, LoadConfig
from forerun.drafting.auto import AutoDrafter, Use
from forerun.prompts import read_prompts
from forerun.runtime.build import Builder
from forerun.runtime.model import Model


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--per-task", type=int, default=3)
    parser.add_argument("--nodes", type=int, default=8)
    parser.add_argument("--temperature", type=float, default=0, help="above 0, only the sampler's noise is ablated")
    options = parser.parse_args()
    model = Model(LoadConfig(model=options.model, quant="q8"))

    def contender(without=Use(0), starter=True, reads_prompts=False):  # noqa: B008
        def new_drafter(table):
            uses = Use.ALL & ~without
            return AutoDrafter(model.backend.vocab_size, uses, table=table, reads_prompts=reads_prompts)

        builder = Builder(EngineConfig(tree_nodes=options.nodes))
        return Contender(builder, model, starter=starter, new_drafter=new_drafter)

    contenders = {"everything": contender()}
    if options.temperature:
        contenders["without NOISE"] = contender(Use.NOISE)
    else:
        parts = Use.COPIES, Use.LONGER_ORDERS, Use.SKIP, Use.RECENT, Use.REJECTED, Use.RUNNERS_UP, Use.SIBLING
        contenders |= {f"without {part.name}": contender(part) for part in parts}
        contenders |= {
            "without the starter table": contender(starter=False),
            "with the prompt's rows": contender(reads_prompts=True),
        }
    for batch in batches(read_prompts(options.prompts), options.per_task, 1):
        race(model, contenders, batch, False, GenerationConfig(max_tokens=128, temperature=options.temperature, seed=0))
    for name, each in contenders.items():
        total = sum(each.tallies.values(), Tally())
        print(f"{name}: {total.tokens / total.steps:.3f} tokens/step over {total.tokens} tokens")


if __name__ == "__main__":
    main()
