"""Sending a reply, for as long as its client is there."""

import asyncio
import json
from collections.abc import AsyncGenerator, Iterable, Mapping
from contextlib import aclosing
from typing import Any

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from forerun.server.call import Event
from forerun.server.refusal import ApiError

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


def _framed(chunks: Iterable[dict[str, Any]]) -> bytes:
    # ASCII, since some clients also split lines at U+2028 and its like.
    return "".join(f"data: {json.dumps(chunk)}\n\n" for chunk in chunks).encode()


class AnswerResponse(Response):
    """The status waits for the first events. A disconnect stops the work, whether or not anything is being sent."""

    def __init__(self, events: AsyncGenerator[list[Event], None], *, streams: bool) -> None:
        super().__init__()
        self._events, self._streams = events, streams

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def cancel_on_disconnect() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass
            sending.cancel()

        async with asyncio.TaskGroup() as tasks:
            sending = tasks.create_task(self._send(scope, receive, send))
            watching = tasks.create_task(cancel_on_disconnect())
            sending.add_done_callback(lambda _: watching.cancel())

    async def _send(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with aclosing(self._events) as events:
            try:
                first = await anext(events)
            except ApiError as error:
                return await error_response(error)(scope, receive, send)
            if not self._streams:
                return await json_response(first[0].data)(scope, receive, send)

            async def write(batch: list[Event]) -> None:
                await send(
                    {"type": "http.response.body", "body": _framed(event.data for event in batch), "more_body": True}
                )

            await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
            await write(first)
            last = b"data: [DONE]\n\n"
            try:
                async for batch in events:
                    if batch:
                        await write(batch)
            except ApiError as error:
                last = _framed([error.body])
            return await send({"type": "http.response.body", "body": last})
