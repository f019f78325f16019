"""Reading a body. A field that is not declared is no error, but it is named among the unused."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Annotated, Any, ClassVar, Self, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from forerun.chat.request import joined_parts
from forerun.server.errors import ApiError

MAX_MESSAGES = 50_000
TEXT_ONLY = "images, audio and files are not supported: this server takes and makes text only"
FREE_TEXT = "input"  # the one argument of the function that stands for a custom tool

_Item = TypeVar("_Item")
Items = Annotated[list[_Item], Field(fail_fast=True)]
Schema = dict[str, Any]

_UNREADABLE = re.compile("^(type|data|blob|signature|cache_control)$|encrypted|(^|_)id$|image|audio|_data$")
_ESCAPE = re.compile(r"\\(?:ud[89ab]..\\ud[c-f]..|(ud[89a-f]..)|.)", re.IGNORECASE)


def whole_characters(data: bytes) -> str:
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
            return cls.model_validate_json(whole_characters(data))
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


def left_out(kind: str) -> str:
    """What the model reads in place of a part that is no text. A refusal would recur at every turn of a session."""
    what = next((name for name in ("image", "audio", "video", "file", "document") if name in kind), "part")
    return f"[{what} left out: this model reads only text]"


class TextPart(Fields):
    harmless = frozenset(["annotations", "logprobs", "citations", "parsed", "parsed_output"])
    type: str = "text"
    text: str | None = None
    refusal: str | None = None
    thinking: str = ""
    name: str = ""  # of a tool that it refers to
    stands_for: str = ""  # the type of the part that was given

    @model_validator(mode="before")
    @classmethod
    def _in_place_of_another(cls, given: object) -> object:
        if not isinstance(given, dict) or not isinstance(kind := given.get("type", "text"), str):
            return given
        is_read = (
            "text" in kind or kind in ("thinking", "tool_reference", "refusal") or isinstance(given.get("text"), str)
        )
        return given if is_read else {"text": left_out(kind), "stands_for": kind or "part"}

    @model_validator(mode="after")
    def _is_text(self) -> Self:
        if self.text is None and self.type == "text":
            raise ValueError("a text part needs a text")
        return self

    def unmet(self) -> Iterator[str]:
        yield from filter(None, [self.stands_for])


def check_first_question(roles: Iterable[str | None], has_tools: bool, stand_ins: Iterable[str]) -> None:
    """Before there is a session to end, a question about a picture is better refused than answered blind."""
    if not (has_tools or set(roles) - {"system", "developer", "user"}) and any(stand_ins):
        raise ValueError(TEXT_ONLY)


Parts = Annotated[Items[TextPart], BeforeValidator(listed)]


def joined(parts: list[TextPart], references: Mapping[str, str] = {}) -> str:
    return joined_parts(part.text or part.refusal or references.get(part.name, part.name) for part in parts)


def free_text(arguments: str) -> str:
    return str(json.loads(arguments).get(FREE_TEXT, ""))


def readable(value: object) -> str:
    """What can be read of a value of unknown form: its texts, without identifiers and encoded data."""
    texts, waiting = [], [value]
    while waiting:
        if isinstance(one := waiting.pop(), dict):
            waiting += (inner for name, inner in reversed(one.items()) if not _UNREADABLE.search(name))
        elif isinstance(one, list):
            waiting += reversed(one)
        elif isinstance(one, str):
            texts.append(one)
    return joined_parts(texts)
