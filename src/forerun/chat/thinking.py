"""How a model thinks before it answers, and holding its thought to a budget."""

import re
from collections.abc import Callable, Collection, Sequence
from enum import Enum, auto
from typing import Any, NamedTuple

import numpy as np

from forerun.config import EFFORTS, GenerationConfig
from forerun.core.sampling import Constraint, Mask
from forerun.core.tree import Tree

# For a template that knows no efforts. The higher ones have no limit.
_TOKENS_FOR_EFFORT = {"minimal": 256, "low": 1024, "medium": 8192}
_THREE_EFFORTS = ("low", "medium", "high")


class ThoughtTags(NamedTuple):
    opening: str
    closing: str
    lead: str = ""  # what a model writes before the closing tag
    closes_any_message: bool = False  # so that a prompt which ends with it says nothing of a thought


THINK = ThoughtTags("<think>", "</think>", "\n")
_KNOWN = (
    ThoughtTags("<|channel|>analysis<|message|>", "<|end|><|start|>assistant", closes_any_message=True),  # gpt-oss
    ThoughtTags("<|channel>thought", "<channel|>", "\n"),  # Gemma 4
    THINK,
    ThoughtTags("[THINK]", "[/THINK]"),  # Mistral
    *(ThoughtTags(f"<{name}>", f"</{name}>", "\n") for name in ("seed:think", "mm:think", "thought")),
    ThoughtTags("<|START_THINKING|>", "<|END_THINKING|>"),  # Cohere
)


def thought_tags(template: str, tokens: Collection[str]) -> ThoughtTags | None:
    """Those that the template mentions, or else `<think>` if that is a token."""
    known = (tags for tags in _KNOWN if tags.opening in template or (tags is THINK and tags.closing in template))
    return next(known, THINK if THINK.opening in tokens else None)


def _nearest(effort: str, template: str, taken: Sequence[str]) -> str:
    """Of two that are as near, the higher. A template that names only its default is gpt-oss's."""
    named = [one for one in EFFORTS if re.search(f"[\"']{one}[\"']", template)]
    known = [one for one in taken if one in _THREE_EFFORTS or len(named) > 1 or "high" in named] or taken
    return min(reversed(known), key=lambda one: abs(EFFORTS.index(one) - EFFORTS.index(effort)))


def thinking_for(config: GenerationConfig, template: str, efforts: Sequence[str]) -> tuple[dict[str, Any], int | None]:
    """The template's variables, and the budget, that the options come to. `efforts` are those that it takes."""
    effort, budget = config.reasoning_effort, config.thinking_budget
    think = True if config.think is None and (effort or budget) else config.think
    variables: dict[str, Any] = {} if think is None else {"enable_thinking": think, "thinking": think}
    if think is False:
        effort, budget = None if "enable_thinking" in template else "low", 0
    if effort and efforts:
        variables["reasoning_effort"] = _nearest(effort, template, efforts)
    elif effort and budget is None:
        budget = _TOKENS_FOR_EFFORT.get(effort)
    return variables, budget


class Start(Enum):
    """Where a prompt leaves the answer."""

    MAY_THINK = auto()
    IN_THOUGHT = auto()
    AFTER_THOUGHT = auto()
    IN_TEXT = auto()  # of a message that it continues


def start_after(prompt: str, continued: str | None, tags: ThoughtTags) -> Start:
    """`continued` is the content of the last message, if the answer goes on from it."""
    if continued is not None:
        return Start.IN_THOUGHT if continued.rfind(tags.opening) > continued.rfind(tags.closing) else Start.IN_TEXT
    if prompt.rstrip().endswith(tags.opening):
        return Start.IN_THOUGHT
    closed = prompt.rstrip().endswith(tags.closing) and not tags.closes_any_message
    return Start.AFTER_THOUGHT if closed else Start.MAY_THINK


class ThoughtBudget:
    """A Constraint that closes the thought after some tokens, and otherwise leaves the answer to its grammar."""

    def __init__(
        self,
        grammar: Constraint | None,
        thinking: Callable[[], bool],
        tokens: int,
        closing: Sequence[int],
        vocab_size: int,
    ) -> None:
        """`thinking` tells whether the thought could be closed after the tokens accepted so far."""
        self._grammar, self._thinking, self._left = grammar, thinking, tokens
        self._closing, self._vocab_size = closing, vocab_size
        self._forced: Sequence[int] = ()
        self._opened = False

    def ready(self) -> bool:
        return not self._grammar or self._grammar.ready()

    def allowed(self) -> Mask | None:
        thinking = self._thinking()
        self._opened |= thinking
        if thinking and self._left <= 0 and not self._forced:
            self._forced = self._closing
        if self._forced:
            return np.arange(self._vocab_size) == self._forced[0]  # type: ignore[no-any-return]
        return self._grammar.allowed() if self._grammar else None

    def accept(self, token: int) -> None:
        self._left, self._forced = self._left - self._opened, self._forced[1:]
        if self._grammar:
            self._grammar.accept(token)

    def steer(self, tree: Tree, nodes: int) -> Tree:
        return self._grammar.steer(tree, nodes) if self._grammar else tree
