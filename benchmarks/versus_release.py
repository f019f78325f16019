"""This tree beside an earlier release: whether the token ids are equal, and how the speeds compare.

Each runs in a process of its own, through the public API alone, from an empty FORERUN_HOME, and stores no table.
Install the release with `pip install --no-deps --target FOLDER CHECKOUT`.
"""

import argparse
import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
from functools import partial
from itertools import zip_longest
from pathlib import Path
from time import perf_counter, sleep

CURRENT = Path(__file__).resolve().parents[1] / "src"
SEEDED = {"temperature": 0.8, "seed": 1, "top_k": 50, "top_p": 0.95, "repetition_penalty": 1.1}
WARM_UP = "Name three rivers, and say where each one flows."
FRESH_NODES = 8
PAUSE_SECONDS = 0.1  # for the other process's threads to stop spinning


def work(settings):
    """Answers the requests on standard input, a JSON line each."""
    import forerun

    print(json.dumps(forerun.__file__), flush=True)
    load = partial(forerun.LLM, **{"backend": "native", "learn": False, "progress": False} | settings)
    llm = load()
    for line in sys.stdin:
        method, prompt, options = json.loads(line)
        messages = [{"role": "user", "content": prompt}]
        if method == "afresh":
            llm.close()
            for table in Path(os.environ["FORERUN_HOME"]).glob("tables/*.npz") if options.pop("first") else ():
                table.unlink()
            start = perf_counter()
            llm, first = load(tree_nodes=FRESH_NODES), perf_counter()
            output = llm.generate(messages, **options)
        elif method == "generate":
            start = perf_counter()
            output = llm.generate(messages, **options)
            first = start + output.stats.prefill_seconds  # a caller cannot see when the first token came
        else:
            start = perf_counter()
            stream = llm.stream(messages, **options)
            next(stream, None)
            first = perf_counter()
            for _ in stream:
                pass
            output = stream.output
        end = perf_counter()
        answer = {"ids": output.token_ids, "steps": output.stats.steps, "decode": end - first, "whole": end - start}
        print(json.dumps(answer | {"prompt_tokens": output.stats.prompt_tokens}), flush=True)


@contextlib.contextmanager
def worker(folder, settings, home=None):
    """Yields a function that has the Forerun in `folder` answer a prompt."""
    with tempfile.TemporaryDirectory() as empty:
        environment = os.environ | {"PYTHONPATH": str(folder), "FORERUN_HOME": home or empty}
        command = [sys.executable, __file__, "--worker", json.dumps(settings)]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment) as process:

            def read():
                return json.loads(process.stdout.readline() or sys.exit(f"the Forerun in {folder} failed"))

            def ask(method, prompt, **options):
                process.stdin.write(json.dumps([method, prompt, options]).encode() + b"\n")
                process.stdin.flush()
                return read()

            if not (found := Path(read()).resolve()).is_relative_to(folder):
                process.kill()
                sys.exit(f"Python imports {found}, and not a Forerun in {folder}")
            yield ask


@contextlib.contextmanager
def both(options, model, quant):
    settings = {"model": model, "quant": quant, "threads": options.threads, "drafter": options.drafter}
    with worker(options.release.resolve(), settings) as release, worker(options.current.resolve(), settings) as current:
        yield {"release": release, "current": current}


