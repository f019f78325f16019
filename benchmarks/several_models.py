"""Two models on one server: mixed load with memory for only one, and what one costs the other's stream.

The mixed load swaps FIRST and SECOND under `--memory-gb`. Then STREAMED streams, with drafting off, on a server with
room for all: alone, beside SECOND idle, and while SECOND loads.
"""

import argparse
import random
import statistics
import sys
import tempfile
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import pairwise
from pathlib import Path
from time import perf_counter

sys.path.append(str(Path(__file__).parents[1] / "tests"))

import psutil
import results
from support.servers import COMPLETE, serving, until

from forerun import LLM, storage
from forerun.prompts import built_in, read_prompts

TOKENS = 6
warnings.filterwarnings("ignore", "a string is continued")


def mixed_load(home, options):
    names, rng = (options.first, options.second), random.Random(0)
    prompts = [prompt.text[:60] for prompt in read_prompts(built_in("warm"))[:25]]
    asked = [(rng.choice(names), rng.choice(prompts), rng.randrange(4)) for _ in range(options.requests)]
    with serving(home, *names, "--memory-gb", options.memory_gb) as server, ThreadPoolExecutor(33) as clients:
        process, sizes, done = psutil.Process(server.process.pid), [], threading.Event()

        def watch():
            while not done.wait(0.02):
                sizes.append(process.memory_info().rss)

        def ask(one):
            body = dict(zip(("model", "prompt", "seed"), one, strict=True), temperature=1, max_tokens=TOKENS)
            status, _, reply = server.exchange(COMPLETE, body)
            return reply["choices"][0]["text"] if status == 200 else None

        clients.submit(watch)
        answers = list(clients.map(ask, asked))
        done.set()
        swaps = server.log.read_text().count("to make room")
    expected = {}
    for name in names:
        own = sorted({one for one in asked if one[0] == name})
        seeds, llm = [{"seed": seed} for *_, seed in own], LLM(name, drafter="none", sampling="model", progress=False)
        outputs = llm.generate_batch([prompt for _, prompt, _ in own], TOKENS, 1, per_prompt=seeds)
        expected |= {one: output.text for one, output in zip(own, outputs, strict=True)}
    equal = sum(answer == expected[one] for one, answer in zip(asked, answers, strict=True))
    return {
        "Answers equal to that model's alone": f"{equal:,} of {len(asked):,}",
        "Errors": answers.count(None),
        "Swaps": swaps,
        "The process's most memory, GB": f"{max(sizes) / 1e9:.2f} of {options.memory_gb}",
    }


def gaps_of(server, model, meanwhile=None):
    """The seconds between a stream's tokens."""
    body = {"model": model, "prompt": "Once", "max_tokens": 60, "ignore_eos": True, "stream": True, "draft": False}
    with (
        closing(server.send(COMPLETE, body | {"temperature": 0, "logprobs": 0})) as connection,
        ThreadPoolExecutor() as aside,
    ):
        times = []
        for line in connection.getresponse():
            times += [perf_counter()] * line.startswith(b"data: {")
            if meanwhile and len(times) == 5 and line.strip():
                aside.submit(meanwhile)
    return [later - earlier for earlier, later in pairwise(times[1:-1])]


def neighbours(home, options):
    with serving(home, options.streamed, options.second) as server:

        def load():
            server.ollama.generate(options.second)

        alone, beside, stalls = [], [], []
        gaps_of(server, options.streamed)
        for _ in range(options.rounds):
            alone += gaps_of(server, options.streamed)
            stalls.append(max(gaps_of(server, options.streamed, load)))
            beside += gaps_of(server, options.streamed)
            unloads = server.log.read_text().count("is unloaded")
            server.ollama.generate(options.second, keep_alive=0)
            until(lambda: server.log.read_text().count("is unloaded") > unloads)  # noqa: B023
    step = statistics.median(alone)
    return {
        "A step alone, ms": f"{1000 * step:.1f}",
        "Beside an idle model, ms": f"{1000 * statistics.median(beside):.1f}",
        "The longest while another loads, ms": f"{1000 * statistics.median(stalls):.1f}",
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name in "first", "second", "streamed":
        parser.add_argument(name)
    parser.add_argument("--memory-gb", type=float, required=True)
    parser.add_argument("--requests", type=int, default=2000)
    parser.add_argument("--rounds", type=int, default=5)
    results.add_option(parser)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        for name in "weights", "models":  # so that nothing is converted again
            (storage.home() / name).mkdir(parents=True, exist_ok=True)
            Path(scratch, name).symlink_to(storage.home() / name)
        figures = (mixed_load(Path(scratch), options) if options.requests else {}) | neighbours(Path(scratch), options)
    results.report(options.save, [{"": name, "Measured": value} for name, value in figures.items()])


if __name__ == "__main__":
    main()
