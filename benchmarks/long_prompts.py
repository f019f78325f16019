"""Prompts, the 8-bit cache and prefixes on the disk, beside a release. Each side is a process, as in versus_release."""

import argparse
import os
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path
from statistics import mean
from tempfile import TemporaryDirectory
from time import perf_counter, sleep

import results
from versus_release import CURRENT, WARM_UP, worker

from forerun.config import DEFAULT_MODEL
from forerun.prompts import read_prompts

DISK = {"disk_cache_gb": 8, "learn": None}
PAUSE_SECONDS = 1  # for one side to finish writing before the other is timed


def race(sides, prompts, max_tokens):
    """Each side's answers. The order changes from prompt to prompt."""
    answers = defaultdict(list)
    for turn, prompt in enumerate(prompts):
        for name in list(sides)[:: -1 if turn % 2 else 1]:
            sleep(PAUSE_SECONDS)
            answers[name].append(sides[name]("generate", prompt, max_tokens=max_tokens, ignore_eos=True))
    return answers


def out_of_memory(home):
    """So that the prefixes really come from the disk."""
    for path in Path(home).glob("prefixes/**/*.p*"):
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts", type=Path)
    parser.add_argument("--release", type=Path, required=True, help="the folder that holds the release's package")
    parser.add_argument("--model", default=DEFAULT_MODEL)
    results.add_option(parser)
    options = parser.parse_args()
    articles = [prompt.text for prompt in read_prompts(options.prompts) if prompt.task == "summarization"]
    short, long = (
        [f"{start}. " + "\n\n".join(articles[start:])[:characters] for start in starts]
        for characters, starts in ((2150, range(2, 26, 2)), (17_900, (0, 27)))
    )
    plain, rows = {"model": options.model, "drafter": "none"}, []

    def add(what, answers, figure, digits=1):
        rows.append({"": what} | {name: f"{mean(map(figure, own)):.{digits}f}" for name, own in answers.items()})

    with ExitStack() as stack:
        home = stack.enter_context(TemporaryDirectory())
        sides = {
            "Release 0.2.0": stack.enter_context(worker(options.release.resolve(), plain)),
            "Now": stack.enter_context(worker(CURRENT, plain)),
            "8-bit cache": stack.enter_context(worker(CURRENT, plain | {"cache_type": "q8"})),
            "Disk cache": stack.enter_context(worker(CURRENT, plain | DISK, home)),
        }
        race(sides, [WARM_UP], 2)
        answers = race(sides, short, 32)
        tokens = mean(answer["prompt_tokens"] for answer in answers["Now"])
        add(f"A prompt of {tokens:.0f} tokens, s", answers, lambda one: one["whole"] - one["decode"], 2)
        add("A token after it, ms", answers, lambda one: 1000 * one["decode"] / 31)
        firsts, later = defaultdict(list), defaultdict(list)
        for prompt in long:
            for found, prompts, count in (firsts, [prompt], 1), (later, [prompt] * 4, 32):  # those resume from memory
                for name, own in race(sides, prompts, count).items():
                    found[name] += own
            sides = dict(reversed(sides.items()))
        tokens = mean(answer["prompt_tokens"] for answer in firsts["Now"])
        add(f"A prompt of {tokens:,.0f} tokens, s", firsts, lambda one: one["whole"])
        add("A token after it, ms", later, lambda one: 1000 * one["decode"] / 31)

        restarts = []
        for prompt, expected in zip(long, later["Now"][::4], strict=True):
            out_of_memory(home)
            start = perf_counter()
            with worker(CURRENT, plain | DISK, home) as ask:
                answer = ask("generate", prompt, max_tokens=32, ignore_eos=True)
                restarts.append(answer | {"with start": perf_counter() - start})
            if answer["ids"] != expected["ids"]:
                raise SystemExit("the answer after a restart differs")
        for what, key in (
            ("That prompt in a new process, s", "whole"),
            ("The same with the process's start, s", "with start"),
        ):
            add(what, {"Disk cache": restarts}, lambda one, key=key: one[key] - one["decode"], 2)
    results.report(options.save, rows)
    ids = [[one["ids"] for one in answers[name] + later[name]] for name in ("Release 0.2.0", "Now", "Disk cache")]
    if not ids[0] == ids[1] == ids[2]:
        raise SystemExit("the answers differ")


if __name__ == "__main__":
    main()
