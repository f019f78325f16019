"""Prompts, the 8-bit cache and prefixes on the disk, beside a release. Each side is a process, as in versus_release."""

import argparse
import os
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path
from statistics import mean
from tempfile import TemporaryDirectory
from time import sleep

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


def row(what, answers, figure, digits=1):
    return {"": what} | {name: f"{mean(map(figure, own)):.{digits}f}" for name, own in answers.items()}


def speed(options, short, long):
    plain = {"model": options.model, "drafter": "none"}
    with ExitStack() as stack:
        sides = {
            "Release 0.2.0": stack.enter_context(worker(options.release.resolve(), plain)),
            "Now": stack.enter_context(worker(CURRENT, plain)),
            "8-bit cache": stack.enter_context(worker(CURRENT, plain | {"cache_type": "q8"})),
            "Disk cache": stack.enter_context(worker(CURRENT, plain | DISK)),
        }
        race(sides, [WARM_UP], 2)
        answers, firsts, later = race(sides, short, 32), defaultdict(list), defaultdict(list)
        for prompt in long:
            for found, prompts, count in (firsts, [prompt], 1), (later, [prompt] * 4, 32):  # those resume from memory
                for name, own in race(sides, prompts, count).items():
                    found[name] += own
            sides = dict(reversed(sides.items()))
    ids = [[one["ids"] for one in answers[name] + later[name]] for name in ("Release 0.2.0", "Now", "Disk cache")]
    if not ids[0] == ids[1] == ids[2]:
        raise SystemExit("the answers differ")
    few, many = (mean(answer["prompt_tokens"] for answer in own["Now"]) for own in (answers, firsts))
    return [
        row(f"A prompt of {few:.0f} tokens, s", answers, lambda one: one["whole"] - one["decode"], 2),
        row("A token after it, ms", answers, lambda one: 1000 * one["decode"] / 31),
        row(f"A prompt of {many:,.0f} tokens, s", firsts, lambda one: one["whole"]),
        row("A token after it, ms", later, lambda one: 1000 * one["decode"] / 31),
    ]


def restart(options, long):
    runs = [], []
    with TemporaryDirectory() as home:
        for prompt in long:
            for run in runs:
                out_of_memory(home)
                with worker(CURRENT, {"model": options.model} | DISK, home) as ask:
                    run.append(ask("generate", prompt, max_tokens=1) | {"ids": ask("generate", prompt)["ids"]})
    if [one["ids"] for one in runs[0]] != [one["ids"] for one in runs[1]]:
        raise SystemExit("the answers differ")
    names = "Its first token in a new process, the first time, s", "The same, once it is on the disk, s"
    return [row(name, {"Disk cache": run}, lambda one: one["whole"], 2) for name, run in zip(names, runs, strict=True)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts", type=Path)
    which = parser.add_mutually_exclusive_group(required=True)
    which.add_argument("--release", type=Path, help="the folder that holds the release's package")
    which.add_argument("--restart", action="store_true", help="time a new process that has the prompt on the disk")
    parser.add_argument("--model", default=DEFAULT_MODEL)
    results.add_option(parser)
    options = parser.parse_args()
    articles = [prompt.text for prompt in read_prompts(options.prompts) if prompt.task == "summarization"]
    short, long = (
        [f"{start}. " + "\n\n".join(articles[start:])[:characters] for start in starts]
        for characters, starts in ((2150, range(2, 26, 2)), (17_900, (0, 27)))
    )
    results.report(options.save, restart(options, long) if options.restart else speed(options, short, long))


if __name__ == "__main__":
    main()
