"""Reading a request's body, within limits."""

import asyncio
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from starlette.requests import ClientDisconnect, Request

from forerun.server.errors import ApiError

MAX_BODY_BYTES, MAX_BYTES_WITH_PICTURES = 8 * 2**20, 64 * 2**20
_HELD_BYTES = 16 * MAX_BODY_BYTES  # of one key's requests that are under way
_BODY_SECONDS = 60
# An agent sends every screenshot again at each turn. None is ever looked at, so only its start is kept.
_PICTURE = re.compile(
    rb'((?:"(?:image_url|url|data|file_data|result)": ?|[\[,] ?)"(?:data:[\w/]{1,40};base64,)?'
    rb"(?:iVBORw0K|/9j/|R0lGOD|UklGR|JVBERi)[\w+/]{256})[\w+/]+"
)
_PICTURE_START_BYTES = 512


class HeldBodies:
    """Counts the bytes of one key's requests, from their arrival to the end of their replies."""

    def __init__(self) -> None:
        self._bytes = 0

    @contextmanager
    def counting(self) -> Iterator[Callable[[int], None]]:
        """Yields a function that adds some bytes of one request."""
        own = 0

        def add(size: int) -> None:
            nonlocal own
            if self._bytes + size > _HELD_BYTES:
                message = f"the requests under way are at their limit of {_HELD_BYTES} bytes; try again later"
                raise ApiError(429, message, code="queue_full")
            own, self._bytes = own + size, self._bytes + size

        try:
            yield add
        finally:
            self._bytes -= own


async def read_body(request: Request, add: Callable[[int], None]) -> bytes:
    limits = f"{MAX_BODY_BYTES} bytes, or {MAX_BYTES_WITH_PICTURES} with its pictures"
    too_large = ApiError(413, f"the request is larger than the limit of {limits}")
    if int(request.headers.get("content-length", 0)) > MAX_BYTES_WITH_PICTURES:
        raise too_large
    data, sent, searched = bytearray(), 0, 0
    try:
        async with asyncio.timeout(_BODY_SECONDS):
            async for piece in request.stream():
                held, sent = len(data), sent + len(piece)
                data += piece
                if sent > MAX_BODY_BYTES:
                    data[searched:] = _PICTURE.sub(rb"\1", data[searched:])
                    searched = max(len(data) - _PICTURE_START_BYTES, 0)
                add(len(data) - held)
                if len(data) > MAX_BODY_BYTES or sent > MAX_BYTES_WITH_PICTURES:
                    raise too_large
    except (TimeoutError, ClientDisconnect):
        raise ApiError(408, f"the request did not arrive whole within {_BODY_SECONDS} seconds") from None
    return bytes(data)
