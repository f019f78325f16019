"""`forerun train`."""

import argparse
import os
import shlex
from pathlib import Path
from time import monotonic

from forerun.cli.options import Commands, add_command, add_flags, add_prompt_flags
from forerun.cli.terminal import note
from forerun.config import HEAD_ARCHITECTURES, LoadConfig
from forerun.errors import InputError
from forerun.heads.design import OPTIONAL_PARTS, Design
from forerun.train.plan import MOST_TIMED_EPOCHS, USUAL_EPOCHS, USUAL_TOKENS, Plan

_DEFAULT = "default: %(default)s"
_EXTRA = ("torch", "accelerate", "matplotlib")


def add_commands(commands: Commands) -> None:
    parser = add_command(commands, "train", train)
    add = parser.add_argument
    add("--prompts", type=Path, required=True, metavar="FILE", help="prompts, or finished conversations")
    add("--out", type=Path, required=True, metavar="DIR", help="where the heads go")
    add("--arch", default="clover2", type=str.lower, choices=HEAD_ARCHITECTURES, help=_DEFAULT)
    add("--minutes", type=float, metavar="N", help="fit the whole job into this time")
    add(
        "--tokens",
        type=int,
        metavar="N",
        help=f"learn from so many (default: every prompt, and {USUAL_TOKENS:,} at least)",
    )
    add("--epochs", type=float, metavar="N", help=f"default: {USUAL_EPOCHS}, or up to {MOST_TIMED_EPOCHS} in --minutes")
    add("--features", type=Path, metavar="DIR", help="keep what the model computed here, for further runs")
    add("--depth", type=int, default=3, metavar="N", help=f"the number of heads ({_DEFAULT})")
    add("--vocabulary", type=int, default=8192, metavar="N", help=f"draft among so many tokens ({_DEFAULT})")
    add("--learning-rate", type=float, default=1e-3, metavar="N", help=_DEFAULT)
    add("--batch-tokens", type=int, default=640, metavar="N", help=f"in a step, for each process ({_DEFAULT})")
    add(
        "--without",
        action="append",
        default=[],
        type=str.lower,
        choices=OPTIONAL_PARTS,
        help="leave a part of clover out",
    )
    add(
        "--copy-layer",
        action="store_true",
        help="start the Augmenting Block as the model's last layer, as the paper does",
    )
    add_flags(parser, LoadConfig)
    add_prompt_flags(parser, max_tokens=256)


def train(options: argparse.Namespace) -> None:
    """Train heads that draft from the model's hidden state. Run it again to resume."""
    started = monotonic()
    design = Design(options.arch, options.depth, tuple(sorted(set(options.without))))
    plan = Plan.among(vars(options), design=design, load=LoadConfig.among(vars(options)))
    # PyTorch's threads take turns with the native core's, and must not spin while they wait.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    try:
        import matplotlib  # noqa: F401 (needed at the very end, so missed now)

        from forerun.train.run import train as run_training
    except ModuleNotFoundError as error:
        if error.name not in _EXTRA:
            raise
        raise InputError(f"training needs {error.name}: install Forerun's extra 'train'") from None
    if result := run_training(plan, started):
        accuracy, report = result
        print(accuracy.table())
        note(
            f"Measured on {accuracy.positions:,} held-out tokens, after {report['epochs']:.1f} epochs over "
            f"{report['tokens']:,} tokens in {report['seconds'] / 60:.1f} minutes. Use the heads with:\n  "
            + shlex.join(["forerun", "run", "--model", options.model, "--heads", str(plan.out)])
        )
