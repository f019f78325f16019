"""The errors that Forerun raises on purpose. Each message is one line that names the cause."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from numbers import Integral, Real


class ForerunError(Exception):
    """The base of every error below."""


class InputError(ForerunError, ValueError):
    """A prompt, an option or a file of prompts cannot be used."""


class UnknownOptionError(InputError, TypeError):
    """It is also what Python raises for an unknown keyword."""


class ContextError(InputError):
    """A text leaves no room for an answer."""

    def __init__(self, name: str, tokens: str, max_context: int) -> None:
        super().__init__(name, tokens, max_context)

    def __str__(self) -> str:
        return "the {} has {} tokens, which leaves no room in the model's context of {}".format(*self.args)


class ModelError(ForerunError):
    """A model cannot be found, read or run."""


class ModelLostError(ModelError):
    """A model that was running can answer nothing more until it is loaded again."""


class UnsupportedError(ModelError):
    """A model or a call is sound, but this way of running it cannot serve it."""


class DeviceError(ModelError):
    """A GPU gives wrong results."""


class UnreadError(ModelError):
    """A file holds a tensor that the native core cannot use."""


@contextmanager
def naming_prompt(index: int, count: int) -> Iterator[None]:
    """Makes an error say which of several prompts it is about."""
    try:
        yield
    except InputError as error:
        if count == 1:
            raise
        if isinstance(error, ContextError):
            raise ContextError(f"{error.args[0]} at index {index}", *error.args[1:]) from None
        raise InputError(f"the prompt at index {index} is refused: {error}") from None


def check_integer(name: str, value: object, low: int, high: float = math.inf) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or not low <= int(value) <= high:
        allowed = f"of at least {low}" if high == math.inf else f"from {low} to {high}"
        raise InputError(f"{name} must be a whole number {allowed}, not {value!r}")


def check_number(name: str, value: object, low: float, high: float, *, above_low: bool = False) -> None:
    is_number = isinstance(value, Real) and not isinstance(value, bool)
    if not is_number or not low <= value <= high or (above_low and value == low):  # type: ignore[operator]
        allowed = f"above {low:g} and at most {high:g}" if above_low else f"from {low:g} to {high:g}"
        raise InputError(f"{name} must be a number {allowed}, not {value!r}")
