"""Which model a request means. Its name is only ever compared with known ones, and never opened or looked up."""

import math
import re
import time
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from typing import Any

from pydantic import BaseModel, ValidationError

from forerun.errors import ForerunError
from forerun.runtime.library import models_here
from forerun.server.errors import ApiError
from forerun.server.protocols.fields import whole_characters

_LOOK_SECONDS = 10  # between two looks at the machine's models
_WITH_QUANT = re.compile(r"([^/]+/[^/]+)/.*[-._]((?:i?q|b?f|mxfp)\d\w*)(?:-\d{5}-of-\d{5})?\.gguf")
_FOR_EVER = 1e10  # seconds
_UNITS = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600, "": 1}
_AMOUNT = r"(\d+(?:\.\d*)?|\.\d+)(ns|us|µs|ms|s|m|h|$)"


class Wish(BaseModel):
    """What a body asks of the router."""

    model: Any = None
    name: Any = None  # as older clients of Ollama have it, in /api/show
    keep_alive: Any = None

    @property
    def seconds(self) -> float | None:
        return None if self.keep_alive in (None, "") else _seconds(self.keep_alive)


def wish_in(body: bytes) -> Wish:
    """A body that cannot be read is left for its protocol to refuse."""
    with suppress(ValidationError):
        return Wish.model_validate_json(whole_characters(body))
    return Wish()


def _seconds(duration: object) -> float:
    """As Ollama reads it: a number of seconds, or a text such as 1h30m. Below 0 it is for ever."""
    if isinstance(duration, int | float) and duration == duration:  # which NaN is not
        return duration if 0 <= duration < _FOR_EVER else math.inf
    if len(text := str(duration).strip()) > 64 or not re.fullmatch(f"[-+]?({_AMOUNT})+", text):
        raise ApiError(400, 'keep_alive must be a number of seconds, or a duration such as "5m"', "keep_alive")
    seconds = float(sum(float(number) * _UNITS[unit] for number, unit in re.findall(_AMOUNT, text)))
    return _seconds(-seconds if text.startswith("-") else seconds)


def plain(name: str) -> str:
    return name.strip().lower().removeprefix("hf.co/").removesuffix(":latest")


def spellings(name: str) -> Iterator[str]:
    """A GGUF file on the hub is also known by its repository and its quantisation."""
    yield (name := plain(name))
    if found := _WITH_QUANT.fullmatch(name):
        yield f"{found[1]}:{found[2]}"


def listed_as(name: str) -> str | None:
    """Its name in `forerun list`, if this machine has it."""
    return _names_here(time.monotonic() // _LOOK_SECONDS).get(plain(name))


@lru_cache(1)
def _names_here(period: float) -> dict[str, str]:
    with suppress(OSError, ForerunError):
        return {spelled: entry.name for entry in models_here() for spelled in spellings(entry.name)}
    return {}
