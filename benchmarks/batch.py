"""`forerun batch`: its speed beside `generate_batch` on MODEL. Its memory, and 20 kills, on a tiny random model."""

import argparse
import asyncio
import os
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import closing
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "tests"))

import results
from support.batches import answers_in, request, write_lines
from support.models import command, write_model
from support.servers import until, user

from forerun import LLM
from forerun.batch.answering import Answerer
from forerun.batch.lines import Source
from forerun.batch.plan import Plan
from forerun.batch.results import Results
from forerun.config import ServerConfig
from forerun.prompts import read_prompts

TOKENS = 48


def speed(folder, options):
    """Both are loaded before, and they take turns at going first."""
    prompts, seconds = [one.text for one in read_prompts(options.prompts) if len(one.text) < 400], Counter()
    llm, answerer = LLM(options.model), Answerer(ServerConfig(model=options.model, sampling="fixed"))
    loop = asyncio.Runner()
    for part in range(4):
        texts = prompts[part % 2 :: 2]
        path = write_lines(folder / "speed.jsonl", [request(text, text, max_tokens=TOKENS) for text in texts])

        async def batch():
            with Source(path).opened() as lines, closing(Results(folder / f"{part}", plan := Plan(lines, ""))) as out:  # noqa: B023
                async for result in answerer.results(plan.tasks(out.done)):
                    out.add(result)

        for name in ("python", "command")[:: 1 if part in (0, 3) else -1]:
            start = time.perf_counter()
            if name == "python":
                outputs = llm.generate_batch(list(map(user, texts)), TOKENS, progress=False)
            else:
                loop.run(batch())
            seconds[name] += time.perf_counter() - start
        assert answers_in(folder / f"{part}") == {text: one.text for text, one in zip(texts, outputs, strict=True)}
    return {"Its speed, as a share of `generate_batch`'s": f"{seconds['python'] / seconds['command']:.2f}x"}


def batch_of(folder, count, tokens):
    lines = [request(f"r{at}", f"{at} {'word ' * 30}", temperature=1, max_tokens=tokens) for at in range(count)]
    return command(
        "batch", write_lines(folder / "in.jsonl", lines), "-m", folder / "tiny", "--cache-gb", 0.005, "--out"
    )


def memory(folder):
    for count in 2000, 20_000:
        process = subprocess.Popen([*batch_of(folder, count, 2), folder / f"memory{count}"])
        yield f"Its most memory for {count:,} lines, MB", os.wait4(process.pid, 0)[2].ru_maxrss // 1024


def kills(folder):
    run, out, rng = batch_of(folder, 1000, 60), folder / "killed", random.Random(0)
    subprocess.run([*run, folder / "whole"], check=True)
    out.touch()
    for _ in range(20):
        size = out.stat().st_size + rng.randrange(30_000)
        with subprocess.Popen([*run, out]) as process:
            time.sleep(rng.random()) if rng.random() < 0.25 else until(lambda: out.stat().st_size > size)  # noqa: B023
            assert process.poll() is None, "it ended before its kill"
            process.kill()
    subprocess.run([*run, out], check=True)
    equal = len(answers_in(out).items() & answers_in(folder / "whole").items())
    return {"After 20 kills, ids that are there once, with an unbroken run's answer": f"{equal:,} of 1,000"}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("prompts", type=Path)
    results.add_option(parser)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        write_model((folder := Path(scratch)) / "tiny")
        # A child's memory is counted from its parent's, so that comes first.
        figures = dict(memory(folder)) | kills(folder) | speed(folder, options)
    results.report(options.save, [{"": name, "Measured": value} for name, value in figures.items()])


if __name__ == "__main__":
    main()
