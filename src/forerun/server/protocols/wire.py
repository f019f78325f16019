"""How each protocol frames a stream, and words an error."""

import json
from collections.abc import Callable
from typing import NamedTuple

from forerun.server.call import Json
from forerun.server.errors import ApiError

PADDED_TO = 32  # bytes, so that an encrypted chunk's size does not tell its token's

_OPENAI_TYPES = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error", 503: "server_error"}
_ANTHROPIC_TYPES = {401: "authentication_error", 403: "permission_error", 404: "not_found_error"}
_ANTHROPIC_TYPES |= {413: "request_too_large", 429: "rate_limit_error", 500: "api_error", 503: "overloaded_error"}
_LLAMA_TYPES = {401: "authentication_error", 403: "permission_error", 404: "not_found_error"}
_LLAMA_TYPES |= {429: "unavailable_error", 500: "server_error", 503: "unavailable_error"}


class Wire(NamedTuple):
    error: Callable[[ApiError], Json]
    frame: Callable[[Json], str]  # in ASCII, since some clients also split lines at U+2028 and its like
    stream_type: str = "text/event-stream"
    last_frame: str = ""
    error_event: Callable[[ApiError], Json] = lambda error: {}  # in a stream, beside the error's body
    ping: str = ": ping\n\n"
    counter: str = ""  # the field that numbers a stream's chunks
    streams_unasked: bool = False


def _padded(data: Json) -> str:
    text = json.dumps(data)
    return f"{text[:-1]}{' ' * (-len(text) % PADDED_TO)}}}"


def _named_event(data: Json) -> str:
    return f"event: {data['type']}\ndata: {_padded(data)}\n\n"


def _openai_error(error: ApiError) -> Json:
    kind = _OPENAI_TYPES.get(error.status, "invalid_request_error")
    return {"error": {"message": error.message, "type": kind, "param": error.param, "code": error.code}}


def _responses_error_event(error: ApiError) -> Json:
    return dict(_openai_error(error)["error"]) | {"type": "error"}


def _anthropic_error(error: ApiError) -> Json:
    # Anthropic's own clients shorten a conversation when they read these words.
    message = "prompt is too long: " * (error.code == "context_length_exceeded") + error.message
    kind = _ANTHROPIC_TYPES.get(error.status, "invalid_request_error")
    return {"type": "error", "error": {"type": kind, "message": message}}


def _llama_error(error: ApiError) -> Json:
    kind = "exceed_context_size_error" if error.code == "context_length_exceeded" else "invalid_request_error"
    return {"error": {"code": error.status, "message": error.message, "type": _LLAMA_TYPES.get(error.status, kind)}}


OPENAI = Wire(_openai_error, lambda data: f"data: {json.dumps(data)}\n\n", last_frame="data: [DONE]\n\n")
RESPONSES = Wire(_openai_error, _named_event, error_event=_responses_error_event, counter="sequence_number")
ANTHROPIC = Wire(_anthropic_error, _named_event, ping=_named_event({"type": "ping"}))
OLLAMA = Wire(
    lambda error: {"error": error.message},
    lambda data: f"{_padded(data)}\n",
    "application/x-ndjson",
    ping=" ",
    streams_unasked=True,
)
LLAMA = Wire(_llama_error, lambda data: f"data: {_padded(data)}\n\n")

_BY_FIRST_PART = {"api": OLLAMA, "messages": ANTHROPIC, "responses": RESPONSES}
_BY_FIRST_PART |= dict.fromkeys(["tokenize", "detokenize", "apply-template", "infill", "completion", "props"], LLAMA)


def wire_of(path: str, from_anthropic: bool = False) -> Wire:
    first = path.removeprefix("/v1").strip("/").partition("/")[0]
    return _BY_FIRST_PART.get(first, ANTHROPIC if from_anthropic and first == "models" else OPENAI)
