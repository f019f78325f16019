"""Every command and its flags. This imports little, so that help and completion come at once."""

import argparse
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from forerun.cli.options import Parser, add_flags, add_model, add_prompt_flags, add_sampling_flags
from forerun.config import EFFORTS, HEAD_ARCHITECTURES, AnswerTokens, EngineConfig, LoadConfig, ServerConfig
from forerun.heads.design import OPTIONAL_PARTS, SPRIG_WIDTH
from forerun.server.auth import KEYS_VARIABLE
from forerun.train.plan import RECIPES, USUAL_TOKENS

BENCH_TOKENS, BUILT_IN_BENCH_TOKENS = 128, 64
SHELLS = ("bash", "zsh", "fish", "powershell")
AGENTS = ("codex", "opencode", "claude", "continue")
_DEFAULT = "default: %(default)s"


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> None:
        from importlib.metadata import version  # slow to import

        print(f"forerun {version('forerun')}")
        parser.exit()


def _answering(parser: Parser) -> None:
    add_flags(parser, EngineConfig, but=["max_batch"])
    add_prompt_flags(parser, max_tokens=AnswerTokens(1024))
    _asking(parser)
    parser.add_argument("--explain", action="store_true", help="colour each token by where it came from")


def _asking(parser: Parser) -> None:
    add = parser.add_argument
    add_sampling_flags(parser, sparse=True)
    add("--system", metavar="TEXT", help="the system message")
    add("--schema", type=Path, metavar="FILE", help="hold the answer to this JSON schema")
    add("--think", action=argparse.BooleanOptionalAction, help="whether the model thinks first (default: if it can)")
    add("--reasoning-effort", type=str.lower, choices=EFFORTS, help="how hard it thinks")
    add("--thinking-budget", type=int, metavar="N", help="the most tokens in a thought")


def _run(parser: Parser) -> None:
    add_model(
        parser, "words", nargs="*", metavar="[MODEL] PROMPT", help="text that is piped in comes before the prompt"
    )
    parser.add_argument("--prediction", type=Path, metavar="FILE", help="text that the answer will mostly repeat")
    parser.add_argument(
        "--stdin",
        action=argparse.BooleanOptionalAction,
        help="beside a prompt, always read standard input, or never (default: if it is a pipe or a file)",
    )
    _answering(parser)


def _chat(parser: Parser) -> None:
    add_model(parser, "named_model", nargs="?", help="as --model")
    _answering(parser)


def _batch(parser: Parser) -> None:
    add = parser.add_argument
    add("requests", type=Path, metavar="FILE", help="JSONL in OpenAI's batch format or of prompts, or plain text")
    add("--out", type=Path, required=True, metavar="FILE", help="the results, as JSONL; they are added as they finish")
    add_flags(parser, EngineConfig)
    add_prompt_flags(parser, max_tokens="the rest of the context")
    _asking(parser)
    add("--ray", nargs="?", const="auto", metavar="ADDRESS", help="run on a Ray cluster (default: this machine's)")
    add("--gpus", type=float, default=0, metavar="N", help="for each worker there; --threads gives its CPUs")
    parser.set_defaults(max_tokens=None)


def _serve(parser: Parser) -> None:
    add = parser.add_argument
    add_model(parser, "further_models", nargs="*", help="one or several; the first answers for any other name")
    add("--all", action="store_true", help="serve every model that `forerun list` shows")
    add_flags(parser, ServerConfig)
    add("--host", default="127.0.0.1", help=_DEFAULT)
    add("--port", type=int, default=8000, help=f"0 takes a free one ({_DEFAULT})")
    add("--api-key", action="append", default=[], metavar="KEY", help=f"may be repeated; see also {KEYS_VARIABLE}")
    add("--allow-origin", action="append", default=[], metavar="ORIGIN", help="a site whose pages may call; repeatable")


def _connect(parser: Parser) -> None:
    parser.add_argument("agent", type=str.lower, choices=AGENTS)
    parser.add_argument("--url", default="http://127.0.0.1:8000", help=f"the server's ({_DEFAULT})")
    add_model(parser, "-m", "--model", dest="served", help="one of those that it serves (default: its first)")


