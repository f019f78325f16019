"""Texts of a conversation as an answer would repeat them, where the prompt spells them otherwise.

A file may arrive inside JSON or with numbered lines, and be written back plainly; or arrive plainly, and be written
back inside JSON. Its tokens then differ at every line, so copying from the prompt keeps breaking off.
"""

import json
import re
from collections.abc import Iterator, Sequence

from forerun.chat.request import Message

_MOST_CHARACTERS = 48_000  # of the latest texts that are looked at
_LEAST_CHARACTERS = 80  # of one
_JSON_STRING = re.compile(r'"(?:[^"\\]|\\.)*+"')
_LINE_NUMBER = re.compile(r"^ *\d+(?:\t|\u2192|: |\| ?)", re.MULTILINE)


def respellings(messages: Sequence[Message], prompt: str, *, in_json: bool) -> str:
    """`in_json` says that the answer may be JSON, or a tool call in it."""
    found: list[str] = []
    room = _MOST_CHARACTERS
    for text in _texts(messages):
        if (room := room - len(text)) < 0:
            break
        if len(_LINE_NUMBER.findall(text)) > max(text.count("\n") / 2, 1):
            text = _LINE_NUMBER.sub("", text)
        for spelled in [text, json.dumps(text, ensure_ascii=False)] if in_json else [text]:
            if spelled.strip().strip('"') not in prompt:
                found.append(spelled)
    return "\n".join(reversed(found))


def _texts(messages: Sequence[Message]) -> Iterator[str]:
    """The latest first. Of JSON, they are its long strings."""
    for message in reversed(messages):
        calls = message.get("tool_calls") or ()
        written = [message["content"]] * (message["role"] != "system")
        for text in *(call["function"]["arguments"] for call in calls), *written:
            text = text[:_MOST_CHARACTERS]
            strings = _strings(text) if text.lstrip().startswith(("{", "[", '"')) else []
            yield from (one for one in strings or [text] if len(one) >= _LEAST_CHARACTERS and "\n" in one)


def _strings(text: str) -> list[str]:
    try:
        strings = [json.loads(string) for string in _JSON_STRING.findall(text) if len(string) >= _LEAST_CHARACTERS]
    except ValueError:
        return []
    return [string.encode(errors="replace").decode() for string in strings]
