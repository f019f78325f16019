"""What stands in for the options and the messages that a request leaves out. This is the one place that decides it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from forerun.chat.request import GenerationRequest, Message
from forerun.config import RANDOM_SEED, GenerationConfig

_OF_THINKING = frozenset(["think", "reasoning_effort", "thinking_budget"])


@dataclass(frozen=True, kw_only=True)
class Defaults:
    options: Mapping[str, Any] = field(default_factory=dict)  # the server's, and the stop strings of an Ollama model
    advice: Mapping[str, Any] | None = None  # the model's, unless the sampling is fixed
    system: str = ""
    examples: Sequence[Message] = ()  # that open every conversation

    def config(self, request: GenerationRequest) -> GenerationConfig:
        """What the request gives comes first, then the model's advice, its protocol's custom, and our own."""
        advised = {} if self.advice is None else {**request.customary, **self.advice}
        options = {**self.options, **advised}
        if _OF_THINKING & request.options.keys():
            options.pop("think", None)
        options |= request.options
        if options.get("seed") in (None, RANDOM_SEED):
            options["seed"] = request.spare_seed
        return GenerationConfig(**options)

    def messages(self, given: Sequence[Message]) -> list[Message]:
        own = int(given[0]["role"] == "system")
        system = given[:own] or [{"role": "system", "content": self.system}] * bool(self.system)
        return [*system, *self.examples, *given[own:]]
