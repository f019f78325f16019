"""`forerun bench`."""

import argparse
import json
import re
from contextlib import suppress
from typing import Any

from forerun import storage
from forerun.bench import machine
from forerun.bench.race import BASELINE, Contender, batches, race
from forerun.bench.report import OVERALL, rows_of, table_of
from forerun.cli.answering import read_schema
from forerun.cli.commands import BENCH_TOKENS, BUILT_IN_BENCH_TOKENS
from forerun.cli.terminal import note
from forerun.config import PUBLISHED_DRAFTERS, EngineConfig, GenerationConfig, LoadConfig
from forerun.errors import InputError, ModelError, check_integer
from forerun.heads.files import TrainedHeads, read_heads
from forerun.heads.installed import find_heads
from forerun.heads.published.base import PublishedDrafter
from forerun.heads.published.finding import find_published
from forerun.models.checkpoint import Checkpoint
from forerun.ownership import BENCH_PLOT, BENCH_REPORT, writable_target
from forerun.progress import progress_bar
from forerun.prompts import built_in, check_lengths, distinct, read_prompts
from forerun.runtime.build import Builder
from forerun.runtime.model import Model

_WITH_DRAFT_MODEL = "auto+draft"


def bench(options: argparse.Namespace) -> int:
    if options.max_tokens is None:
        options.max_tokens = BENCH_TOKENS if options.prompts else BUILT_IN_BENCH_TOKENS
    config = GenerationConfig.among(vars(options))
    _check(options)
    schema = read_schema(options.schema) if options.schema else None
    builders = _builders(options, _found(options))
    timed = batches(read_prompts(options.prompts or built_in("bench")), options.per_task, options.batch)
    texts = {prompt.text for batch in timed for prompt in batch}
    others = (
        [prompt for prompt in distinct(read_prompts(options.warm_up)) if prompt.text not in texts]
        if options.warm_up
        else []
    )
    model = Model(LoadConfig.among(vars(options)))
    check_lengths([*(prompt for batch in timed for prompt in batch), *others], model, options.raw)

    about = machine.describe(model.backend)  # which also brings the weights into memory
    contenders = {label: Contender(builder, model) for label, builder in builders.items()}
    drafting = {label: contender for label, contender in contenders.items() if label != BASELINE}
    for batch in progress_bar("Warming up", bool(others), iterable=batches(others, None, options.batch), leave=False):
        race(model, drafting, batch, options.raw, config, schema)
    for contender in contenders.values():
        contender.tallies.clear()
    for batch in progress_bar("Timing", iterable=timed, leave=False):
        race(model, contenders, batch, options.raw, config, schema)

    rows = rows_of({label: contender.tallies for label, contender in contenders.items()})
    settings = {name: value for name, value in vars(config).items() if name in options} | {"stop": config.stop_strings}
    settings |= {"batch": options.batch, "warm_up_prompts": len(others), "raw": options.raw, "schema": schema}
    report = {
        "version": 1,
        "model": model.name,
        "backend": model.backend.name,
        "quant": about.pop("quant"),
        "machine": about,
        "settings": settings,
        "results": rows,
    }
    report["all_equal"] = all(row["equal"] == row["prompts"] for row in rows)
    print(_summary(report), flush=True)
    if options.plot:
        from forerun.bench import plot

        report["step_seconds"] = machine.step_seconds(model.backend)
        storage.publish(options.plot, BENCH_PLOT, plot.draw(report, options.plot.suffix[1:].lower()))
    if options.json:
        storage.publish(options.json, BENCH_REPORT, json.dumps(report, indent=2).encode() + b"\n")
    if not report["all_equal"]:
        note("forerun: a drafter changed the tokens; please report this as a bug")
    return 0 if report["all_equal"] else 1


def _found(options: argparse.Namespace) -> TrainedHeads | PublishedDrafter | None:
    """What the model has of itself races, unless others are given."""
    if options.heads and options.no_heads:
        raise InputError("give --heads or --no-heads, not both")
    if options.heads or options.no_heads:
        return None
    load = LoadConfig.among(vars(options))
    with suppress(ModelError):  # loading the model says what is wrong with it
        checkpoint = Checkpoint(load.model, load.revision, lora=load.lora)
        published = None if load.backend == "torch" else find_published(checkpoint.files, mtp=options.mtp)
        found = published or find_heads(checkpoint.identity, None)
        labels = re.split("[^a-z0-9]+", (options.drafters or "").lower())
        return found if found and (options.drafters is None or found.architecture in labels) else None
    return None