def read_prompts(path, count):
    """Evenly spaced ones, from Spec-Bench's JSONL, {"prompt": ...} lines or plain text."""
    prompts = [line for line in path.read_text("utf-8-sig").split("\n") if line.strip()]
    if path.suffix == ".jsonl":
        prompts = [record.get("prompt") or record["turns"][0] for record in map(json.loads, prompts)]
    count = min(count, len(prompts))
    if count < 1:
        sys.exit("there are no prompts to answer")
    return [prompts[at * len(prompts) // count] for at in range(count)]


def tokens(options, prompts):
    """Compare token ids, greedy and seeded."""
    differing = 0
    for model in options.models:
        for quant in [None] if model.lower().endswith(".gguf") else options.quants:
            with both(options, model, quant) as sides:
                for mode, sampling in ("greedy", {}), ("seeded", SEEDED):
                    equal = total = 0
                    for number, prompt in enumerate(prompts, 1):
                        old, new = (
                            ask("generate", prompt, max_tokens=options.max_tokens, **sampling)["ids"]
                            for ask in sides.values()
                        )
                        equal, total = equal + (old == new), total + len(old)
                        if old != new:
                            same = next(at for at, (a, b) in enumerate(zip_longest(old, new)) if a != b)
                            print(f"  prompt {number} differs after {same} tokens")
                    differing += len(prompts) - equal
                    label = f"{model}, {quant or 'as stored'}, {mode}"
                    print(f"{label}: {equal}/{len(prompts)} answers equal, {total} tokens", flush=True)
    return differing


def speed(options, prompts):
    """Time a drafter, with the two taking turns."""
    import cpuinfo

    print(f"{options.model}, {options.quant}; {cpuinfo.get_cpu_info().get('brand_raw', 'unknown CPU')}", flush=True)
    differing = 0
    for method in "generate", "stream":
        with both(options, options.model, options.quant) as sides:  # new ones, which have seen no prompt
            answers = {name: [] for name in sides}
            for turn, prompt in enumerate([WARM_UP, *prompts]):
                for name in sorted(sides, reverse=turn % 2 == 1):
                    sleep(PAUSE_SECONDS)
                    answers[name].append(sides[name](method, prompt, max_tokens=options.max_tokens))
        differing += report(method, answers["release"][1:], answers["current"][1:])
    return differing


def starts(options, prompts):
    """Give each prompt a fresh drafter, and compare the tokens of a step and the time to start."""
    answers = {}
    with both(options, options.model, options.quant) as sides:
        for name, ask in sides.items():
            limit = {"max_tokens": options.max_tokens}
            answers[name] = own = [ask("afresh", text, first=not at, **limit) for at, text in enumerate(prompts)]
            tokens, steps = sum(len(one["ids"]) - 1 for one in own), sum(one["steps"] for one in own)
            first, *later = (one["whole"] - one["decode"] for one in own)
            print(
                f"{name}: {tokens} tokens, {tokens / steps:.3f} a step with {FRESH_NODES} nodes; "
                f"the first start took {first:.2f} s, and later ones {statistics.median(later or [first]):.2f} s"
            )
    return sum(old["ids"] != new["ids"] for old, new in zip(*answers.values(), strict=True))


def report(method, release, current):
    """Prints the speeds, and returns how many answers differed."""

    def rate(answers, unit):
        # The prompt's pass yields the first token.
        count = sum(len(answer["ids"]) - (unit != "whole") for answer in answers)
        return count / sum(answer[unit] for answer in answers) if count else float("nan")

    pairs = list(zip(release, current, strict=True))
    equal = sum(old["ids"] == new["ids"] for old, new in pairs)
    print(
        f"{method}: {equal}/{len(pairs)} answers equal, {sum(len(answer['ids']) for answer in release)} tokens; "
        f"tokens/step: release {rate(release, 'steps'):.2f}, current {rate(current, 'steps'):.2f}"
    )
    for unit, label in ("decode", "decode only"), ("whole", "whole call"):
        old, new = rate(release, unit), rate(current, unit)
        ratios = [rate([b], unit) / rate([a], unit) for a, b in pairs if a["steps"] and b["steps"]] or [float("nan")]
        print(
            f"  {label:11}  release {old:6.2f} tokens/s, current {new:6.2f}: {new / old:.3f}x; "
            f"by prompt {min(ratios):.2f} to {max(ratios):.2f}, median {statistics.median(ratios):.3f}",
            flush=True,
        )
    old, new = (sum(answer["whole"] - answer["decode"] for answer in answers) for answers in (release, current))
    print(f"  prompts      release {old:6.2f} s, current {new:6.2f}: {old / new:.3f}x", flush=True)
    return len(pairs) - equal


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parts = parser.add_subparsers(required=True)
    for part, count, max_tokens in (tokens, 6, 64), (speed, 30, 128), (starts, 30, 128):
        own = parts.add_parser(part.__name__, help=part.__doc__)
        own.set_defaults(part=part)
        add = own.add_argument
        add("--release", type=Path, required=True, help="the folder that holds the release's package")
        add("--current", type=Path, default=CURRENT, help="default: this tree's")
        add("--prompts", type=Path, required=True)
        add("--count", type=int, default=count, help="how many of the prompts (default: %(default)s)")
        add("--max-tokens", type=int, default=max_tokens)
        add("--threads", type=int)
        add("--drafter", default="auto")
        if part is tokens:
            add("--models", nargs="+", default=["HuggingFaceTB/SmolLM2-135M-Instruct"], help="a .gguf runs as stored")
            add("--quants", nargs="+", default=["none", "q8", "q4"])
        else:
            add("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
            add("--quant", default="q8", help="none for a GGUF file")
    options = parser.parse_args()
    return 1 if options.part(options, read_prompts(options.prompts, options.count)) else 0


if __name__ == "__main__":
    sys.exit(work(json.loads(sys.argv[2])) if sys.argv[1:2] == ["--worker"] else main())
