"""A later start and its first grammar, beside a release. The model should have a large vocabulary and few layers."""

import argparse
import os
import subprocess
import sys
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import results
from versus_release import CURRENT

PROGRAM = """
import sys, time
start = time.perf_counter()
from forerun import LLM
llm, chat = LLM(sys.argv[1], progress=False), [{"role": "user", "content": "Why is the sky blue?"}]
llm.generate(chat, 1)
first = time.perf_counter()
llm.generate(chat, 1, response_format={"type": "object"})
print(first - start, time.perf_counter() - first)
"""


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--release", type=Path, required=True, help="the folder that holds the release's package")
    results.add_option(parser)
    options = parser.parse_args()
    sides = {"Release 0.2.0": options.release.resolve(), "Now": CURRENT}
    timings = {name: [] for name in sides}
    with TemporaryDirectory() as homes:
        for _ in range(6):
            for name, folder in sides.items():
                environment = os.environ | {"PYTHONPATH": str(folder), "FORERUN_HOME": f"{homes}/{name}"}
                output = subprocess.check_output([sys.executable, "-c", PROGRAM, options.model], env=environment)
                timings[name].append(list(map(float, output.split())))
    rows = [
        {"": what} | {name: f"{median(one[at] for one in own[1:]):.1f}" for name, own in timings.items()}
        for at, what in enumerate(["A later start with 262,144 tokens, to the first token, s", "Its first grammar, s"])
    ]
    results.report(options.save, rows)


if __name__ == "__main__":
    main()
