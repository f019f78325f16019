"""Reading a request and sending its reply, for as long as its client is there."""

import asyncio
import json
import logging
from collections.abc import AsyncGenerator, Callable, Iterator, Mapping, Sequence
from contextlib import aclosing, contextmanager, suppress
from urllib.parse import quote

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from forerun.server.call import Json, Part, Stored, Unused
from forerun.server.errors import ApiError, failure
from forerun.server.protocols.wire import Wire, wire_of

MAX_BODY_BYTES = 8 * 2**20
_HELD_BYTES = 16 * MAX_BODY_BYTES  # of one key's requests that are under way
UNUSED_HEADER = "X-Forerun-Unused"
_BODY_SECONDS = 60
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


class HeldBodies:
    """Counts the bytes of one key's requests, from their arrival to the end of their replies."""

    def __init__(self) -> None:
        self._bytes = 0

    @contextmanager
    def counting(self) -> Iterator[Callable[[int], None]]:
        """Yields a function that adds some bytes of one request."""
        own = 0

        def add(count: int) -> None:
            nonlocal own
            if self._bytes + count > _HELD_BYTES:
                message = f"the requests under way are at their limit of {_HELD_BYTES} bytes; try again later"
                raise ApiError(429, message, code="queue_full")
            own, self._bytes = own + count, self._bytes + count

        try:
            yield add
        finally:
            self._bytes -= own


async def _read(request: Request, count: Callable[[int], None]) -> bytes:
    too_large = ApiError(413, f"the request is larger than the limit of {MAX_BODY_BYTES} bytes")
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_large
    data = bytearray()
    try:
        async with asyncio.timeout(_BODY_SECONDS):
            async for piece in request.stream():
                count(len(piece))
                data += piece
                if len(data) > MAX_BODY_BYTES:
                    raise too_large
    except (TimeoutError, ClientDisconnect):
        raise ApiError(408, f"the request did not arrive whole within {_BODY_SECONDS} seconds") from None
    return bytes(data)


class AnswerResponse(Response):
    """The status waits for the first chunks. A disconnect stops the work, whether or not anything is being sent."""

    def __init__(
        self, answer: Callable[[bytes], AsyncGenerator[Part, None]], keep: Callable[[Stored], None], bodies: HeldBodies
    ) -> None:
        super().__init__()
        self._answer, self._keep, self._bodies = answer, keep, bodies
        self._streaming = self._ended = False
        self._chunks = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def cancel_on_disconnect() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass
            sending.cancel()

        try:
            with self._bodies.counting() as count:
                body = await _read(Request(scope, receive), count)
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
        wire, headers = _wire(Request(scope)), {}
        try:
            async with aclosing(self._answer(body)) as parts:
                async for part in parts:
                    if isinstance(part, Stored):
                        self._keep(part)
                    elif isinstance(part, Unused):
                        if part.names:
                            headers[UNUSED_HEADER] = _listed(part.names)
                            _log(Request(scope), f"not used: {headers[UNUSED_HEADER]}")
                    elif isinstance(part, bytes):
                        self._ended = True
                        return await Response(part, 200, headers, "application/json")(scope, receive, send)
                    else:
                        await self._stream([chunk.data for chunk in part], wire, headers, send)
        except Exception as error:
            return await self._fail(failure(error), scope, receive, send)
        self._ended = True
        return await send({"type": "http.response.body", "body": wire.last_frame.encode()})

    async def _stream(self, chunks: list[Json], wire: Wire, headers: Mapping[str, str], send: Send) -> None:
        if not self._streaming:
            self._streaming = True
            every = {"content-type": wire.stream_type, **_STREAM_HEADERS, **headers}
            encoded = [(name.lower().encode(), value.encode()) for name, value in every.items()]
            await send({"type": "http.response.start", "status": 200, "headers": encoded})
        if chunks:
            self._chunks += len(chunks)
            data = "".join(map(wire.frame, chunks)).encode()
            await send({"type": "http.response.body", "body": data, "more_body": True})

    async def _fail(self, error: ApiError, scope: Scope, receive: Receive, send: Send) -> None:
        ended, self._ended = self._ended, True
        if self._streaming and not ended:
            _log(request := Request(scope), f"{error.status} in the stream, {error.reason}")
            wire = _wire(request)
            event = wire.error_event(error, self._chunks) if wire.error_event else wire.error(error)
            await send({"type": "http.response.body", "body": wire.frame(event).encode()})
        elif not ended:
            await error_response(error, Request(scope))(scope, receive, send)
