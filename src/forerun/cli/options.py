"""The options that several commands share."""

import argparse
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NoReturn

from forerun.config import BACKENDS, DEFAULT_MODEL, QUANTS, LoadConfig
from forerun.core.sampling import Sampling
from forerun.drafters.catalog import DRAFTERS
from forerun.errors import InputError, check_integer
from forerun.runtime.model import Model
from forerun.text.answer import stop_strings

if TYPE_CHECKING:
    Commands = argparse._SubParsersAction["Parser"]
else:
    Commands = Any

_SAMPLING = {
    "temperature": (float, "0 is greedy"),
    "seed": (int, "one seed gives one text, with any drafter"),
    "top_k": (int, "sample among the K likeliest tokens; 0 is all"),
    "top_p": (float, "sample among the likeliest tokens that make up this share"),
    "min_p": (float, "sample among tokens at least this likely, relative to the best"),
    "repetition_penalty": (float, "divides the logits of tokens already in the text"),
    "presence_penalty": (float, "subtracted from tokens already in the answer"),
    "frequency_penalty": (float, "subtracted for each time a token is in the answer"),
}


class Parser(argparse.ArgumentParser):
    def __init__(self, **settings: Any) -> None:
        super().__init__(allow_abbrev=False, **settings)  # a later option must not change what a prefix means

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message} (see {self.prog} --help)")


def note(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def add_command(commands: Commands, name: str, command: Callable[[argparse.Namespace], int | None]) -> Parser:
    parser = commands.add_parser(name, help=command.__doc__, description=command.__doc__)
    parser.set_defaults(command=command)
    return parser


def add_store_command(commands: Commands, name: str, command: Callable[[argparse.Namespace], None]) -> None:
    parser = add_command(commands, name, command)
    parser.add_argument("action", choices=("info", "clear"))
    parser.add_argument("--model", help="default: every model")


def add_model_options(parser: Parser, max_tokens: int | str | None, *, trees: bool = True) -> None:
    parser.add_argument(
        "--model",
        default=DEFAULT_MODEL,
        help="a name on the hub, a folder, a GGUF file, or owner/name/file.gguf (default: %(default)s)",
    )
    parser.add_argument(
        "--backend",
        default="auto",
        type=str.lower,
        choices=BACKENDS,
        help="default: a GPU if there is one, else native",
    )
    parser.add_argument("--device", type=str.lower, help="cpu, or one of PyTorch's, such as cuda or cuda:1")
    parser.add_argument(
        "--quant", type=str.lower, choices=QUANTS, help="of the native back end (default: q8; none for GGUF)"
    )
    parser.add_argument("--threads", type=int, metavar="N", help="default: one for each usable core")
    if trees:
        parser.add_argument("--tree-nodes", type=int, metavar="N", help="fix the tree's size, root included")
    if max_tokens is None:  # each request brings its own
        return
    parser.add_argument("--max-tokens", type=int, default=max_tokens, metavar="N", help=f"default: {max_tokens}")
    parser.add_argument("--raw", action="store_true", help="skip the chat template")


def load_model(options: argparse.Namespace) -> Model:
    return Model(LoadConfig.among(vars(options)))


def add_drafter_options(parser: Parser) -> None:
    parser.add_argument("--drafter", default="auto", type=str.lower, choices=DRAFTERS, help="default: %(default)s")
    parser.add_argument("--heads", metavar="DIR", help="trained heads: a folder, or a name on the hub")
    parser.add_argument("--no-learn", dest="learn", action="store_false", help="store nothing of this text")


def add_sampling_options(parser: Parser) -> None:
    defaults = Sampling()
    for name, (kind, text) in _SAMPLING.items():
        flag = "--" + name.replace("_", "-")
        parser.add_argument(flag, type=kind, default=getattr(defaults, name), metavar="N", help=text)
    parser.add_argument("--stop", action="append", metavar="TEXT", help="end the answer before this; may be repeated")


def generation_options(options: argparse.Namespace) -> dict[str, Any]:
    """The arguments for `generate`, checked before any model is loaded."""
    sampling = {name: getattr(options, name) for name in _SAMPLING}
    Sampling(**sampling)
    check_integer("max_tokens", options.max_tokens, 1)
    return {**sampling, "max_tokens": options.max_tokens, "stop": stop_strings(options.stop)}
