"""What comes out of the runner. A choice has any number of Tokens, and then one Finished or one Aborted."""

from collections.abc import Sequence
from dataclasses import dataclass

from forerun.chat.request import ToolCall
from forerun.core.request import FinishReason, Stats
from forerun.core.sampling import Logprobs
from forerun.core.tree import Source


@dataclass(frozen=True)
class Output:
    text: str
    token_ids: list[int]  # up to the one that ended the answer, which the text leaves out
    finish_reason: FinishReason
    stats: Stats
    logprobs: list[Logprobs] | None


@dataclass(frozen=True, slots=True)
class Token:
    """One for each token but the end token, however many a step yields."""

    choice: int
    id: int
    source: Source
    logprobs: Logprobs | None
    text: str  # empty while it is half a character, or part of a tool call
    tool_calls: Sequence[ToolCall]  # that it completes


@dataclass(frozen=True, slots=True)
class Finished:
    choice: int
    output: Output
    text: str  # that was held back, such as a tool call that was cut off
    sources: Sequence[int]  # of each token
    drafted_predictions: int


@dataclass(frozen=True, slots=True)
class Aborted:
    choice: int
    error: BaseException | None  # None if it was cancelled
    stats: Stats
    tokens: int


Event = Token | Finished | Aborted
