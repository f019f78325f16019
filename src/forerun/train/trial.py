"""Whether new heads make `auto` faster. Accurate heads may still cost more time than they save."""

from collections.abc import Iterable
from pathlib import Path
from time import monotonic
from typing import Literal, NamedTuple

from forerun.bench.race import Contender, Tally, race_request
from forerun.chat.request import GenerationRequest
from forerun.config import EngineConfig
from forerun.progress import progress_bar
from forerun.runtime.build import Builder
from forerun.runtime.model import Model

_ANSWER_TOKENS = 96
_LEAST_TOKENS, _ENOUGH_TOKENS = 200, 1500
_LEAST_GAIN = 1.01  # two runs that take turns step by step differ by about this much
_TASK = "held-out"


class Speed(NamedTuple):
    tokens_per_second: float
    tokens_per_step: float

    def __str__(self) -> str:
        return f"{self.tokens_per_second:.1f} tokens/s ({self.tokens_per_step:.2f} a step)"

    @classmethod
    def of(cls, tally: Tally) -> "Speed":
        return cls(tally.tokens / tally.seconds, tally.tokens / tally.steps) if tally.steps else cls(0, 0)


class Trial(NamedTuple):
    tokens: int
    with_heads: Speed
    without: Speed

    @property
    def heads_pay(self) -> bool:
        return self.with_heads.tokens_per_second > _LEAST_GAIN * self.without.tokens_per_second


def try_heads(model: Model, heads: Path, prompts: Iterable[list[int]], deadline: float) -> Trial:
    """Races `auto` with and without them, until it has enough tokens or the `monotonic` deadline is past."""
    choices: dict[str, Path | Literal[False]] = {"with": heads, "without": False}
    contenders = {name: Contender(Builder(EngineConfig(heads=choice)), model) for name, choice in choices.items()}
    tokens = 0
    with progress_bar("Timing auto with and without the heads", total=_ENOUGH_TOKENS, unit="token") as bar:
        for prompt in dict.fromkeys(map(tuple, filter(None, prompts))):
            request = GenerationRequest(prompts=[list(prompt)], options={"max_tokens": _ANSWER_TOKENS})
            race_request(model, contenders, request, _TASK)
            tokens = contenders["with"].tallies[_TASK].tokens
            bar.update(min(tokens, _ENOUGH_TOKENS) - bar.n)
            if tokens >= (_LEAST_TOKENS if monotonic() > deadline else _ENOUGH_TOKENS):
                break
    return Trial(tokens, *(Speed.of(contender.tallies[_TASK]) for contender in contenders.values()))
