"""What heads are trained on: prompts that the model will answer, and finished conversations."""

import hashlib
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from forerun.chat.request import ChatRequest, Message, as_prompt
from forerun.core.request import check_prompt
from forerun.errors import InputError
from forerun.prompts import fields_of, read_records, task_prompt
from forerun.runtime.model import Model

_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant", "chatgpt": "assistant", "model": "assistant"}
_ROLES = ("system", "developer", "user", "assistant", "tool")


@dataclass(frozen=True)
class Example:
    tokens: NDArray[np.int32]
    answer_start: int  # of the first answer; the length of the tokens if the model is to write it

    @property
    def finished(self) -> bool:
        return self.answer_start < len(self.tokens)

    @property
    def digest(self) -> int:
        return int.from_bytes(hashlib.sha256(self.tokens.tobytes()).digest()[:7])


def read_examples(path: Path, model: Model, raw: bool) -> list[Example]:
    """Each distinct example once, in a shuffled order that does not depend on the file's."""
    examples = {example.digest: example for example in read_records(path, partial(_example, model, raw))}
    if len(examples) < 2:
        raise InputError(f"{path} needs at least two different prompts: one to learn from, and one to hold out")
    return [examples[digest] for digest in sorted(examples)]


def _example(model: Model, raw: bool, fields: dict[str, Any], line: int) -> Example:
    turns = fields.get("messages", fields.get("conversations"))
    if turns is None:
        if not fields.keys() & {"prompt", "turns"}:
            raise ValueError('expected an object with a "prompt" string, or a "messages" or "conversations" list')
        tokens = model.encode(as_prompt(task_prompt(fields, line).prompt(raw)))
        answer_start = len(tokens)
    elif raw:
        raise ValueError("a conversation needs the chat template, which --raw leaves out")
    else:
        messages = _messages(turns)
        roles = [message["role"] for message in messages]
        tokens = model.encode(ChatRequest(messages, finished=roles[-1] == "assistant"))
        answer_start = len(tokens)
        if roles[-1] == "assistant":
            question = messages[: roles.index("assistant")]
            answer_start = min(len(model.encode(ChatRequest(question))), len(tokens) - 1) if question else 0
    check_prompt(tokens, model.backend.max_context)
    return Example(np.array(tokens, np.int32), answer_start)


def _messages(turns: object) -> list[Message]:
    """OpenAI's messages have a role and a content; ShareGPT's a "from" and a "value"."""
    if not isinstance(turns, list) or not turns:
        raise ValueError("a conversation must be a list of at least one message")
    messages: list[Message] = []
    for number, turn in enumerate(map(fields_of, turns), 1):
        role = str(turn.get("role", turn.get("from"))).strip().lower()
        role = _SHAREGPT_ROLES.get(role, role)
        if role not in _ROLES:
            raise ValueError(f"message {number} needs a role such as user, assistant, human or gpt")
        content = turn.get("content", turn.get("value"))
        messages.append({**turn, "role": role, "content": content or "" if turn.get("tool_calls") else content})
    return messages
