"""Files of prompts: JSONL of prompts or conversations, or plain text with a prompt on each line."""

import io
import json
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from forerun import storage
from forerun.api.translate import prompt_of
from forerun.chat.request import Message, Prompt
from forerun.core.request import check_prompt
from forerun.errors import InputError
from forerun.runtime.model import Model

MAX_FILE_BYTES = 1 << 30
_CHAT_IDS = range(81, 161)  # Spec-Bench counts MT-Bench's eight categories as one task
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant", "chatgpt": "assistant", "model": "assistant"}
_ROLES = ("system", "developer", "user", "assistant", "tool")

_Record = TypeVar("_Record")


@dataclass(frozen=True)
class TaskPrompt:
    task: str
    text: str  # of a conversation, its JSON
    line: int
    prediction: str | None = None
    conversation: list[Message] | None = None
    tools: Any = None

    def messages(self) -> list[Message]:
        """Up to the answer. The model writes a conversation's last answer anew."""
        messages = self.conversation or [{"role": "user", "content": self.text}]
        return messages[:-1] if len(messages) > 1 and messages[-1]["role"] == "assistant" else messages

    def prompt(self, raw: bool = False) -> Prompt:
        if raw and (self.conversation or self.tools):
            raise InputError("a conversation needs the chat template, which --raw leaves out")
        return self.text if raw else self.chat(self.messages())

    def chat(self, messages: list[Message], *, finished: bool = False) -> Prompt:
        return prompt_of(messages, {"tools": self.tools, "add_generation_prompt": not finished})


def built_in(name: str) -> Path:
    return Path(__file__).with_name("data") / f"{name}_prompts.jsonl"


def decode_text(data: bytes, origin: object) -> str:
    try:
        text = io.TextIOWrapper(io.BytesIO(data), "utf-8-sig").read()
    except UnicodeDecodeError as error:
        raise InputError(f"{origin} is not UTF-8 text (byte {error.start}); save it as UTF-8") from None
    if "\0" in text:
        raise InputError(f"{origin} is not UTF-8 text (it holds NUL bytes); save it as UTF-8")
    return text


def read_text(path: Path, most_bytes: int = MAX_FILE_BYTES) -> str:
    try:
        return decode_text(storage.read_at_most(path, most_bytes), path)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None


def read_prompts(path: Path) -> list[TaskPrompt]:
    return read_records(path, task_prompt)


def is_jsonl(path: Path, start: str) -> bool:
    return path.suffix.lower() in (".jsonl", ".ndjson", ".json") or bool(re.match(r'{\s*"', start))


def read_records(path: Path, parse: Callable[[dict[str, Any], int], _Record]) -> list[_Record]:
    """`parse` gets each line's fields and number, and may raise a ValueError. A line of plain text is a "prompt"."""
    lines = [(number, line.strip()) for number, line in enumerate(read_text(path).split("\n"), 1) if line.strip()]
    if not lines:
        raise InputError(f"{path} holds no prompts")
    is_json, records = is_jsonl(path, lines[0][1]), []
    for number, line in lines:
        try:
            records.append(parse(fields_of(json.loads(line)) if is_json else {"prompt": line}, number))
        except json.JSONDecodeError as error:
            raise InputError(f"{path}, line {number}: not one JSON object on one line ({error.msg})") from None
        except (ValueError, RecursionError) as error:
            raise InputError(f"{path}, line {number}: {error}") from None
    return records


def fields_of(record: object) -> dict[str, Any]:
    return {key.strip().lower(): value for key, value in record.items()} if isinstance(record, dict) else {}


def task_prompt(fields: dict[str, Any], line: int) -> TaskPrompt:
    turns, conversation = fields.get("turns"), fields.get("messages", fields.get("conversations"))
    text = turns[0] if isinstance(turns, list) and turns else fields.get("prompt")
    if conversation is not None:
        text = json.dumps([conversation := _messages(conversation), fields.get("tools")])
    if not isinstance(text, str) or not text.strip():
        raise ValueError(
            'expected an object with a "prompt" string, or a list of "messages", "conversations" or "turns"'
        )
    if not isinstance(prediction := fields.get("prediction"), str | None):
        raise ValueError('"prediction" must be a string')
    is_chat = turns and str(fields.get("question_id")).removesuffix(".0") in map(str, _CHAT_IDS)
    task = "chat" if is_chat else str(fields.get("category") or "prompts").strip().lower()
    return TaskPrompt(task, text, line, prediction, conversation, fields.get("tools"))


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


def distinct(prompts: Iterable[TaskPrompt]) -> list[TaskPrompt]:
    """The first of each text."""
    firsts: dict[str, TaskPrompt] = {}
    for prompt in prompts:
        firsts.setdefault(prompt.text, prompt)
    return list(firsts.values())


def check_lengths(prompts: Iterable[TaskPrompt], model: Model, raw: bool) -> None:
    """Refuses a prompt that cannot be answered now, and not an hour into the job."""
    for prompt in prompts:
        try:
            check_prompt(model.encode(prompt.prompt(raw)), model.backend.max_context)
        except InputError as error:
            raise InputError(f"line {prompt.line} of the prompts: {error}") from None
