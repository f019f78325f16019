"""The lines of a batch's input: requests in OpenAI's batch format, objects with a prompt, or plain prompts."""

import codecs
import hashlib
import json
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from forerun.errors import InputError
from forerun.prompts import fields_of, is_jsonl, task_prompt
from forerun.server.bodies import MAX_BODY_BYTES
from forerun.server.protocols.options import LIMITS

CHAT, COMPLETION = "/v1/chat/completions", "/v1/completions"
URLS = (CHAT, COMPLETION, "/v1/responses", "/v1/messages")


class Place(NamedTuple):
    number: int  # counted from 1
    offset: int
    size: int


class Line(NamedTuple):
    number: int
    custom_id: str | None  # None if it has no sound one
    url: str = ""
    body: str = ""  # JSON
    problem: str = ""  # that keeps it from being a request
    opening: tuple[str, str, str] = ("", "", "")  # its first message, all but its last, and its last

    @property
    def digest(self) -> bytes:
        """Of all that it asks. A bad line has only its place to be known by."""
        known_by = self.custom_id, self.url, self.body, self.problem, self.problem and self.number
        return hashlib.sha256(json.dumps(known_by).encode()).digest()


@dataclass(frozen=True)
class Source:
    path: Path
    options: Mapping[str, Any] = field(default_factory=dict)  # for each request that does not set them itself
    # These are only for prompts. A request in OpenAI's format says them itself.
    system: str | None = None
    schema: Mapping[str, Any] | None = None
    raw: bool = False

    @contextmanager
    def opened(self) -> Iterator["Lines"]:
        if self.path.exists() and not self.path.is_file():
            raise InputError(f"{self.path} must be a file, since a batch reads it more than once")
        try:
            file = self.path.open("rb")
        except OSError as error:
            raise InputError(f"cannot read {self.path}: {error.strerror}") from None
        with file:
            yield Lines(self, file)


class Lines:
    def __init__(self, source: Source, file: BinaryIO) -> None:
        self._source, self._file = source, file
        if b"\0" in (start := file.read(4096)) or start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            raise InputError(f"{source.path} is not UTF-8 text; save it as UTF-8")
        self._start = len(codecs.BOM_UTF8) * start.startswith(codecs.BOM_UTF8)
        self._is_json = is_jsonl(source.path, first := start[self._start :].decode(errors="replace").lstrip())
        if self._is_json and re.match(r"\[|\{\s*?[\r\n]", first):
            raise InputError(f"{source.path} must have one JSON object on each line")

    def places(self) -> Iterator[Place]:
        """Of those that are not blank. Latin-1 has a character for each byte, so lengths are offsets."""
        with self._source.path.open(encoding="latin-1", newline="") as file:
            offset, number = len(file.read(self._start)), 0
            while piece := file.readline(MAX_BODY_BYTES):
                size, is_blank, number = len(piece), not piece.strip(" \t\r\n"), number + 1
                while not piece.endswith(("\n", "\r")) and (piece := file.readline(MAX_BODY_BYTES)):
                    size += len(piece)
                if not is_blank:
                    yield Place(number, offset, size)
                offset += size

    def at(self, place: Place) -> Line:
        number, custom_id = place.number, None
        try:
            if place.size > MAX_BODY_BYTES:
                raise ValueError(f"it is larger than the limit of {MAX_BODY_BYTES} bytes")
            self._file.seek(place.offset)
            text = self._file.read(place.size).decode().strip()
            fields = fields_of(json.loads(text)) if self._is_json else {"prompt": text}
            custom_id = _id_of(fields, number)
            url, body = self._request(fields) if fields.keys() & {"body", "url"} else self._prompt(fields, number)
            has_limit = any(body.get(name) is not None for name in LIMITS)
            usual = {name: one for name, one in self._source.options.items() if not (has_limit and name in LIMITS)}
            return Line(number, custom_id, url, json.dumps(usual | body), opening=_opening(body))
        except UnicodeDecodeError:
            return Line(number, custom_id, problem="it is not UTF-8 text; save the file as UTF-8")
        except json.JSONDecodeError as error:
            return Line(number, custom_id, problem=f"it is not one JSON object on one line ({error.msg})")
        except (ValueError, RecursionError) as error:
            return Line(number, custom_id, problem=str(error))

    def _request(self, fields: dict[str, Any]) -> tuple[str, dict[str, Any]]:
        source, body = self._source, fields.get("body")
        if source.system is not None or source.schema is not None or source.raw:
            raise ValueError("--system, --schema and --raw are for prompts; a request says those in its body")
        if (url := "/v1/" + str(fields.get("url", CHAT)).strip().lower().strip("/").removeprefix("v1/")) not in URLS:
            raise ValueError(f"its url must be one of {', '.join(URLS)}")
        if (
            not isinstance(body, dict)
            or body.get("stream")
            or str(fields.get("method", "POST")).strip().upper() != "POST"
        ):
            raise ValueError("it needs the method POST, and a body that is an object and asks for no stream")
        return url, body

    def _prompt(self, fields: dict[str, Any], number: int) -> tuple[str, dict[str, Any]]:
        source, prompt = self._source, task_prompt(fields, number)
        body: dict[str, Any] = {"json_schema": source.schema, "tools": prompt.tools}
        body["prediction"] = prompt.prediction and {"type": "content", "content": prompt.prediction}
        body = {name: value for name, value in body.items() if value is not None}
        if source.raw:
            return COMPLETION, body | {
                "prompt": prompt.prompt(raw=True),
                "max_tokens": source.options.get("max_tokens", -1),
            }
        messages = prompt.messages()
        if source.system is not None:
            messages = [{"role": "system", "content": source.system}, *messages]
        return CHAT, body | {"messages": messages}


def _id_of(fields: dict[str, Any], number: int) -> str:
    given = fields.get("custom_id", fields.get("id", f"line-{number}"))
    if type(given) not in (str, int) or given == "":
        raise ValueError("its custom_id must be a string")
    return str(given)


def _opening(body: dict[str, Any]) -> tuple[str, str, str]:
    given = next(filter(None, map(body.get, ("messages", "input", "prompt"))), "")
    *earlier, last = given if isinstance(given, list) and isinstance(given[0], dict) else [given]
    before = json.dumps([*map(body.get, ("tools", "instructions", "system")), *earlier[:1]])
    return before, json.dumps(earlier), json.dumps(last, ensure_ascii=False)
