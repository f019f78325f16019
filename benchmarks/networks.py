"""`auto` with each network and at fixed sizes, against `auto` alone, step about. See docs/benchmarks.md.

Every contender resumes from one pass over each prompt, so that many can race in one run. The heads here have no
attention, and a draft model reads its own text, so neither misses anything by that. A random block drafter has less
to attend to than it would.
"""

import argparse
import shutil
from pathlib import Path
from tempfile import TemporaryDirectory

import ml_dtypes  # noqa: F401 (NumPy can then read bfloat16)
import numpy as np
import random_models
import results
from safetensors.numpy import load_file, save_file

from forerun.bench.machine import cpu_name
from forerun.bench.race import Contender, batches, race
from forerun.bench.report import rows_of
from forerun.config import EngineConfig, GenerationConfig, LoadConfig
from forerun.heads.design import SPRIG_WIDTH, Design
from forerun.heads.files import write_heads
from forerun.heads.spec import trained_spec
from forerun.models.checkpoint import Checkpoint
from forerun.prompts import read_prompts
from forerun.runtime.build import Builder
from forerun.runtime.model import Model

LEAST_SHARE = 0.98  # of auto's speed that any network must keep, and of the best fixed size's that auto must reach
LABELS = {
    "none": "The table and copying",
    "heads": "Those and the heads that ship (the default)",
    "draft": "Those and a draft model",
    "random-block": "Those and a useless block drafter",
    "recycling": "`recycling`, as published",
}
RANDOM = np.random.default_rng(0)


def random_heads(checkpoint, folder):
    design = Design("sprig", width=SPRIG_WIDTH)
    shapes = trained_spec(design, checkpoint.config).shapes()
    weights = {name: RANDOM.normal(len(shape) == 1, shape[-1] ** -0.5, shape) for name, shape in shapes.items()}
    folder.mkdir()
    write_heads(folder, checkpoint, design, weights, np.arange(8192))
    return folder


def random_block(path):
    """For SmolLM2-1.7B."""
    random_models.write(path, "Q4_K_M", *random_models.SHAPES["smollm2-1.7b-dspark"]())
    return path


def scrambled(model, folder):
    """It takes the draft model's time and is as sure of itself, but of the wrong tokens."""
    checkpoint = Checkpoint(model)
    [weights] = checkpoint.tensors.paths
    shutil.copytree(weights.parent, folder)
    tensors = load_file(weights)
    RANDOM.shuffle(tensors["model.embed_tokens.weight"])
    save_file(tensors, folder / weights.name)
    return folder


def resumed_race(model, contenders, batches, config):
    reader = Contender(Builder(EngineConfig(drafter="none")), model, prefix_gb=4)
    for each in contenders.values():
        each.runner.engine.scheduler._prefixes = reader.runner.engine.scheduler._prefixes
    for batch in batches:
        race(model, {"": reader}, batch, False, GenerationConfig(max_tokens=1))
        race(model, contenders, batch, False, config)


def by_task(rows):
    """Against plain decoding."""
    table = {name: {"Drafts from": label} for name, label in LABELS.items()}
    plain = {row["task"]: row["tokens_per_second"] for row in rows if row["drafter"] == "plain"}
    for row in rows:
        if row["drafter"] in table:
            table[row["drafter"]][row["task"].replace("_reasoning", "")] = (
                f"{row['tokens_per_second'] / plain[row['task']]:.2f}"
            )
            if row["task"] == "overall":
                table[row["drafter"]]["Tokens a step"] = f"{row['tokens_per_step']:.2f}"
    return [row for row in table.values() if len(row) > 1]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("prompts", type=Path)
    parser.add_argument("contenders", nargs="+", metavar="NETWORK[:NODES]", help="none, heads, draft, or random-...")
    parser.add_argument("--heads", help="default: the installed or shipped ones")
    parser.add_argument("--draft-model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--per-task", type=int, default=7)
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--max-tokens", type=int, default=128)
    results.add_option(parser)
    options = parser.parse_args()
    model = Model(LoadConfig(model=options.model))

    def contender(label, folder):
        network, _, nodes = label.partition(":")
        settings = {
            "plain": lambda: {"drafter": "none"},
            "none": lambda: {"heads": False},
            "heads": lambda: {"heads": options.heads},
            "draft": lambda: {"draft_model": options.draft_model},
            "random-heads": lambda: {"heads": random_heads(model.checkpoint, folder / "heads")},
            "random-draft": lambda: {"draft_model": scrambled(options.draft_model, folder / "draft")},
            "random-block": lambda: {"heads": random_block(folder / "dspark.gguf")},
            "recycling": lambda: {"drafter": "recycling"},
        }[network]()
        return Contender(Builder(EngineConfig(tree_nodes=int(nodes or 0) or None, **settings)), model, prefix_gb=4)

    with TemporaryDirectory() as folder:
        contenders = {label: contender(label, Path(folder)) for label in dict.fromkeys(["none", *options.contenders])}
    prompts = batches(read_prompts(options.prompts), options.per_task, options.batch)
    resumed_race(model, contenders, prompts, GenerationConfig(max_tokens=options.max_tokens))

    print(f"{cpu_name()}; {model.backend.summary}")
    for row in (rows := rows_of({label: each.tallies for label, each in contenders.items()}, "none")):
        behind = (
            row["drafter"] not in ("plain", "recycling") and ":" not in row["drafter"] and row["speed_up"] < LEAST_SHARE
        )
        print(
            "{task:14} {drafter:14} {tokens:5} tokens {tokens_per_step:5.2f} a step {nodes_per_step:4.1f} nodes "
            "{tokens_per_second:6.1f} tokens/s {speed_up:6.3f}x {outside_model:5.1%} outside, "
            "{equal}/{prompts} equal".format(**row)
            + " (behind)" * behind
        )
    if "plain" in contenders:
        results.report(options.save, by_task(rows))


if __name__ == "__main__":
    main()
