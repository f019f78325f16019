"""Leaving out a conversation's oldest turns, for a client that asks for that.

Nothing is remembered between its requests, yet the prefix must stay the same for many turns. So the cuts lie far apart,
and each depends only on what comes before it.
"""

import json
from collections.abc import Iterator
from dataclasses import replace

from forerun.chat.request import ChatRequest


def cuts(chat: ChatRequest, context: int) -> list[int]:
    """Where it may begin, about every quarter of the context, and at the last place possible. The first is 0.

    They count messages, or the tokens of earlier turns if it has those.
    """
    if chat.after:
        return [*range(0, len(chat.after) - 1, max(context // 4, 1)), len(chat.after) - 1]
    return list(dict.fromkeys([0, *_starts(chat, context)]))


def _starts(chat: ChatRequest, characters: int) -> Iterator[int]:
    since, last = 0, 0
    for at, message in enumerate(chat.messages):
        if message["role"] in ("user", "assistant"):  # a result stays with its call
            last = at
            if since >= characters:
                since = 0
                yield at
        if message["role"] != "system":
            since += len(json.dumps(message, ensure_ascii=False))
    yield last


def from_cut(chat: ChatRequest, cut: int) -> ChatRequest:
    """System messages stay, and so does the question that the first of the rest is still answering."""
    if chat.after:
        return replace(chat, after=[*chat.after[:1], *chat.after[1 + cut :]])  # the first may be a BOS
    earlier, rest = chat.messages[:cut], chat.messages[cut:]
    questions = [one for one in earlier if one["role"] == "user" and rest[0]["role"] != "user"]
    return replace(chat, messages=[*(one for one in earlier if one["role"] == "system"), *questions[-1:], *rest])
