"""The llama back end: what a step spends outside the library, and where drafting parts from plain decoding.

Its speed beside llama-server is `versus_llama.py --backend llama`. All of it runs on a GPU if the library has one.
"""

import argparse
import os
from pathlib import Path
from statistics import median
from time import perf_counter

import numpy as np
import results

from forerun.bench.machine import step_seconds
from forerun.bench.race import Contender, batches
from forerun.chat.request import ChatRequest
from forerun.config import EngineConfig, SamplingParams
from forerun.core.protocols import Feed, Pass
from forerun.core.request import Request
from forerun.prompts import read_prompts
from forerun.runtime.build import Builder
from forerun.runtime.job import Job
from forerun.runtime.model import Model

NODES, STEPS, ANSWER = 16, 40, 128


class Timed:
    """Stands in for the bindings. Only the pass and the wait for its logits count as the library's time."""

    def __init__(self, library):
        self.library, self.seconds = library, 0

    def __getattr__(self, name):
        def timed(*arguments):
            start = perf_counter()
            result = function(*arguments)
            self.seconds += perf_counter() - start
            return result

        function = getattr(self.library, name)
        setattr(self, name, timed if name in ("llama_decode", "llama_get_logits") else function)
        return getattr(self, name)


def started(model, prompt, max_tokens, sampling=None, **options):
    runner = Contender(Builder(EngineConfig(**options)), model).runner
    sampler, stop_ids = model.sampler(sampling or SamplingParams(), prompt), model.end_ids if max_tokens else ()
    request = Request(prompt, sampler, max_context=runner.max_context, max_tokens=max_tokens, stop_ids=stop_ids)
    runner.submit([job := Job(request)], lambda events: None)
    return runner, job


def steps(model, name, prompt):
    context, gpus = model.backend._context, model.backend.placement.offload.gpus
    context.library = timer = Timed(context.library)
    sampled = SamplingParams(temperature=0.8, top_k=40, top_p=0.9, seed=1)
    for kind, sampling, nodes in ("plain", None, 1), ("greedy", None, NODES), ("sampled", sampled, NODES):
        # A network's time is not the step's: the gate admits it only where it pays.
        options = {"tree_nodes": nodes, "heads": False} if nodes > 1 else {"drafter": "none"}
        runner, job = started(model, prompt, None, sampling, **options)
        outside, stats = [], job.request.stats
        while len(outside) < STEPS:
            drafted, start, timer.seconds = stats.drafted_tokens, perf_counter(), 0
            runner.step()
            if stats.steps > 1 and stats.drafted_tokens - drafted == nodes - 1:
                outside.append(perf_counter() - start - timer.seconds)
        runner.cancel([job])
        runner.step()
        yield {
            "Model": f"{name}, {model.backend.vocab_size:,} tokens" + "".join(f", on {gpu}" for gpu in gpus),
            "Step": f"{nodes} nodes, {kind}" if nodes > 1 else kind,
            "OMP_WAIT_POLICY": os.environ.get("OMP_WAIT_POLICY", ""),
            "Outside the library, ms": f"{1e3 * median(outside):.2f}",
        }


def logits_along(backend, prompt, answer, rows):
    """The logits at each token of the answer, when the library is given so many rows at a time."""
    cache, found = backend.open(), []
    for start in range(0, len(prompt) - 1, backend.prefill_rows):
        chunk = prompt[:-1][start : start + backend.prefill_rows]
        backend.forward(Pass([Feed.chain(cache, chunk, 0)]))
        backend.commit(cache, list(range(len(chunk))))
    for start in range(0, len(answer), rows):
        chunk = (prompt[-1:] + answer[:-1])[start : start + rows]
        found.append(np.array(backend.forward(Pass([Feed.chain(cache, chunk, len(chunk))])).logits))
        backend.commit(cache, list(range(len(chunk))))
    return np.concatenate(found)


def ties(model, name, prompts):
    """The library's own rounding is how far the gap between the two best tokens moves if it reads a text at once."""
    gaps, shifts = [], []
    for prompt in prompts:
        answers = []
        for options in {"drafter": "none"}, {"tree_nodes": 8}:
            runner, job = started(model, prompt, ANSWER, **options)
            while runner.busy:
                runner.step()
            answers.append(job.request.answer)
        plain, drafted = answers
        alone, together = (logits_along(model.backend, prompt, plain, rows) for rows in (1, ANSWER))
        best = np.argsort(-alone)[:, :2]
        shifts += np.abs(np.diff(np.take_along_axis(alone - together, best, 1))).ravel().tolist()
        if (
            at := next((at for at, pair in enumerate(zip(plain, drafted, strict=False)) if len(set(pair)) > 1), None)
        ) is not None:
            gaps.append(abs(alone[at, plain[at]] - alone[at, drafted[at]]))
    yield {
        "Model": name,
        "Answers that part": f"{len(gaps)} of {len(prompts)}",
        "The widest gap between the two logits there": f"{max(gaps, default=0):.3f}",
        "How far the library's rounding moves such a gap: median": f"{median(shifts):.3f}",
        "Most": f"{max(shifts):.3f}",
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=("costs", "steps", "ties"))
    parser.add_argument("prompts")
    parser.add_argument("ggufs", nargs="+", help="random_models.py writes them in real shapes")
    parser.add_argument("--per-task", type=int, default=2)
    results.add_option(parser)
    options, rows = parser.parse_args(), []
    for path in map(Path, options.ggufs):
        model = Model(EngineConfig(model=path, backend="llama"))
        asked = [batch[0].messages() for batch in batches(read_prompts(Path(options.prompts)), options.per_task, 1)]
        prompts = [model.encode(ChatRequest(one) if model.template.source else one[-1]["content"]) for one in asked]
        if options.what == "costs":
            rows.append(
                {"ms, by nodes": path.stem}
                | {str(size): round(1e3 * time) for size, time in step_seconds(model.backend).items()}
            )
        else:
            rows += steps(model, path.stem, prompts[0]) if options.what == "steps" else ties(model, path.stem, prompts)
    results.report(options.save, rows)


if __name__ == "__main__":
    main()
