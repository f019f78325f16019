"""A chat's messages and settings, and the slash commands that change them."""

import json
import os
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import fields
from pathlib import Path
from typing import Any

from forerun import storage
from forerun.chat.template import plain_messages
from forerun.cli.answering import opening, read_json
from forerun.cli.terminal import note
from forerun.config import EFFORTS, GenerationConfig
from forerun.errors import InputError
from forerun.ownership import SAVED_CHAT

VERSION = 1  # of a saved conversation
COMMANDS = {
    "/help": "",
    "/system": "[TEXT | off]  show, set or remove the system message",
    "/set": "[NAME VALUE]  show or change an option, as in /set temperature 0.7; the value default resets it",
    "/think": f"[on | off | {' | '.join(EFFORTS[1:4])}]  whether, or how hard, the model thinks",
    "/save": "FILE  write the conversation, as JSON",
    "/load": "FILE  go on with a saved conversation",
    "/clear": "start a new conversation",
    "/exit": "end the chat, as Ctrl-D and /bye do",
}
_KEYS = """Ctrl-C stops an answer. Alt-Enter starts a new line, and so does Enter between \"\"\" and \"\"\".
Up and Ctrl-R find earlier input. A space before a slash makes it text."""
_SWITCHES = {"on": True, "true": True, "yes": True, "off": False, "false": False, "no": False}
_KINDS = {one.name: one.metadata["option"].kind for one in fields(GenerationConfig) if one.metadata} | {"stop": str}
del _KINDS["logprobs"]  # a chat does not show them
_OLLAMA_NAMES = {"num_predict": "max_tokens", "repeat_penalty": "repetition_penalty"}


def _switch(name: str, text: str) -> bool:
    if text.lower() not in _SWITCHES:
        raise InputError(f"{name} is on or off, not {text!r}")
    return _SWITCHES[text.lower()]


def _path(text: str) -> Path:
    if not text:
        raise InputError("name a file, as in /save chat.json")
    return Path(os.path.expanduser(text.strip("'\"")))


def _read(path: Path) -> list[dict[str, Any]]:
    """A list of messages is taken too, as other programs write it."""
    saved = read_json(path)
    if isinstance(saved, dict) and isinstance(saved.get("version"), int) and saved["version"] > VERSION:
        raise InputError(f"{path} has format {saved['version']}, which needs a newer Forerun")
    messages = saved.get("messages") if isinstance(saved, dict) else saved
    if not isinstance(messages, list):
        raise InputError(f'{path} is not a saved conversation: it has no list of "messages"')
    try:
        return plain_messages(messages) if messages else []
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


class Conversation:
    def __init__(self, options: dict[str, Any], system: str | None, raw: bool, explain: bool, typed: bool) -> None:
        """If its input is `typed`, a lone word after a slash is taken for a mistyped command."""
        self.options, self.explain, self.ended = options, explain, False
        self._at_start, self._raw, self._typed, self._markdown = dict(options), raw, typed, True
        self._system, self._turns = opening(system, raw), list[dict[str, Any]]()

    @property
    def wants_markdown(self) -> bool:
        return self._markdown and not (self.explain or self._raw or self.options["response_format"] is not None)

    def prompt_with(self, text: str) -> str | list[dict[str, Any]]:
        messages = [*self._system, *self._turns, {"role": "user", "content": text}]
        return "".join(message["content"] for message in messages) if self._raw else messages

    def add(self, question: str, answer: str, thought: str) -> None:
        reasoning = {"reasoning_content": thought} if thought else {}
        self._turns += [{"role": "user", "content": question}, {"role": "assistant", "content": answer, **reasoning}]

    def obey(self, line: str) -> bool:
        """Whether the line was a command."""
        word, *rest = line.split(maxsplit=1) if line.startswith("/") else [""]
        name = {"/bye": "/exit", "/?": "/help"}.get(word.lower(), word.lower())
        if name not in COMMANDS:
            if self._typed and not rest and re.fullmatch(r"/\w*", word):
                raise InputError(f"unknown command {word}; /help lists them")
            return False
        if rest and name in ("/help", "/clear", "/exit"):
            return False
        command: Callable[[str], None] = getattr(self, f"_do_{name[1:]}")
        command("".join(rest).strip())
        return True

    def _do_help(self, _: str) -> None:
        note("\n".join([*(f"{name:8} {summary}" for name, summary in COMMANDS.items() if summary), _KEYS]))

    def _do_clear(self, _: str) -> None:
        self._turns = []

    def _do_exit(self, _: str) -> None:
        self.ended = True

    def _do_system(self, text: str) -> None:
        if text:
            self._system = opening(
                None if text.lower() == "off" else text.removeprefix('"""').removesuffix('"""'), self._raw
            )
        note(f"System message: {self._system[0]['content']}" if self._system else "There is no system message.")

    def _do_think(self, text: str) -> None:
        if text.lower() in EFFORTS:
            self.options |= {"think": True, "reasoning_effort": text.lower()}
        elif text:
            self.options |= {"think": _switch("thinking", text), "reasoning_effort": None}
        state = {None: "on, if the model can", True: "on", False: "off"}[self.options.get("think")]
        note(f"Thinking is {self.options.get('reasoning_effort') or state}.")

    def _do_set(self, text: str) -> None:
        name, _, value = re.sub(r"^parameter\s+", "", text, flags=re.IGNORECASE).partition(" ")  # Ollama's word
        name, value = name.lower().lstrip("-").replace("-", "_"), value.strip()
        name = _OLLAMA_NAMES.get(name, name)
        if name == "system":
            return self._do_system(value)
        if name in ("think", "nothink") and not value:
            return self._do_think("on" if name == "think" else "off")
        if name and name not in self._settings():
            raise InputError(f"unknown option {name!r}; choose from {', '.join(self._settings())}")
        if value and name == "explain":
            self.explain = _switch(name, value)
        elif value and name == "markdown":
            self._markdown = _switch(name, value)
        elif value:
            self._change(name, value)
        return note("\n".join(f"{key} {now}" for key, now in self._settings().items() if name in ("", key)))

    def _settings(self) -> dict[str, object]:
        values = {name: self.options.get(name) for name in _KINDS} | {
            "explain": self.explain,
            "markdown": self._markdown,
        }
        words = {"None": "default", "True": "on", "False": "off"}
        return {name: words.get(repr(value), value) for name, value in values.items()}

    def _change(self, name: str, text: str) -> None:
        options, kind = dict(self.options), _KINDS[name]
        options[name] = text if name == "stop" else text.lower()
        if text.lower() == "default":
            options[name] = self._at_start.get(name)
        elif kind is bool:
            options[name] = _switch(name, text)
        else:
            with suppress(ValueError):  # the config then says what it takes
                options[name] = kind(options[name])
        GenerationConfig(**GenerationConfig.given_in(options))
        self.options = options

    def _do_save(self, text: str) -> None:
        path = _path(text)
        if not path.parent.is_dir():
            raise InputError(f"cannot write {path}: there is no folder {path.parent}")
        saved = json.dumps({"version": VERSION, "messages": [*self._system, *self._turns]}, ensure_ascii=False)
        storage.publish(path, SAVED_CHAT, saved.encode(errors="replace") + b"\n", private=True)
        note(f"Saved {len(self._system + self._turns)} messages in {path}.")

    def _do_load(self, text: str) -> None:
        messages = _read(path := _path(text))
        count = int(bool(messages) and messages[0]["role"] == "system")
        self._system, self._turns = messages[:count], messages[count:]
        note(f"Loaded {len(messages)} messages from {path}.")