def _pull(parser: Parser) -> None:
    add_model(parser, "named_model", nargs="?", help="as --model")
    parser.add_argument("--with-drafter", action="store_true", help="also fetch a drafter that others publish for it")
    add_flags(parser, LoadConfig, but=["chat_template", "parse_special"])


def _remove(parser: Parser) -> None:
    add_model(parser, "models", nargs="+")


def _bench(parser: Parser) -> None:
    add = parser.add_argument
    add("--prompts", type=Path, metavar="FILE", help="JSONL or plain text (default: built-in ones)")
    add(
        "--drafters",
        "--drafter",
        metavar="NAME[:NODES],...",
        help="default: none, auto, and auto with any heads, published drafter or draft model",
    )
    add("--heads", action="append", default=[], metavar="DIR", help="for the drafters ARCH and auto+ARCH; repeatable")
    add("--no-heads", action="store_true", help="leave out the drafter or the heads that the model has")
    add("--schema", type=Path, metavar="FILE", help="hold every answer to this JSON schema")
    add("--per-task", type=int, metavar="N", help="take only N evenly spaced prompts of each task")
    add("--warm-up", type=Path, metavar="FILE", help="other prompts to answer first, untimed")
    add("--batch", type=int, default=1, metavar="N", help="answer N prompts of a task at once")
    add("--json", type=Path, metavar="FILE", help="write the figures here")
    add("--plot", type=Path, metavar="FILE", help="draw the speed-ups, and step costs by tree size")
    add_flags(parser, LoadConfig)
    add_flags(parser, EngineConfig, only=["tree_nodes", "draft_model", "mtp"])
    add_prompt_flags(parser, max_tokens=f"{BENCH_TOKENS}; {BUILT_IN_BENCH_TOKENS} for the built-in prompts")
    add_sampling_flags(parser)
    parser.set_defaults(seed=0, max_tokens=None)


def _warm(parser: Parser) -> None:
    parser.add_argument("--prompts", type=Path, metavar="FILE", help="default: built-in ones")
    add_flags(parser, LoadConfig)
    add_flags(parser, EngineConfig, only=["tree_nodes"])
    add_prompt_flags(parser, max_tokens=192)
    parser.add_argument("--api-key", metavar="KEY", help="fill the table that `serve` keeps for this key")


def _train(parser: Parser) -> None:
    add = parser.add_argument
    add("--prompts", type=Path, metavar="FILE", help="learn from these prompts, or finished conversations")
    add("--recorded", action="store_true", help="learn from what --record has kept")
    add("--out", type=Path, metavar="DIR", help="where the heads go (default: installed, if they make `auto` faster)")
    add("--from", dest="start", metavar="HEADS", help="go on from these (default: without --out, those in use)")
    add("--fresh", action="store_true", help="do not go on from the heads in use")
    add("--api-key", metavar="KEY", help="take the records and the heads that `serve` keeps for this key")
    add("--arch", type=str.lower, choices=HEAD_ARCHITECTURES, help="default: sprig")
    add("--width", type=int, metavar="N", help=f"of sprig heads (default: {SPRIG_WIDTH})")
    add("--minutes", type=float, metavar="N", help="fit the whole job into this time")
    add("--tokens", type=int, metavar="N", help=f"to learn from (default: every prompt, and {USUAL_TOKENS:,} at least)")
    add(
        "--epochs",
        type=float,
        metavar="N",
        help=f"default: {RECIPES['sprig'].epochs} for sprig, else {RECIPES['clover'].epochs}; more in --minutes",
    )
    add("--features", type=Path, metavar="DIR", help="keep what the model computed here, for further runs")
    add("--depth", type=int, metavar="N", help="the number of heads (default: 3)")
    add("--vocabulary", type=int, default=8192, metavar="N", help=f"draft among so many tokens ({_DEFAULT})")
    add("--learning-rate", type=float, metavar="N", help="default: 0.002 for new sprig heads, else 0.001")
    add("--batch-tokens", type=int, metavar="N", help="in a step, for each process (default: 512 for sprig, else 640)")
    add("--without", action="append", default=[], type=str.lower, choices=OPTIONAL_PARTS, help="a part of clover")
    add("--copy-layer", action="store_true", help="start the Augmenting Block as the model's last layer")
    add_flags(parser, LoadConfig)
    add_prompt_flags(parser, max_tokens=256)


