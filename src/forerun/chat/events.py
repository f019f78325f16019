"""What comes out of the runner. A choice has any number of Tokens, and then one Finished or one Aborted."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from forerun.chat.request import WrittenCall
from forerun.chat.scanner import CallPiece
from forerun.core.request import FinishReason, Stats
from forerun.core.sampling import Logprobs
from forerun.core.tree import Source
from forerun.errors import ForerunError


@dataclass(frozen=True)
class ToolCall:
    id: str
    name: str
    arguments: dict[str, Any]

    @classmethod
    def of(cls, call_id: str, call: WrittenCall) -> "ToolCall":
        return cls(call_id, call.name, json.loads(call.arguments))


@dataclass(frozen=True)
class Output:
    text: str
    token_ids: list[int]  # up to the one that ended the answer, which the text leaves out
    finish_reason: FinishReason
    stats: Stats
    logprobs: list[Logprobs] | None
    reasoning: str = ""  # what the model thought before its answer
    reasoning_tokens: int = 0  # of token_ids
    tool_calls: list[ToolCall] = field(default_factory=list)
    prompt_logprobs: list[Logprobs] | None = None  # of each of the prompt's tokens but the first

    @property
    def message(self) -> dict[str, Any]:
        """The assistant's turn, to be added to the conversation."""
        calls = [
            {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
            for call in self.tool_calls
        ]
        more = {"reasoning_content": self.reasoning, "tool_calls": calls}
        return {"role": "assistant", "content": self.text} | {name: value for name, value in more.items() if value}

    @property
    def choices(self) -> list["Output"]:
        """All `n` answers to the prompt, of which this is the first."""
        return [self, *vars(self).get("_others", ())]

    @cached_property
    def parsed(self) -> Any:
        """The text as an instance of `response_format`, if that was a type, or else as JSON."""
        try:
            if self.finish_reason == "length" and self.text[-1:].isdigit():
                raise ValueError("a number may go on")
            return vars(self).get("_parse", json.loads)(self.text)
        except ValueError as error:
            cut_off = "it was cut off at max_tokens or the end of the context" * (self.finish_reason == "length")
            raise ForerunError(f"the answer cannot be parsed: {cut_off or ' '.join(str(error).split())}") from error

    def _attach(self, parse: Callable[[str], Any], others: Sequence["Output"] = ()) -> "Output":
        """These are no fields, so that `dataclasses.asdict` still gives JSON."""
        vars(self).update(_parse=parse, _others=others)
        return self


@dataclass(frozen=True, slots=True)
class Token:
    """One for each token but the end token, however many a step yields."""

    choice: int
    id: int
    source: Source
    logprobs: Logprobs | None
    text: str  # empty while it is half a character, part of a thought or part of a tool call
    thought: str = ""
    calls: Sequence[CallPiece] = ()


@dataclass(frozen=True, slots=True)
class Finished:
    """Its text, thought and calls are what was held back until the end."""

    choice: int
    output: Output
    text: str
    sources: Sequence[int]  # of each token
    drafted_predictions: int
    thought: str = ""
    calls: Sequence[CallPiece] = ()
    tool_calls: Sequence[WrittenCall] = ()  # all that are whole
    cut_off: str = ""  # a last call that is not, as it was written
    stop_string: str | None = None  # that ended the answer
    prompt_logprobs: Sequence[Logprobs] = ()  # if asked for, of each of the prompt's tokens but the first


@dataclass(frozen=True, slots=True)
class Progress:
    """Through the prompt, for a request that asks. It comes before the Tokens."""

    choice: int
    total: int
    cached: int
    processed: int  # the cached tokens included
    seconds: float


@dataclass(frozen=True, slots=True)
class Aborted:
    choice: int
    error: BaseException | None  # None if it was cancelled
    stats: Stats
    tokens: int


Event = Progress | Token | Finished | Aborted
