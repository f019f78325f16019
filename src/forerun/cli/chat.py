"""`forerun chat`."""

import argparse
import sys

from forerun.api.llm import LLM
from forerun.cli.answering import check_whole, generation_options, load
from forerun.cli.conversation import COMMANDS, Conversation
from forerun.cli.display import Display
from forerun.cli.standard_input import piped_lines
from forerun.cli.terminal import has_styles, is_terminal, note
from forerun.errors import ContextError, ForerunError


def chat(options: argparse.Namespace) -> None:
    """At a terminal, an error or Ctrl-C ends one turn. With piped input it ends the program."""
    interactive = is_terminal(sys.stdin)
    conversation = Conversation(generation_options(options), options.system, options.raw, options.explain, interactive)
    with load(options) as llm:
        if interactive:
            from forerun.cli.line_editor import typed_turns  # slow to import

            note("/help lists the commands, and Ctrl-D ends the chat.")
        for text in typed_turns(list(COMMANDS), remember=options.learn is not False) if interactive else piped_lines():
            try:
                if not conversation.obey(text) and text.strip():
                    _answer(llm, conversation, text if "\n" in text else text.strip())
            except KeyboardInterrupt:
                if not interactive:
                    raise
                note("Stopped.")
            except (ForerunError, OSError) as error:
                if not interactive:
                    raise
                note(f"forerun: {error}" + "; /clear starts a new conversation" * isinstance(error, ContextError))
            if conversation.ended:
                return


def _answer(llm: LLM, conversation: Conversation, text: str) -> None:
    display = Display(explain=conversation.explain)
    if conversation.wants_markdown and has_styles(sys.stdout):
        from forerun.cli.markdown import MarkdownDisplay  # slow to import

        display = MarkdownDisplay()
    stream = llm.stream(conversation.prompt_with(text), **conversation.options)
    try:
        check_whole(display.show(stream), conversation.options)
    finally:
        if stream.output or display.text:  # of an answer that was stopped, the part that was shown stays
            conversation.add(text, display.text, display.thought)
