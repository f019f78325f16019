"""What a caller asks for, whether it is Python, the terminal or an HTTP protocol."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from forerun.config import GenerationConfig

Message = Mapping[str, Any]  # in transformers' form; beside a ToolUse, a call's arguments are JSON text
Schema = Mapping[str, Any]

MAX_CHOICES = 128


class Tool(NamedTuple):
    name: str
    parameters: Schema | None
    strict: bool  # whether a keyword that cannot be enforced is refused, or left to the model
    definition: Mapping[str, Any]  # as the chat template shows it to the model
    deferred: bool = False  # the model learns of it from a message, and not with the others


class WrittenCall(NamedTuple):
    name: str
    arguments: str  # JSON


@dataclass(frozen=True)
class ToolUse:
    offered: Sequence[Tool] = ()
    only: Collection[str] | None = None  # the names of those that it may call
    required: bool = False
    parallel: bool = True
    text_is_free: bool = True  # or else a schema or a grammar holds it, and no call can follow it

    @property
    def shown(self) -> list[Tool]:
        return [tool for tool in self.offered if not tool.deferred]

    @property
    def callable(self) -> list[Tool]:
        return [tool for tool in self.offered if self.only is None or tool.name in self.only]


@dataclass(frozen=True)
class ChatRequest:
    messages: Sequence[Message]
    tools: ToolUse | None = None  # without it, earlier calls and their results go to the template as they are
    variables: Mapping[str, Any] = field(default_factory=dict)  # for the template
    finished: bool = False  # no answer follows
    continues: bool = False  # the answer goes on from the last message's end
    after: Sequence[int] = ()  # the tokens of earlier turns, up to the end of an answer's text


@dataclass(frozen=True)
class Infill:
    """The answer is the text between a prefix and a suffix."""

    prefix: str
    suffix: str
    files: Sequence[tuple[str, str]] = ()  # the names and texts of others, for context


@dataclass(frozen=True)
class Spliced:
    """Texts and tokens, in a row."""

    parts: Sequence[str | int]


Prompt = str | list[int] | Spliced | ChatRequest | Infill  # a raw one is continued as it is


@dataclass(frozen=True, kw_only=True)
class GenerationRequest:
    """It has `n` choices for each prompt. Choice i of a prompt uses the seed plus i."""

    prompts: Sequence[Prompt]
    options: Mapping[str, Any] = field(default_factory=dict)  # the fields of a GenerationConfig that were given
    customary: Mapping[str, Any] = field(default_factory=dict)  # its protocol's, for those that the model leaves open
    spare_seed: int | None = None  # in place of a random one
    n: int = 1
    schema: Schema | None = None
    strict_schema: bool = True  # as in Tool
    grammar: str | None = None  # in GBNF or Lark, in place of a schema
    scores_prompt: bool = False  # whether the prompt's tokens get logprobs too
    prompt_only: bool = False  # no token is made
    reports_progress: bool = False  # through the prompt
    predictions: Sequence[str | None] = ()  # one for each prompt, or none

    def __post_init__(self) -> None:
        GenerationConfig(**self.options)  # which checks them

    @property
    def tools(self) -> ToolUse | None:
        """If the answer may call any."""
        chat = self.prompts[0] if self.prompts else None
        return chat.tools if isinstance(chat, ChatRequest) and chat.tools and chat.tools.callable else None

    @property
    def constrained(self) -> bool:
        return self.schema is not None or self.grammar is not None or bool(self.tools)


def as_prompt(prompt: str | Sequence[Message]) -> Prompt:
    return prompt if isinstance(prompt, str) else ChatRequest(prompt)


def joined_parts(texts: Iterable[str]) -> str:
    """The text parts of one message. A new line comes between two that would run together, as "12" and "34" would."""
    pieces: list[str] = []
    for text in filter(None, texts):
        pieces += ["\n", text] if pieces and not (pieces[-1][-1].isspace() or text[0].isspace()) else [text]
    return "".join(pieces)
