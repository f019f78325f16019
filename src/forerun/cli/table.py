"""`forerun warm` and `forerun table`."""

import argparse
from pathlib import Path

from forerun import storage
from forerun.checkpoint.files import label_of
from forerun.cli.options import Commands, add_command, add_model_options, add_store_command, load_model, note
from forerun.drafters.auto import TABLE_SLOTS
from forerun.drafters.catalog import check_drafter
from forerun.drafters.table_file import TableFile
from forerun.drafters.table_store import stored_tables
from forerun.errors import ForerunError, check_integer
from forerun.prompts import built_in, read_prompts
from forerun.server.settings import owner_of


def add_commands(commands: Commands) -> None:
    parser = add_command(commands, "warm", warm)
    parser.add_argument("--prompts", type=Path, default=built_in("warm"), metavar="FILE", help="default: built-in ones")
    add_model_options(parser, max_tokens=192)
    parser.add_argument("--api-key", metavar="KEY", help="fill the table that `serve` keeps for this key")
    add_store_command(commands, "table", table)


def warm(options: argparse.Namespace) -> None:
    """Fill the draft table from the model's own answers. Run it again to resume."""
    from forerun.warm import warm as run_warm  # tqdm is slow to import

    check_drafter("auto", options.tree_nodes)
    check_integer("max_tokens", options.max_tokens, 1)
    prompts = read_prompts(options.prompts)
    model = load_model(options)
    answered, tokens = run_warm(
        model,
        prompts,
        max_tokens=options.max_tokens,
        raw=options.raw,
        tree_nodes=options.tree_nodes,
        owner=options.api_key and owner_of(options.api_key),
        progress=True,
    )
    note(f"learned from {tokens} tokens in {answered} answers; {len(prompts) - answered} prompts had been seen before")


def table(options: argparse.Namespace) -> None:
    """Show or wipe what the drafter has stored."""
    paths = stored_tables("*" if options.model is None else label_of(options.model))
    if not paths:
        print(
            f"No draft table is stored in {storage.home() / 'tables'}"
            + (f" for {options.model}" if options.model else "")
        )
    for path in paths:
        if options.action == "clear":
            storage.remove(path)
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
