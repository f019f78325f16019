"""`forerun serve`."""

import argparse
from dataclasses import fields

from forerun.cli.options import Commands, add_command, add_drafter_options, add_model_options
from forerun.server.settings import KEYS_VARIABLE, Settings, owners_of


def add_commands(commands: Commands) -> None:
    parser = add_command(commands, "serve", serve)
    add_model_options(parser, max_tokens=None)
    add_drafter_options(parser)
    parser.add_argument("--host", default="127.0.0.1", help="default: %(default)s")
    parser.add_argument("--port", type=int, default=8000, help="0 takes a free one (default: %(default)s)")
    parser.add_argument(
        "--api-key", action="append", default=[], metavar="KEY", help=f"may be repeated; see also {KEYS_VARIABLE}"
    )
    parser.add_argument(
        "--max-batch", type=int, default=Settings.max_batch, metavar="N", help="answers at once (default: %(default)s)"
    )
    parser.add_argument(
        "--max-queue",
        type=int,
        default=Settings.max_queue,
        metavar="N",
        help="answers that may wait (default: %(default)s)",
    )
    parser.add_argument("--cache-gb", type=float, metavar="N", help="default: a quarter of the memory, at most 4")


def serve(options: argparse.Namespace) -> None:
    """Serve a model to OpenAI clients."""
    settings = Settings(**{field.name: getattr(options, field.name) for field in fields(Settings)})
    owners = owners_of(options.api_key)
    from forerun.server.run import run  # FastAPI is slow to import

    run(settings, options.host, options.port, owners)
