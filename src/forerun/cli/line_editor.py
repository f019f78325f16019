"""Reading a person's turns, with editing, history and pasted blocks."""

import asyncio
import os
import re
import sys
from collections.abc import Iterator
from contextlib import suppress

from prompt_toolkit import PromptSession
from prompt_toolkit.completion import WordCompleter
from prompt_toolkit.filters import Condition, has_focus
from prompt_toolkit.history import FileHistory, History, InMemoryHistory
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.output import create_output

from forerun import storage
from forerun.cli.history import history_path
from forerun.cli.terminal import note
from forerun.ownership import HISTORY, writable_target

_PASTE_SECONDS = 0.03  # a key that follows Enter within this time was not typed
_QUOTES = '"""'


class _PrivateHistory(FileHistory):
    """It makes its file anew if that is deleted meanwhile. A history that cannot be written stops no chat."""

    def load_history_strings(self) -> list[str]:
        with suppress(OSError):
            return list(super().load_history_strings())
        return []

    def store_string(self, string: str) -> None:
        with suppress(OSError), storage.if_writable():
            storage.home().mkdir(parents=True, exist_ok=True, mode=0o700)
            os.close(os.open(writable_target(history_path(), HISTORY), os.O_CREAT | os.O_WRONLY, 0o600))
            super().store_string(string.encode(errors="replace").decode())


def _keys(session: PromptSession[str]) -> KeyBindings:
    """Terminals mark a paste, and prompt_toolkit takes it whole. For one that does not, Enter waits for more keys."""
    keys, buffer, writing = KeyBindings(), session.default_buffer, has_focus(session.default_buffer)
    is_command = Condition(lambda: bool(re.fullmatch(r"/\w*", buffer.text)))

    async def send_unless_more_comes(before: str, after: str) -> None:
        await asyncio.sleep(_PASTE_SECONDS)
        if buffer.text == after:
            buffer.text = before
            buffer.validate_and_handle()

    @keys.add("c-m", filter=writing)
    @keys.add("c-j", filter=writing)
    def enter(event: KeyPressEvent) -> None:
        if [press.key for press in (*event.previous_key_sequence, *event.key_sequence)] == ["c-m", "c-j"]:
            return
        text = buffer.text
        is_quoting = (
            bool(re.match(rf"(/\w+ +)*{_QUOTES}", text.replace("/set system", "/system", 1)))
            and text.count(_QUOTES) == 1
        )
        if re.fullmatch(r"/\w+( .*)?", text) and not is_quoting:
            buffer.validate_and_handle()
            return
        buffer.insert_text("\n")
        if not is_quoting:
            event.app.create_background_task(send_unless_more_comes(text, buffer.text))

    keys.add("escape", "c-m", filter=writing)(lambda event: buffer.insert_text("\n"))
    keys.add("c-i", filter=writing & ~is_command)(lambda event: buffer.insert_text("\t"))
    return keys


def typed_turns(commands: list[str], *, remember: bool) -> Iterator[str]:
    history: History = _PrivateHistory(history_path()) if remember else InMemoryHistory()
    session = PromptSession[str](
        "> ",
        multiline=True,
        prompt_continuation="  ",
        history=history,
        completer=WordCompleter(commands, sentence=True),
        complete_while_typing=False,
        reserve_space_for_menu=0,
        enable_suspend=True,
        output=create_output(sys.stdout if sys.stdout.isatty() else sys.stderr),
    )
    session.key_bindings = _keys(session)
    while True:
        try:
            text = session.prompt()
        except EOFError:
            return
        except KeyboardInterrupt:
            note("Ctrl-D or /exit ends the chat.")
            continue
        quoted = re.fullmatch(f"{_QUOTES}\n?(.*?)\n?{_QUOTES}\\s*", text, re.DOTALL)
        yield (quoted[1] if quoted else text).strip("\n")
