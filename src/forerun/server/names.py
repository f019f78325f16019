"""Which model a request means. Its name is only ever compared with known ones, and never opened or looked up."""

import math
import re
import time
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from typing import NamedTuple

from pydantic import BaseModel, ValidationError

from forerun.errors import ForerunError
from forerun.runtime.library import models_here
from forerun.server.errors import ApiError
from forerun.server.protocols.fields import whole_characters

_LOOK_SECONDS = 10  # between two looks at the machine's models
_WITH_QUANT = re.compile(r"([^/]+/[^/]+)/.*[-._]((?:i?q|b?f|mxfp)\d\w*)(?:-\d{5}-of-\d{5})?\.gguf")
_UNITS = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600, "": 1}
_AMOUNT = r"(\d+(?:\.\d*)?|\.\d+)(ns|us|µs|ms|s|m|h|$)"


class _Fields(BaseModel):
    model: str | None = None
    name: str | None = None  # as older clients of Ollama have it
    keep_alive: float | str | None = None


class Wish(NamedTuple):
    model: str = ""
    keep_alive: float | None = None  # seconds


def wish_in(body: bytes, *, by_name: bool = False) -> Wish:
    """A body that cannot be read is left for its protocol to refuse."""
    try:
        given = _Fields.model_validate_json(whole_characters(body))
    except ValidationError as invalid:
        if (place := invalid.errors()[0]["loc"][:1]) in (("model",), ("keep_alive",)):
            raise ApiError(400, f"{place[0]} must be a string", str(place[0])) from None
        return Wish()
    name = given.model or (given.name or "") * by_name
    return Wish(name, None if given.keep_alive in (None, "") else _seconds(given.keep_alive))


def _seconds(duration: object) -> float:
    """As Ollama reads it: a number of seconds, or a text such as 1h30m. Below 0 it is for ever."""
    if isinstance(duration, float) and not math.isnan(duration):
        return math.inf if duration < 0 else duration
    if len(text := str(duration).strip()) > 64 or not re.fullmatch(f"[-+]?({_AMOUNT})+", text):
        raise ApiError(400, 'keep_alive must be a number of seconds, or a duration such as "5m"', "keep_alive")
    seconds = float(sum(float(number) * _UNITS[unit] for number, unit in re.findall(_AMOUNT, text)))
    return math.inf if seconds and text.startswith("-") else seconds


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
