"""The keys and values of a config.json or a GGUF header, read with checks of type and range."""

import reprlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NoReturn

from forerun.errors import ModelError

MAX_LAYERS, MAX_HEAD_DIM, MAX_CONTEXT, MAX_SIZE = 1024, 1024, 2**24, 2**20


@dataclass(frozen=True)
class Metadata:
    """A value of None counts as absent."""

    values: Mapping[str, Any]
    where: str  # what stands before a key in a message

    def get(self, key: str, default: Any = None) -> Any:
        value = self.values.get(key)
        return default if value is None else value

    def refuse(self, key: str, wanted: str) -> NoReturn:
        raise ModelError(f"{self.where}{key} must be {wanted}, not {reprlib.repr(self.get(key))}")

    def size(self, key: str, default: int | None = None, most: int = MAX_SIZE, least: int = 1) -> int:
        value = self.get(key, default)
        if type(value) is not int or not least <= value <= most:
            self.refuse(key, f"a whole number from {least} to {most}")
        return value

    def positive(self, key: str, default: float | None = None) -> float:
        value = self.get(key, default)
        if not isinstance(value, int | float) or not 1e-30 < value < 1e30:
            self.refuse(key, "a positive number")
        return float(value)

    def text(self, key: str, default: str | None = None) -> str:
        value = self.get(key, default)
        if not isinstance(value, str):
            self.refuse(key, "a string")
        return value

    def items(self, key: str, kind: Any, count: int | None = None) -> list[Any]:
        values = self.get(key)
        if not isinstance(values, list) or not all(issubclass(one, kind) for one in set(map(type, values))):
            self.refuse(key, "a list of strings" if kind is str else "a list of numbers")
        if count not in (None, len(values)):
            self.refuse(key, f"a list of {count}")
        return values

    def under(self, prefix: str) -> "Metadata":
        """The keys that start with `prefix`, without it."""
        values = {key.removeprefix(prefix): value for key, value in self.values.items() if key.startswith(prefix)}
        return Metadata(values, self.where + prefix)

    def within(self, key: str, defaults: Mapping[str, Any] = {}) -> "Metadata":
        values = self.get(key, {})
        if not isinstance(values, dict):
            self.refuse(key, "an object")
        return Metadata({**defaults, **values}, f"{self.where}{key}.")