def _info_or_clear(parser: Parser) -> None:
    parser.add_argument("action", choices=("info", "clear"))


def _store(parser: Parser) -> None:
    _info_or_clear(parser)
    add_model(parser, "-m", "--model", help="default: every model")


def _completion(parser: Parser) -> None:
    parser.add_argument("shell", type=str.lower, choices=SHELLS)


# A command's module and function, what adds its flags, and its summary.
_COMMANDS: dict[str, tuple[str, Callable[[Parser], None] | None, str]] = {
    "run": ("run.run", _run, "Answer one prompt."),
    "chat": ("chat.chat", _chat, "Hold a conversation. /help lists its commands."),
    "batch": ("batch.batch", _batch, "Answer a file of prompts or requests. Run it again to resume."),
    "serve": (
        "serve.serve",
        _serve,
        "Serve a chat page, and the clients of OpenAI, Anthropic, Ollama and llama-server.",
    ),
    "connect": ("connect.connect", _connect, "Print a coding agent's settings for the running server."),
    "pull": ("library.pull", _pull, "Download a model's newest revision, and make it ready to start."),
    "list": ("library.list_models", None, "List the models on this machine."),
    "rm": ("library.remove", _remove, "Remove what Forerun has downloaded and stored for a model."),
    "bench": ("bench.bench", _bench, "Time drafters side by side, and check that their tokens are plain decoding's."),
    "warm": ("table.warm", _warm, "Fill the draft table from the model's own answers. Run it again to resume."),
    "table": ("table.table", _store, "Show or wipe what the drafter has stored."),
    "train": ("train.train", _train, "Train heads that draft from the model's hidden state. Run it again to resume."),
    "heads": ("heads.heads", _store, "List or remove the installed heads."),
    "records": ("heads.records", _store, "Show or wipe what --record has kept."),
    "prefixes": ("prefixes.prefixes", _store, "Show or wipe what --disk-cache-gb has kept."),
    "history": ("history.history", _info_or_clear, "Show or wipe the lines that were typed in chats."),
    "info": ("info.info", None, "Describe this machine and what is stored on it, for a bug report."),
    "weights": ("info.weights", _store, "List or remove converted weights. They are made again when needed."),
    "completion": ("completion.completion", _completion, "Print the script with which a shell completes commands."),
}


def parse(arguments: Sequence[str]) -> argparse.Namespace:
    parser = Parser(prog="forerun", description="Speculative decoding: the same tokens from a model, sooner.")
    parser.add_argument("-V", "--version", action=_Version, nargs=0, help="print the version and exit")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, (function, add_arguments, summary) in _COMMANDS.items():
        own = commands.add_parser(name, help=summary, description=summary)
        own.set_defaults(command=function.split("."), parser=own)
        if add_arguments:
            add_arguments(own)
    if "_ARGCOMPLETE" in os.environ:
        import argcomplete

        argcomplete.autocomplete(parser)
    if not arguments:
        parser.print_help(sys.stderr)
    options, rest = parser.parse_known_args(arguments)
    own = vars(options).pop("parser")
    if rest and "words" in options:  # argparse takes only the words that stand together
        more = Parser(prog=own.prog, add_help=False)
        more.add_argument("words", nargs="*")
        options.words += more.parse_args(rest).words
    elif rest and "further_models" in options and not any(word.startswith("-") for word in rest):
        options.further_models += rest
    elif rest:
        own.error(f"unrecognized arguments: {' '.join(rest)}")
    if vars(options).get("further_models") and "model" not in options:
        options.model = options.further_models.pop(0)
    if len(words := vars(options).get("words", [])) > 2:
        own.error(f"unrecognized arguments: {' '.join(words[2:])}; put the prompt in quotes")
    if named := words.pop(0) if len(words) == 2 else vars(options).pop("named_model", None):
        if "model" in options:
            own.error(
                f"the model is named twice, as {named!r} and by --model" + "; put the prompt in quotes" * bool(words)
            )
        options.model = named
    return options
