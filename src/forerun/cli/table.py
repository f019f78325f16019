"""`forerun warm` and `forerun table`."""

import argparse

from forerun import storage
from forerun.cli.terminal import note
from forerun.config import EngineConfig
from forerun.drafting.auto import TABLE_SLOTS
from forerun.drafting.tables.file import TableFile
from forerun.drafting.tables.store import stored_tables
from forerun.errors import ForerunError, check_integer
from forerun.ownership import TABLE
from forerun.prompts import built_in, read_prompts
from forerun.runtime.library import label_of
from forerun.server.auth import tenant_of
from forerun.warm import warm as run_warm


def warm(options: argparse.Namespace) -> None:
    config = EngineConfig.among(vars(options), learn=True)
    check_integer("max_tokens", options.max_tokens, 1)
    prompts, tenant = read_prompts(options.prompts or built_in("warm")), options.api_key and tenant_of(options.api_key)
    answered, tokens = run_warm(config, prompts, max_tokens=options.max_tokens, raw=options.raw, tenant=tenant)
    note(f"learned from {tokens} tokens in {answered} answers; {len(prompts) - answered} prompts had been seen before")


def table(options: argparse.Namespace) -> None:
    paths = stored_tables("*" if options.model is None else label_of(options.model))
    if not paths:
        print(
            f"No draft table is stored in {storage.home() / 'tables'}"
            + (f" for {options.model}" if options.model else "")
        )
    for path in paths:
        if options.action == "clear":
            storage.remove(path, TABLE)
            print(f"Removed {path}")
            continue
        try:
            stored = TableFile.read(path)
        except (ForerunError, OSError) as error:
            print(error)
        else:
            print(
                f"{path}\n  {path.stat().st_size / 1e6:.1f} MB; {len(stored.slots):,} of {TABLE_SLOTS:,} contexts; "
                f"calibrated on {stored.tokens_seen:,} tokens; {len(stored.warmed):,} prompts warmed"
            )
