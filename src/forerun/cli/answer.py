"""`forerun run` and `forerun chat`."""

import argparse
import contextlib
import sys
from collections import Counter
from pathlib import Path
from typing import Any

from forerun.chat.events import Output
from forerun.cli.options import Commands, add_command, add_flags, add_prompt_flags, add_sampling_flags
from forerun.cli.terminal import note, visible
from forerun.config import ADVISED, EngineConfig, GenerationConfig
from forerun.core.tree import Source
from forerun.errors import InputError
from forerun.llm import LLM, Stream
from forerun.prompts import decode_text, read_text
from forerun.text.tokenizer import MAX_CHARACTERS

_COLOURS = {source.name.lower(): colour for source, colour in zip(Source, (39, 32, 36, 35, 33, 34, 31), strict=True)}


def add_commands(commands: Commands) -> None:
    run_parser, chat_parser = add_command(commands, "run", run), add_command(commands, "chat", chat)
    run_parser.add_argument("prompt", nargs="?", help="default: standard input")
    run_parser.add_argument("--prediction", type=Path, metavar="FILE", help="text that the answer will mostly repeat")
    for parser in run_parser, chat_parser:
        add_flags(parser, EngineConfig, but=["max_batch"])
        add_prompt_flags(parser, max_tokens=1024)
        add_sampling_flags(parser, may_be_unset=ADVISED)
        parser.add_argument("--system", metavar="TEXT", help="the system message")
        parser.add_argument("--explain", action="store_true", help="colour each token by where it came from")


def run(options: argparse.Namespace) -> None:
    """Answer one prompt."""
    arguments, messages = _generation_options(options), _opening(options)
    text = _standard_input() if options.prompt in (None, "-") else options.prompt
    if not (text if options.raw else text.strip()):
        raise InputError("the prompt is empty")
    prediction = read_text(options.prediction) if options.prediction else None
    with _load(options) as llm:
        prompt = text if options.raw else [*messages, {"role": "user", "content": text}]
        _show(llm.stream(prompt, prediction=prediction, **arguments), options.explain)


def chat(options: argparse.Namespace) -> None:
    """Hold a conversation. /clear starts a new one; /exit or Ctrl-D ends it."""
    arguments, messages = _generation_options(options), _opening(options)
    interactive = sys.stdin.isatty()
    if interactive:
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401 (gives input() line editing)
    with _load(options) as llm:
        while (line := _next_line(interactive)) not in (None, "/exit"):
            if line == "/clear":
                messages = _opening(options)
            elif line:
                asked = [*messages, {"role": "user", "content": line}]
                try:
                    stream = llm.stream(
                        "".join(turn["content"] for turn in asked) if options.raw else asked, **arguments
                    )
                except InputError as error:
                    if not interactive:
                        raise
                    note(f"forerun: {error}; /clear starts a new conversation")
                    continue
                output = _show(stream, options.explain)
                thought = {"reasoning_content": output.reasoning} if output.reasoning else {}
                messages = [*asked, {"role": "assistant", "content": output.text, **thought}]


def _generation_options(options: argparse.Namespace) -> dict[str, Any]:
    values = vars(GenerationConfig.among(vars(options)))
    return {name: value for name, value in values.items() if name in options or name not in ADVISED}


def _load(options: argparse.Namespace) -> LLM:
    return LLM(**vars(EngineConfig.among(vars(options))))


def _opening(options: argparse.Namespace) -> list[dict[str, str]]:
    if options.system is not None and options.raw:
        raise InputError("--system needs the chat template, which --raw skips")
    return [] if options.system is None else [{"role": "system", "content": options.system}]


def _standard_input() -> str:
    if sys.stdin.isatty():
        note("Type the prompt, then Ctrl-D.")
    data = sys.stdin.buffer.read(4 * MAX_CHARACTERS + 1)
    if len(data) > 4 * MAX_CHARACTERS:
        raise InputError(f"standard input is longer than the limit of {MAX_CHARACTERS} characters")
    return decode_text(data, "standard input").removesuffix("\n")  # as echo and editors add one


def _next_line(interactive: bool) -> str | None:
    try:
        return input("> " if interactive else "").removeprefix("\ufeff").strip()
    except EOFError:
        return None
    except UnicodeDecodeError:
        raise InputError("standard input is not UTF-8 text") from None


def _coloured(text: str, source: str) -> str:
    return f"\x1b[{_COLOURS[source]}m{text}\x1b[0m"


def _show(stream: Stream, explain: bool) -> Output:
    sources, thinking = Counter[str](), False

    def show_thought(piece: str) -> None:
        """On standard error, so that a pipe gets the answer alone."""
        nonlocal thinking
        thinking = True
        print(visible(piece), end="", file=sys.stderr, flush=True)

    stream.on_thought = show_thought
    with contextlib.closing(stream):
        for piece in stream:
            if thinking:
                thinking = False
                print("\n", file=sys.stderr, flush=True)
            sources[stream.source] += 1
            shown = visible(piece) if sys.stdout.isatty() else piece
            print(_coloured(shown, stream.source) if explain else shown, end="", flush=True)
    print(flush=True)
    output = stream.output
    assert output
    stats = output.stats
    if explain:
        print("  ".join(_coloured(f"{source}: {sources[source]}", source) for source in _COLOURS), file=sys.stderr)
    note(
        f"{len(output.token_ids)} tokens, {stats.tokens_per_second:.1f} tokens/s, "
        f"{stats.tokens_per_step:.2f} tokens/step; "
        f"prompt of {stats.prompt_tokens} tokens in {stats.prefill_seconds:.2f} s"
        + ("; cut off at --max-tokens or the end of the context" if output.finish_reason == "length" else "")
    )
    return output
