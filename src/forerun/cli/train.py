"""`forerun train`."""

import argparse
import os
import shlex
import subprocess
import sys
from time import monotonic
from typing import Any

from forerun.cli.terminal import note
from forerun.config import LoadConfig
from forerun.errors import InputError
from forerun.heads.design import SPRIG_WIDTH, Design
from forerun.server.auth import tenant_of
from forerun.train.plan import Plan

_EXTRA = ("torch", "accelerate", "matplotlib")


def _plan(options: argparse.Namespace) -> Plan:
    given = {"architecture": options.arch, "depth": options.depth, "width": options.width}
    asked: dict[str, Any] = {name: value for name, value in given.items() if value is not None}
    asked |= {"without": tuple(sorted(set(options.without)))} if options.without else {}
    architecture = options.arch or "sprig"
    usual: dict[str, Any] = {"architecture": architecture, "width": SPRIG_WIDTH * (architecture == "sprig")}
    design = Design(**usual | asked)
    tenant = options.api_key and tenant_of(options.api_key)
    return Plan.among(vars(options), design=design, asked=asked, tenant=tenant, load=LoadConfig.among(vars(options)))


def train(options: argparse.Namespace) -> None:
    started, plan = monotonic(), _plan(options)
    # PyTorch's threads take turns with the native core's, and must not spin while they wait.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    try:
        import matplotlib  # noqa: F401 (needed at the very end, so missed now)

        from forerun.train.run import train as run_training
    except ModuleNotFoundError as error:
        if error.name not in _EXTRA:
            raise
        raise InputError(f"training needs {error.name}: install Forerun's extra 'train'") from None
    if not (result := run_training(plan, started)):
        return
    accuracy, report = result.accuracy, result.report
    print(accuracy.table())
    note(
        f"Measured on {accuracy.positions:,} held-out tokens, after {report['epochs']:.1f} epochs over "
        f"{report['tokens']:,} tokens in {report['seconds'] / 60:.1f} minutes."
    )
    if trial := result.trial:
        before = f", against {result.before.expected_tokens:.2f} for those in use" if result.before else ""
        note(
            f"A chain of their first choices gives {accuracy.expected_tokens:.2f} tokens a step{before}.\n"
            f"On {trial.tokens:,} new tokens, auto made {trial.with_heads} with them, and {trial.without} without."
        )
    if result.installed:
        note(f"They are installed in {result.folder}.")
        return
    if trial:
        cause = "are no better than those in use" if trial.heads_pay else "do not make it faster"
        note(f"They {cause}, and are not installed. To go on from them with more data, give --from.")
    command = ["forerun", "run", "--model", str(plan.load.model), "--heads", str(result.folder)]
    note(f"Use the heads with:\n  {_as_typed(command)}")


def _as_typed(command: list[str]) -> str:
    return subprocess.list2cmdline(command) if sys.platform == "win32" else shlex.join(command)
