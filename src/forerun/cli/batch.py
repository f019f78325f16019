"""`forerun batch`."""

import argparse
import asyncio
import json
import os
import warnings
from collections.abc import Callable, Iterable
from contextlib import aclosing, closing
from dataclasses import replace
from importlib.util import find_spec
from typing import Any

from forerun.api.schemas import read_format
from forerun.batch.answering import Answerer
from forerun.batch.lines import Lines, Source
from forerun.batch.plan import Plan, Task, what_answers
from forerun.batch.results import Results
from forerun.cli.answering import generation_options, opening
from forerun.cli.terminal import note
from forerun.config import ServerConfig
from forerun.errors import InputError, check_number
from forerun.progress import progress_bar
from forerun.server.names import listed_as

_CPUS_ON_RAY = 4  # for each worker
_MOST_WARNINGS = 20


def batch(options: argparse.Namespace) -> int:
    given = generation_options(options)
    opening(options.system, options.raw)
    _check_ray(options)
    schema, _ = read_format(given.pop("response_format"))
    source = Source(options.requests, given, options.system, schema, options.raw)
    with source.opened() as lines:
        named = {} if "model" in options else _model_named_in(lines)
        config = ServerConfig.among(vars(options), think=True, **named)
        plan = Plan(lines, what_answers(config))
        with closing(Results(options.out, plan)) as results:
            if (earlier := results.outcomes.total()) < len(plan.keys):
                _answer(plan, results, config, options)
    outcomes = results.outcomes
    counts = f"{outcomes['answered'] + outcomes['cut off']:,} answered"
    counts += f", {outcomes['cut off']:,} of them cut off at the limit of tokens" * bool(outcomes["cut off"])
    counts += f"; {outcomes['failed']:,} failed, and each has its error there" * bool(outcomes["failed"])
    note(f"{options.out}: {counts}" + f" ({earlier:,} from an earlier run)" * bool(earlier))
    return int(bool(outcomes["failed"]))


def _check_ray(options: argparse.Namespace) -> None:
    check_number("gpus", options.gpus, 0, 1024)
    if options.gpus and not options.ray:
        raise InputError("--gpus needs --ray")
    if options.ray and not (find_spec("ray") and find_spec("pyarrow")):
        raise InputError("--ray needs Ray Data: install Forerun's extra 'ray'")


def _model_named_in(lines: Lines) -> dict[str, str]:
    """That of the first request, if this machine has it."""
    body = next((line.body for line in map(lines.at, lines.places()) if line.body), "{}")
    listed = isinstance(name := json.loads(body).get("model"), str) and listed_as(name)
    return {"model": listed} if listed else {}


def _whole_paths(config: ServerConfig) -> dict[str, Any]:
    """A worker has another current folder."""
    given = {name: getattr(config, name) for name in ("model", "lora", "heads", "draft_model", "chat_template")}
    return {name: os.path.abspath(path) for name, path in given.items() if path and os.path.exists(path)}


def _answer(plan: Plan, results: Results, config: ServerConfig, options: argparse.Namespace) -> None:
    answerer, warned = None if options.ray else Answerer(config), set[str]()
    with progress_bar("Answering", total=len(plan.keys), initial=results.outcomes.total(), unit="line") as bar:

        def keep(result: bytes) -> None:
            for name in results.add(result).unused:
                if name not in warned and len(warned) < _MOST_WARNINGS:
                    warned.add(name)
                    warnings.warn(f"a request's field {name[:80]} is not used; each result lists its own", stacklevel=1)
            bar.update()

        if answerer:
            with closing(answerer):
                asyncio.run(_here(answerer, plan.tasks(results.done), keep))
            return
        from forerun.batch.on_ray import results_on_ray  # slow to import

        own = replace(config, threads=(cpus := config.threads or _CPUS_ON_RAY), progress=False, **_whole_paths(config))
        for result in results_on_ray(plan.tasks(results.done), own, options.ray, cpus, options.gpus):
            keep(result)


async def _here(answerer: Answerer, tasks: Iterable[Task], keep: Callable[[bytes], None]) -> None:
    async with aclosing(answerer.results(tasks)) as results:
        async for result in results:
            keep(result)