def _builders(options: argparse.Namespace, found: TrainedHeads | PublishedDrafter | None) -> dict[str, Builder]:
    """Each drafter by its label. Plain decoding always runs, and comes first."""
    heads = {trained.architecture: trained for trained in map(read_heads, options.heads)}
    if len(heads) < len(options.heads):
        raise InputError("--heads: give one folder for each architecture")
    builders = {BASELINE: Builder(EngineConfig(drafter=BASELINE))}
    default = ["auto", *(label for kind in heads for label in (kind, f"auto+{kind}"))]
    default += [_WITH_DRAFT_MODEL] * bool(options.draft_model)
    if found:
        default.append(f"auto+{found.architecture}")
        heads[found.architecture] = found
    # A drafter that comes with the model may have no name of its own, and is found again.
    names = {kind: None if one is found and kind in PUBLISHED_DRAFTERS else one.name for kind, one in heads.items()}
    for label in default if options.drafters is None else "".join(options.drafters.lower().split()).split(","):
        name, colon, size = label.partition(":")
        name, plus, kind = name.partition("+")
        if (colon and not size.isdecimal()) or (plus and name != "auto"):
            raise InputError(f"--drafters: {label!r} is not NAME or NAME:NODES")
        drafts = f"{name}+{kind}" == _WITH_DRAFT_MODEL
        if drafts and not options.draft_model:
            raise InputError(f"--drafters: {label!r} needs --draft-model")
        if plus and not drafts and kind not in heads:
            raise InputError(f"--drafters: {label!r} needs --heads of the architecture {kind!r}")
        nodes = int(size) if size else None if name == BASELINE else options.tree_nodes
        builders[label] = Builder(
            EngineConfig(
                drafter=name,
                tree_nodes=nodes,
                heads=names.get(kind or name, False),
                draft_model=options.draft_model if drafts else None,
                mtp=options.mtp,
            )
        )
    for kind, trained in heads.items():
        if all(builder.config.heads != names[kind] for builder in builders.values()):
            raise InputError(f"no drafter uses the heads {trained.name}; add {kind} or auto+{kind} to --drafters")
    if options.draft_model and not any(builder.config.draft_model for builder in builders.values()):
        raise InputError(f"no drafter uses the draft model; add {_WITH_DRAFT_MODEL} to --drafters")
    return builders


def _check(options: argparse.Namespace) -> None:
    check_integer("--batch", options.batch, 1, EngineConfig.max_batch)
    if options.per_task is not None:
        check_integer("--per-task", options.per_task, 1)
    inputs = [path.resolve() for path in (options.prompts, options.warm_up, options.schema) if path]
    for path, kind in (options.json, BENCH_REPORT), (options.plot, BENCH_PLOT):
        if path and (path.is_dir() or not path.parent.is_dir() or path.resolve() in inputs):
            raise InputError(f"cannot write {path}: it must be a file in an existing folder, and not the prompts")
        if path and not storage.is_stream(path):
            writable_target(path, kind)
    if options.plot:
        try:
            from forerun.bench.plot import FORMATS
        except ImportError:
            raise InputError("--plot needs matplotlib: install Forerun's extra 'plot'") from None
        if options.plot.suffix[1:].lower() not in FORMATS:
            raise InputError(f"--plot cannot write {options.plot.name}; use a name such as plot.png, .svg or .pdf")


def _summary(report: dict[str, Any]) -> str:
    about, rows = report["machine"], report["results"]
    plain = [row for row in rows if (row["task"], row["drafter"]) == (OVERALL, BASELINE)][-1]
    lines = [
        f"{report['model']}; {about['cpu']}; {report['backend']} back end: {about['summary']}",
        "",
        table_of(rows),
    ]
    overall = {row["drafter"]: row["tokens_per_second"] for row in rows if row["task"] == OVERALL}
    for label, speed in overall.items():
        if overall.get("auto") and speed and (network := re.fullmatch(r"auto\+(\w+)", label)):
            ratio = speed / overall["auto"]
            what = "draft model" if label == _WITH_DRAFT_MODEL else f"drafter {network[1]}"
            verdict = "pays" if ratio > 1.03 else "does not pay"
            lines.append(f"\nThe {what} {verdict} here: with it, auto ran at {ratio:.2f}x its speed without.")
    if report["settings"]["batch"] == 1 and plain["tokens"] and "weights_gb" in about:
        lines.append(
            f"\nPlain decoding read {plain['tokens_per_second'] * about['weights_gb']:.1f} GB/s of weights; "
            f"only reading them gave {about['bandwidth_gb_per_s']:.1f} GB/s. "
            f"Prompts: {plain['prompt_tokens_per_second']:.0f} tokens/s."
        )
    return "\n".join(lines)
