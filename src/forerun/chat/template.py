"""Chat templates. They come with a model, so they are rendered in a sandbox."""

import io
import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import lru_cache
from pathlib import Path
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from forerun import storage
from forerun.chat.request import Message, joined_parts
from forerun.errors import ForerunError, InputError, ModelError

_MAX_BYTES = 2**20


class TemplateError(ForerunError):
    """The template has raised it, and might take the same conversation in another form."""


class _RefusalError(TemplateError, InputError):
    pass


class _FailureError(TemplateError, ModelError):
    pass


def _refuse(reason: str) -> NoReturn:
    raise _RefusalError(f"the model's chat template refuses these messages: {reason}")


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)  # Jinja's own filter escapes HTML


def _plain(message: object) -> dict[str, Any]:
    """A message whose content is one string."""
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise InputError("a message must be a dict with a 'role' and a 'content'")
    content = message.get("content")
    if isinstance(content, list) and all(
        isinstance(part, Mapping) and isinstance(part.get("text"), str) for part in content
    ):
        content = joined_parts(part["text"] for part in content)
    if not isinstance(content, str):
        raise InputError("a message's content must be a string or a list of text parts")
    return {**message, "content": content}


def plain_messages(messages: object) -> list[dict[str, Any]]:
    if not isinstance(messages, Sequence):
        raise InputError(f"a prompt must be a string or a list of messages, not {type(messages).__name__}")
    if not messages:
        raise InputError("the conversation has no messages")
    return [_plain(message) for message in messages]


class _Generation(jinja2.ext.Extension):
    """The tag with which some templates mark the assistant's words for training. It changes no text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> jinja2.nodes.Node:
        next(parser.stream)
        return jinja2.nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


@lru_cache(4)
def _compiled(source: str) -> jinja2.Template:
    # The settings and helpers that templates on the hub are written for.
    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[jinja2.ext.loopcontrols, _Generation]
    )
    sandbox.filters["tojson"] = _to_json
    sandbox.globals.update(raise_exception=_refuse, strftime_now=lambda form: datetime.now().strftime(form))
    return sandbox.from_string(source)


def read_template(path: Path) -> str:
    try:
        _compiled(source := io.TextIOWrapper(io.BytesIO(storage.read_at_most(path, _MAX_BYTES)), "utf-8-sig").read())
    except OSError as error:
        raise InputError(f"cannot read the chat template {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise InputError(f"the chat template {path} is not UTF-8 text; save it as UTF-8") from None
    except jinja2.TemplateSyntaxError as error:
        raise InputError(f"the chat template {path} has an error in line {error.lineno}: {error.message}") from None
    if "{{" not in source or "\0" in source:
        raise InputError(f"{path} is not a chat template: give a Jinja file, saved as UTF-8")
    return source


class ChatTemplate:
    def __init__(self, source: str | None, named_tokens: Mapping[str, str]) -> None:
        self.source = source if source and source.strip() else None
        self._named_tokens = named_tokens

    def render(self, messages: Sequence[Message], *, finished: bool = False, variables: Mapping[str, Any] = {}) -> str:
        """The conversation so far and, unless it is finished, what leads up to the assistant's next answer."""
        if self.source is None:
            raise InputError("this model has no chat template; give one (--chat-template), or a raw string (--raw)")
        # As llama-server has them. Without a date, Llama 3.1 is told that it is July 2024.
        today = datetime.now()
        defaults = {"enable_thinking": True, "date_string": f"{today:%d %b %Y}", "datetime": f"{today:%b %d %Y}"}
        try:
            return _compiled(self.source).render(
                {
                    **defaults,
                    **variables,
                    **self._named_tokens,
                    "messages": messages,
                    "add_generation_prompt": not finished,
                }
            )
        except InputError:
            raise
        except Exception as error:  # a template is a program, and can raise anything
            raise _FailureError(f"the model's chat template failed: {error}") from None
