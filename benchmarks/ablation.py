"""Tokens per step of the `auto` drafter at a fixed tree size, with one part changed at a time."""

import argparse
from pathlib import Path

from forerun.bench.race import Runner, Tally, batches, race
from forerun.config import LoadConfig
from forerun.core.budget import FixedBudget
from forerun.core.engine import Engine
from forerun.drafters.auto import AutoDrafter, Use
from forerun.drafters.table_store import load_starter
from forerun.prompts import read_prompts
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

    def runner(without=Use(0), starter=True, reads_prompts=False):  # noqa: B008
        drafter = AutoDrafter(model.backend.vocab_size, Use.ALL & ~without)
        drafter.reads_prompts = reads_prompts
        load_starter(drafter.core, model.tokenizer.digest if starter else "")
        return Runner(Engine(model.backend, drafter, FixedBudget(options.nodes)))

    runners = {"everything": runner()}
    if options.temperature:
        runners["without NOISE"] = runner(Use.NOISE)
    else:
        parts = Use.COPIES, Use.LONGER_ORDERS, Use.SKIP, Use.RECENT, Use.REJECTED, Use.RUNNERS_UP, Use.SIBLING
        runners |= {f"without {part.name}": runner(part) for part in parts}
        runners |= {
            "without the starter table": runner(starter=False),
            "with the prompt's rows": runner(reads_prompts=True),
        }
    for batch in batches(read_prompts(options.prompts), options.per_task, 1):
        race(model, runners, batch, raw=False, max_tokens=128, temperature=options.temperature, seed=0)
    for name, each in runners.items():
        total = sum(each.tallies.values(), Tally())
        print(f"{name}: {total.tokens / total.steps:.3f} tokens/step over {total.tokens} tokens")


if __name__ == "__main__":
    main()
