"""What one key's large requests do to another key's stream, for each route.

    python benchmarks/isolation.py MODEL

One key streams an answer with drafting off, so that a token is a pass. The other sends a dozen large requests at once,
and hangs up after some seconds. It needs the development install, as it shares the tests' helpers.
"""

import argparse
import json
import statistics
import sys
import tempfile
import time
from contextlib import ExitStack, closing
from itertools import pairwise
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support.loads import bodies_with, cpu_seconds, memory_mb
from support.servers import COMPLETE, serving

from forerun.bench.machine import cpu_name

STREAM = {"prompt": "Once upon a time", "max_tokens": 4000, "ignore_eos": True, "draft": False, "stream": True}


def watch(server, route, body, options):
    """The milliseconds between the stream's tokens, the peak of memory, and the CPU's use after the hang-up."""
    with ExitStack() as stack:
        stream = stack.enter_context(closing(server.send(COMPLETE, STREAM, Authorization="Bearer bob"))).getresponse()
        times, peak, data = [], 0, json.dumps(body)
        for _ in range(10):
            stream.readline()
        for _ in range(options.requests if route else 0):
            stack.enter_context(closing(server.send(route, data)))
        start = time.perf_counter()
        while time.perf_counter() < start + options.seconds:
            if stream.readline().strip():
                times.append(time.perf_counter())
                peak = max(peak, memory_mb(server)) if len(times) % 5 == 0 else peak
    time.sleep(1)
    used = cpu_seconds(server)
    time.sleep(1)
    return [1000 * (after - before) for before, after in pairwise(times)], peak, cpu_seconds(server) - used


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--characters", type=int, default=300_000, help="ten times a coding agent's first prompt")
    parser.add_argument("--requests", type=int, default=12)
    parser.add_argument("--seconds", type=float, default=3)
    parser.add_argument("--threads", type=int)
    options = parser.parse_args()
    source = Path(__file__).read_text()
    text = (source * (options.characters // len(source) + 1))[: options.characters]
    flags = ["--api-key", "ann", "--api-key", "bob", *(["--threads", options.threads] if options.threads else [])]
    with tempfile.TemporaryDirectory() as home, serving(Path(home), options.model, *flags, key="ann") as server:
        print(f"{cpu_name()}\n\n| Route | Between tokens, median ms | Longest | Peak MB | CPU after the hang-up |")
        for route, body in {None: None, **bodies_with(text)}.items():
            gaps, peak, busy = watch(server, route, body, options)
            figures = f"{statistics.median(gaps):.0f} | {max(gaps):.0f} | {peak:,.0f} | {max(busy, 0):.0%}"
            print(f"| {route or 'None'} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
