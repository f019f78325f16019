"""Sending a request's reply, for as long as its client is there."""

import asyncio
import json
import logging
import time
from collections.abc import AsyncGenerator, Callable, Mapping, Sequence
from contextlib import aclosing, suppress
from itertools import count
from urllib.parse import quote

from pydantic_core import from_json
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from forerun.server.bodies import HeldBodies, read_body
from forerun.server.call import Json, Part, Ping, Stored, Unused
from forerun.server.errors import ApiError, failure
from forerun.server.protocols.wire import Wire, wire_of

UNUSED_HEADER = "X-Forerun-Unused"
_PING_SECONDS, _LATEST_STATUS_SECONDS = 5, 9
_MOST_NAMES, _NAME_CHARACTERS = 32, 80  # in that header
_STREAM_HEADERS = {"cache-control": "no-cache", "x-accel-buffering": "no"}
_ERROR_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


def json_response(data: object, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(json.dumps(data), status, headers, "application/json")


def error_response(error: ApiError, request: Request) -> Response:
    _log(request, f"{error.status}, {error.reason}")
    return json_response(_wire(request).error(error), error.status, _ERROR_HEADERS.get(error.status))


def _wire(request: Request) -> Wire:
    return wire_of(request.url.path, "anthropic-version" in request.headers)


def _log(request: Request, text: str) -> None:
    """A path and a field's name are the client's, and may hold anything."""
    line = f"{request.method} {request.url.path[:_NAME_CHARACTERS]}: {text}"
    logging.getLogger("forerun").info(line.encode("unicode_escape").decode())


def _listed(names: Sequence[str]) -> str:
    shown = [quote(name[:_NAME_CHARACTERS], " ()$") for name in names[:_MOST_NAMES]]
    return ", ".join(shown + [f"and {len(names) - _MOST_NAMES} more"] * (len(names) > _MOST_NAMES))


class AnswerResponse(Response):
    """The status waits for the first chunks. A disconnect stops the work, whether or not anything is being sent."""

    def __init__(
        self,
        answer: Callable[[bytes], AsyncGenerator[Part, None]],
        keep: Callable[[Stored], None],
        bodies: HeldBodies,
        *,
        may_stream: bool,
    ) -> None:
        super().__init__()
        self._answer, self._keep, self._bodies, self._may_stream = answer, keep, bodies, may_stream
        self._stream: _Stream | None = None
        self._ended = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def cancel_on_disconnect() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass
            sending.cancel()

        try:
            with self._bodies.counting() as add:
                body = await read_body(Request(scope, receive), add)
                async with asyncio.TaskGroup() as tasks:
                    sending = tasks.create_task(self._send(body, scope, receive, send))
                    watching = tasks.create_task(cancel_on_disconnect())
                    sending.add_done_callback(lambda _: watching.cancel())
        except ApiError as error:
            await self._fail(error, scope, receive, send)
        except asyncio.CancelledError:  # the time to drain is over
            with suppress(TimeoutError):
                async with asyncio.timeout(1):
                    await self._fail(ApiError(503, "the server is shutting down"), scope, receive, send)

    async def _send(self, body: bytes, scope: Scope, receive: Receive, send: Send) -> None:
        self._stream = stream = _Stream(_wire(Request(scope)), send)
        pinging = asyncio.create_task(stream.keep_alive(body if self._may_stream else b""))
        try:
            async with aclosing(self._answer(body)) as parts:
                async for part in parts:
                    if isinstance(part, Stored):
                        self._keep(part)
                    elif isinstance(part, Ping):
                        stream.ping = part.data
                    elif isinstance(part, Unused):
                        if part.names:
                            stream.headers[UNUSED_HEADER] = _listed(part.names)
                            _log(Request(scope), f"not used: {stream.headers[UNUSED_HEADER]}")
                    elif isinstance(part, bytes) and not stream.has_begun:
                        self._ended = True
                        pinging.cancel()
                        return await Response(part, 200, stream.headers, "application/json")(scope, receive, send)
                    else:
                        await stream.send([json.loads(part)] if isinstance(part, bytes) else [one.data for one in part])
        except Exception as error:
            pinging.cancel()
            return await self._fail(failure(error), scope, receive, send)
        finally:
            pinging.cancel()
        self._ended = True
        return await stream.end(stream.wire.last_frame)

    async def _fail(self, error: ApiError, scope: Scope, receive: Receive, send: Send) -> None:
        ended, self._ended, stream = self._ended, True, self._stream
        if stream and stream.has_begun and not ended:
            _log(Request(scope), f"{error.status} in the stream, {error.reason}")
            await stream.end(stream.frames([stream.wire.error_event(error) | stream.wire.error(error)]))
        elif not ended:
            await error_response(error, Request(scope))(scope, receive, send)


class _Stream:
    """It is never silent for long, since clients then give up."""

    def __init__(self, wire: Wire, send: Send) -> None:
        self.wire, self.headers, self.has_begun = wire, dict[str, str](), False
        self.ping: Json | None = None  # in place of the wire's
        self._send, self._numbers, self._sent_at, self._turn = send, count(), time.monotonic(), asyncio.Lock()

    def frames(self, chunks: Sequence[Json]) -> str:
        counter = self.wire.counter
        return "".join(self.wire.frame(one | {counter: next(self._numbers)} if counter else one) for one in chunks)

    async def send(self, chunks: Sequence[Json]) -> None:
        await self._write(self.frames(chunks))

    async def end(self, text: str) -> None:
        await self._send({"type": "http.response.body", "body": text.encode()})

    async def keep_alive(self, body: bytes) -> None:
        """Also before the request has been read. Its status is then 200, and a refusal comes as an event."""
        await asyncio.sleep(_PING_SECONDS)
        if not self.has_begun:
            await asyncio.sleep(_LATEST_STATUS_SECONDS - _PING_SECONDS)
        if self.has_begun or self._is_asked_for(body):
            while True:
                if (left := self._sent_at + _PING_SECONDS - time.monotonic()) > 0:
                    await asyncio.sleep(left)
                else:
                    await self._write(self.frames([self.ping]) if self.ping else self.wire.ping)

    def _is_asked_for(self, body: bytes) -> bool:
        with suppress(ValueError, AttributeError):
            return from_json(body).get("stream", self.wire.streams_unasked) is True
        return False

    async def _write(self, text: str) -> None:
        async with self._turn:
            if not self.has_begun:
                self.has_begun = True
                every = {"content-type": self.wire.stream_type, **_STREAM_HEADERS, **self.headers}
                encoded = [(name.lower().encode(), value.encode()) for name, value in every.items()]
                await self._send({"type": "http.response.start", "status": 200, "headers": encoded})
            if text:
                self._sent_at = time.monotonic()
                await self._send({"type": "http.response.body", "body": text.encode(), "more_body": True})
