"""`forerun serve`."""

import argparse

from forerun.cli.options import Commands, add_command, add_flags
from forerun.config import ServerConfig
from forerun.server.auth import KEYS_VARIABLE, tenants_of


def add_commands(commands: Commands) -> None:
    parser = add_command(commands, "serve", serve)
    add_flags(parser, ServerConfig)
    parser.add_argument("--host", default="127.0.0.1", help="default: %(default)s")
    parser.add_argument("--port", type=int, default=8000, help="0 takes a free one (default: %(default)s)")
    parser.add_argument(
        "--api-key", action="append", default=[], metavar="KEY", help=f"may be repeated; see also {KEYS_VARIABLE}"
    )
    parser.add_argument(
        "--allow-origin",
        action="append",
        default=[],
        metavar="ORIGIN",
        help="a web site whose pages may call; repeatable",
    )


def serve(options: argparse.Namespace) -> None:
    """Serve a model to the clients of OpenAI, Anthropic, Ollama and llama-server."""
    config, tenants = ServerConfig.among(vars(options)), tenants_of(options.api_key)
    from forerun.server.origins import allowed_origins
    from forerun.server.run import run  # FastAPI is slow to import

    run(config, options.host, options.port, tenants, allowed_origins(options.allow_origin))
