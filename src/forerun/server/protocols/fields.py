"""Reading a body. A field that is not declared is no error, but it is named among the unused."""

import re
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, ClassVar, Self, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from forerun.chat.request import joined_parts
from forerun.server.errors import ApiError

MAX_MESSAGES = 50_000
TEXT_ONLY = "images, audio and files are not supported: this server takes and makes text only"

_Item = TypeVar("_Item")
Items = Annotated[list[_Item], Field(fail_fast=True)]
Schema = dict[str, Any]

_ESCAPE = re.compile(r"\\(?:ud[89ab]..\\ud[c-f]..|(ud[89a-f]..)|.)", re.IGNORECASE)


def _whole_characters(data: bytes) -> str:
    """A client that shortens a text may cut a character in half, and then sends that half with every turn."""
    text = data.decode("utf-8-sig", "replace")
    if "\\ud" in text or "\\uD" in text:
        return _ESCAPE.sub(lambda found: "\ufffd" if found[1] else found[0], text)
    return text


class Fields(BaseModel):
    model_config = ConfigDict(extra="allow")
    harmless: ClassVar[frozenset[str]] = frozenset()  # fields that ask for nothing, such as an echoed id

    @model_validator(mode="before")
    @classmethod
    def _null_is_absent(cls, given: object) -> object:
        return {name: value for name, value in given.items() if value is not None} if isinstance(given, dict) else given

    @classmethod
    def parse(cls, data: bytes) -> Self:
        try:
            return cls.model_validate_json(_whole_characters(data))
        except ValidationError as invalid:
            error = max(invalid.errors(include_input=False), key=lambda error: len(error["loc"]))
        param = ".".join(str(part) for part in error["loc"] if "[" not in str(part))[:200] or None
        raise ApiError(400, f"{param or 'the request'}: {error['msg'].removeprefix('Value error, ')}", param)

    def unused(self) -> list[str]:
        extra = self.model_extra or {}
        names = [name for name, value in extra.items() if name not in self.harmless and value not in ([], {}, "")]
        names += self.unmet()
        for name, value in vars(self).items():
            for inner in value if isinstance(value, list) else [value]:
                if isinstance(inner, Fields):
                    names += (f"{name}.{unused}" for unused in inner.unused())
        return list(dict.fromkeys(names))

    def unmet(self) -> Iterator[str]:
        """The declared fields whose values ask for what is not done."""
        return iter(())


def listed(value: object) -> object:
    """A string stands for a text part, alone or among others."""
    parts = [value] if isinstance(value, str) else value
    if not isinstance(parts, list):
        return parts
    return [{"type": "text", "text": part} if isinstance(part, str) else part for part in parts]


class TextPart(Fields):
    harmless = frozenset(["annotations", "logprobs", "citations", "parsed", "parsed_output"])
    type: str = "text"
    text: str | None = None
    refusal: str | None = None
    thinking: str = ""
    name: str = ""  # of a tool that it refers to

    @model_validator(mode="after")
    def _is_text(self) -> Self:
        if self.text is None and self.refusal is None and self.type not in ("thinking", "tool_reference"):
            raise ValueError("a text part needs a text" if "text" in self.type else TEXT_ONLY)
        return self


Parts = Annotated[Items[TextPart], BeforeValidator(listed)]


def joined(parts: list[TextPart], references: Mapping[str, str] = {}) -> str:
    return joined_parts(part.text or part.refusal or references.get(part.name, part.name) for part in parts)
