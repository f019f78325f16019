"""What comes out of the runner. A choice has any number of Tokens, and then one Finished or one Aborted."""

from collections.abc import Sequence
from dataclasses import dataclass

from forerun.chat.request import ToolCall
from forerun.chat.scanner import CallPiece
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
    reasoning: str = ""  # what the model thought before its answer
    reasoning_tokens: int = 0  # of token_ids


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
    tool_calls: Sequence[ToolCall] = ()  # all that are whole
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
