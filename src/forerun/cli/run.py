"""`forerun run`."""

import argparse
import os
import re
import sys
from contextlib import suppress

from forerun.checkpoint.files import CONFIG
from forerun.checkpoint.names import HubName, LocalName, has_hub_prefix, parse_name
from forerun.checkpoint.notes import Note
from forerun.cli.answering import check_whole, generation_options, load, opening
from forerun.cli.display import Display
from forerun.cli.standard_input import read_all, read_if_piped
from forerun.cli.terminal import is_terminal
from forerun.errors import ForerunError, InputError
from forerun.prompts import read_text
from forerun.text.tokenizer import MAX_TEXT_BYTES

_QUANT = re.compile(r"(^|-)([IT]?Q|B?F|MXFP)\d", re.IGNORECASE)


def run(options: argparse.Namespace) -> None:
    prompt = next(iter(options.words), None)
    if prompt and "model" not in options and _names_a_model(prompt):
        options.model, prompt = prompt, None
        if is_terminal(sys.stdin) and not options.prediction and options.stdin is None:  # as in Ollama
            from forerun.cli.chat import chat

            return chat(options)
    arguments, messages = generation_options(options), opening(options.system, options.raw)
    prediction = read_text(options.prediction, MAX_TEXT_BYTES) if options.prediction else None
    may_be_piped = options.stdin is None and prompt not in (None, "-")
    if prompt in (None, "-"):
        if options.stdin is False:
            raise InputError("there is no prompt, and --no-stdin forbids reading one")
        prompt = read_all()
    elif options.stdin:
        prompt = _joined(read_all(), prompt)
    if not (prompt if options.raw else prompt.strip()):
        raise InputError("the prompt is empty")
    with load(options) as llm:  # meanwhile the program before it in a pipe does its work
        text = _joined(read_if_piped(), prompt) if may_be_piped else prompt
        asked = text if options.raw else [*messages, {"role": "user", "content": text}]
        output = Display(explain=options.explain).show(llm.stream(asked, prediction=prediction, **arguments))
    check_whole(output, arguments)
    return None


def _joined(piped: str, prompt: str) -> str:
    return f"{piped}\n\n{prompt}" if piped.strip() else prompt


def _names_a_model(word: str) -> bool:
    """A lone argument is the prompt, unless nobody would mean it as one."""
    with suppress(ForerunError, OSError, ValueError):
        match parse_name(word):
            case LocalName(ollama=None, path=path):
                return path.suffix.lower() == ".gguf" or (bool(os.path.dirname(word)) and (path / CONFIG).is_file())
            case LocalName():
                return ":" in word or is_terminal(sys.stdin)
            case HubName() as name:
                has_run = "/" in word and Note.read(name.label).path.exists()
                return bool(has_hub_prefix(word) or name.file or _QUANT.search(name.tag) or has_run)
    return False
