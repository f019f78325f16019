"""Mixed requests, of which a fifth are cancelled or malformed."""

import contextlib
import json
import random

from support.servers import CHAT, COMPLETE, user

_WORDS = [
    "why",
    "how",
    "river",
    "stone",
    "apple",
    "three",
    "the",
    "of",
    "and",
    "in",
    "count",
    "list",
    "write",
    "story",
    "poem",
    "code",
    "sum",
    "blue",
    "你好",
    "🙂",
]
_SCHEMA = {"type": "object", "properties": {"n": {"type": "integer"}, "ok": {"type": "boolean"}}, "required": ["n"]}
_EXTRAS = [
    {},
    {"temperature": 0},
    {"n": 2, "seed": 1},
    {"top_k": 5, "frequency_penalty": 1, "stop": ["e ", "."]},
    {"draft": False},
    {"prediction": {"type": "content", "content": "The river is blue."}},
    {"response_format": {"type": "json_schema", "json_schema": {"name": "n", "schema": _SCHEMA}}},
]
_CHAT_EXTRAS = [
    {"logprobs": True, "top_logprobs": 2},
    {"tools": [{"type": "function", "function": {"name": "f", "parameters": _SCHEMA}}], "tool_choice": "required"},
]
_JUNK = [None, -1, 10**30, 1e308, "", "x", [], [[]], [-5], {}, {"a": []}, True, [{"role": 1}], "\ud800"]
_FIELDS = [
    "messages",
    "prompt",
    "n",
    "seed",
    "stop",
    "top_k",
    "top_p",
    "logprobs",
    "max_tokens",
    "logit_bias",
    "tools",
    "response_format",
    "stream",
]


def one_request(server, number, max_tokens):
    """What became of it: a status, or "cancelled"."""
    rng = random.Random(number)
    text, chats = " ".join(rng.choices(_WORDS, k=rng.randrange(1, 12))), rng.random() < 0.6
    route, body = (CHAT, {"messages": user(text)}) if chats else (COMPLETE, {"prompt": text})
    body |= {"max_tokens": rng.randint(1, max_tokens), "stream": rng.random() < 0.5}
    body |= rng.choice(_EXTRAS + _CHAT_EXTRAS * chats)
    if number % 10 == 0:
        with contextlib.closing(server.send(route, body | {"max_tokens": 200})) as connection:
            if body["stream"]:
                connection.getresponse().read(rng.randrange(900))
        return "cancelled"
    if number % 10 == 5:
        whole = json.dumps(body).encode()
        junk = body | {rng.choice(_FIELDS): rng.choice(_JUNK)}
        return server.ask(route, rng.choice([junk, junk, whole[: rng.randrange(len(whole))], rng.randbytes(40)]))[0]
    status, reply = server.ask(route, body)
    assert status == 200, reply
    assert reply.endswith("data: [DONE]\n\n") if body["stream"] else json.loads(reply)["usage"]["completion_tokens"]
    return status
