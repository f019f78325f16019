"""SIMULATED speed-ups on machines that are not at hand. See docs/benchmarks.md.

The model, the drafter, the gate and the budget all really run. Only the clock is made up: a pass of the model takes the
time that a machine's cores, arithmetic and bandwidth give it. All else takes the time that it does here.
"""

import argparse
import json
import math
from pathlib import Path
from time import thread_time
from typing import NamedTuple
from unittest.mock import patch

import results
from networks import resumed_race

from forerun.bench.race import Contender, Tally, batches
from forerun.config import EngineConfig, GenerationConfig, LoadConfig
from forerun.prompts import read_prompts
from forerun.runtime.build import Builder
from forerun.runtime.model import Model

# SmolLM2-1.7B at Q4_K_M, after the 256 tokens of the measured curves.
WEIGHTS_GB, CACHE_GB_A_TOKEN, CONTEXT = 1.06, 196_608e-9, 256
ATTENTION = 1 / 6000  # what each cached token adds to a row's arithmetic
# Reading and arithmetic add as a norm of this order: 1 would be their sum, and infinity the larger. It fits best
# the curves in results/measured.json, and owes nothing to the speed-ups there.
OVERLAP = 2.75
LOOPS, LOOP_MS = 200, 0.001  # in a pass; what one loses for each doubling of the threads
SCALING = 0.95  # of a core's speed, that is left after each doubling past two


class Machine(NamedTuple):
    cores: int
    row_ms: float  # of one core
    gb_per_second: float

    def step_ms(self, rows, context=CONTEXT):
        doublings = math.log2(self.cores)
        reading = 1000 * (WEIGHTS_GB + CACHE_GB_A_TOKEN * context) / self.gb_per_second
        row = self.row_ms * (1 + ATTENTION * (context - CONTEXT)) / (self.cores * SCALING ** (doublings - 1))
        return (reading**OVERLAP + (rows * row) ** OVERLAP) ** (1 / OVERLAP) + LOOPS * LOOP_MS * doublings

    @classmethod
    def of(cls, curve):
        """Two cores, from the two ends of their curve alone."""
        return cls(2, 2 * curve["32"] / 32, 1000 * (WEIGHTS_GB + CACHE_GB_A_TOKEN * CONTEXT) / curve["1"])


# A server's core is the Ice Lake's, and the others run at higher clocks. Memory sustains about two thirds of its peak.
ESTIMATES = {
    "Laptop: 8 cores, AVX2": Machine(8, 18, 55),
    "Desktop: 16 cores, AVX-512 VNNI": Machine(16, 9, 60),
    "Server: 32 cores, AVX-512 VNNI": Machine(32, 11.5, 200),
}


class Clock:
    def __init__(self, backend):
        self.machine, self._ahead, self._forward = None, 0.0, backend.forward
        backend.forward = self._timed_forward

    def __call__(self):
        return thread_time() + self._ahead

    def _timed_forward(self, work):
        start, [feed] = thread_time(), work.feeds
        result = self._forward(work)
        if self.machine:
            self._ahead += self.machine.step_ms(len(feed.tokens), feed.cache.length) / 1000 - (thread_time() - start)
        return result

    def contender(self, model, machine, heads):
        contender = Contender(Builder(EngineConfig(heads=None if heads else False)), model, prefix_gb=4)
        step, contender.plain_seconds = contender.runner.step, 0.0

        def on_machine():
            self.machine, slots = machine, list(contender.runner.engine.scheduler.slots)
            made = [slot.request.stats.decoded_tokens for slot in slots]
            step()
            for slot, before in zip(slots, made, strict=True):
                tokens = slot.request.stats.decoded_tokens - before
                contender.plain_seconds += tokens * machine.step_ms(1, len(slot.request.tokens)) / 1000
            self.machine = None

        contender.runner.step = on_machine
        return contender


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="SmolLM2-1.7B-Instruct at Q4_K_M")
    parser.add_argument("prompts", type=Path)
    parser.add_argument("--per-task", type=int, default=2, help="for the estimates")
    results.add_option(parser)
    options = parser.parse_args()
    model, prompts = Model(LoadConfig(model=options.model)), read_prompts(options.prompts)
    clock, measured = Clock(model.backend), json.loads((results.FOLDER / "measured.json").read_text())
    cases = {name: (Machine.of(one["step_ms"]), one["heads"], one["per_task"]) for name, one in measured.items()}
    cases |= {name: (machine, True, options.per_task) for name, machine in ESTIMATES.items()}
    contenders = {name: clock.contender(model, machine, heads) for name, (machine, heads, _) in cases.items()}
    with (
        patch("forerun.core.engine.perf_counter", clock),
        patch("forerun.drafting.rounds.perf_counter", clock),
        patch("forerun.bench.race.perf_counter", clock),
    ):
        for per_task in sorted({case[2] for case in cases.values()}):  # each has the prompts that it was measured on
            own = {name: contenders[name] for name, case in cases.items() if case[2] == per_task}
            resumed_race(model, own, batches(prompts, per_task, 1), GenerationConfig(max_tokens=128))

    rows = []
    for name, (machine, _, _) in cases.items():
        tally, known = sum(contenders[name].tallies.values(), Tally()), measured.get(name)
        row = {"Machine": name, "GB/s": round(machine.gb_per_second), "A row, ms": f"{machine.step_ms(64) / 64:.1f}"}
        row |= {"Nodes": f"{tally.nodes / tally.steps:.1f}", "Tokens/s": round(tally.tokens / tally.seconds)}
        row["Simulated speed-up"] = f"{contenders[name].plain_seconds / tally.seconds:.2f}x"
        if known:
            error = max(abs(machine.step_ms(int(nodes)) / ms - 1) for nodes, ms in known["step_ms"].items())
            row |= {"Measured": f"{known['speed_up']:.2f}x", "The curve's worst error": f"{error:.0%}"}
        rows.append(row)
    results.report(options.save, rows)


if __name__ == "__main__":
    main()
