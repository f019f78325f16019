"""Reading a request and sending its reply, for as long as its client is there."""

import asyncio
import json
from collections.abc import AsyncGenerator, Callable, Iterable, Mapping
from contextlib import aclosing, suppress

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from forerun.server.call import Chunk, Json
from forerun.server.errors import ApiError, failure

MAX_BODY_BYTES = 8 * 2**20
_BODY_SECONDS = 60
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]
_ERROR_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


def json_response(data: object, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(json.dumps(data), status, headers, "application/json")


def error_response(error: ApiError) -> Response:
    return json_response(error.body, error.status, _ERROR_HEADERS.get(error.status))


def _framed(chunks: Iterable[Json]) -> bytes:
    # ASCII, since some clients also split lines at U+2028 and its like.
    return "".join(f"data: {json.dumps(chunk)}\n\n" for chunk in chunks).encode()


async def _read(request: Request) -> bytes:
    too_large = ApiError(413, f"the request is larger than the limit of {MAX_BODY_BYTES} bytes")
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_large
    data = bytearray()
    try:
        async with asyncio.timeout(_BODY_SECONDS):
            async for piece in request.stream():
                data += piece
                if len(data) > MAX_BODY_BYTES:
                    raise too_large
    except (TimeoutError, ClientDisconnect):
        raise ApiError(408, f"the request did not arrive whole within {_BODY_SECONDS} seconds") from None
    return bytes(data)


class AnswerResponse(Response):
    """The status waits for the first chunks. A disconnect stops the work, whether or not anything is being sent."""

    def __init__(self, answer: Callable[[bytes], AsyncGenerator[list[Chunk] | bytes, None]]) -> None:
        super().__init__()
        self._answer = answer
        self._streaming = self._ended = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def cancel_on_disconnect() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass
            sending.cancel()

        try:
            body = await _read(Request(scope, receive))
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
        try:
            async with aclosing(self._answer(body)) as batches:
                async for batch in batches:
                    if isinstance(batch, bytes):
                        self._ended = True
                        return await Response(batch, media_type="application/json")(scope, receive, send)
                    if not self._streaming:
                        self._streaming = True
                        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
                    if batch:
                        data = _framed(chunk.data for chunk in batch)
                        await send({"type": "http.response.body", "body": data, "more_body": True})
        except Exception as error:
            return await self._fail(failure(error), scope, receive, send)
        self._ended = True
        return await send({"type": "http.response.body", "body": b"data: [DONE]\n\n"})

    async def _fail(self, error: ApiError, scope: Scope, receive: Receive, send: Send) -> None:
        ended, self._ended = self._ended, True
        if self._streaming and not ended:
            await send({"type": "http.response.body", "body": _framed([error.body])})
        elif not ended:
            await error_response(error)(scope, receive, send)
