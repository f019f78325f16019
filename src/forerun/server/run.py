"""One server process, from its socket to its last save."""

import asyncio
import ipaddress
import logging
import re
import signal
import socket
import warnings
from collections.abc import Callable, Collection
from contextlib import closing

import uvicorn
from uvicorn.protocols.http.h11_impl import H11Protocol

from forerun.errors import ForerunError, check_integer
from forerun.runtime.confinement import STOP_SIGNALS
from forerun.server.app import create_app
from forerun.server.router import Router

_HEADER_SECONDS = 10


class _Connection(H11Protocol):
    """uvicorn by itself waits for ever for a request that has begun to arrive."""

    _timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._expect_headers()

    def on_response_complete(self) -> None:
        super().on_response_complete()
        self._expect_headers()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        if self._timer:
            self._timer.cancel()

    def _expect_headers(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = self.loop.call_later(_HEADER_SECONDS, self._close_if_idle)

    def _close_if_idle(self) -> None:
        if self.cycle is None or self.cycle.response_complete:
            self.transport.close()


def _listen(host: str, port: int) -> socket.socket:
    check_integer("port", port, 0, 65535)
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise ForerunError(f"cannot listen on {host} port {port}: {error.strerror}") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # or a chunk may wait 40 ms for the next
    return listener


def run(
    new_router: Callable[[], Router],
    host: str,
    port: int,
    tenants: Collection[str],
    origins: re.Pattern[str],
    drain_seconds: int,
) -> None:
    log = logging.getLogger("forerun")
    log.addHandler(handler := logging.StreamHandler())
    log.setLevel(logging.INFO)
    # The port is taken first, so that a clash shows before a long download.
    with _listen(host, port) as listener, closing(new_router()) as router:
        address, port = listener.getsockname()[:2]
        if not (tenants or ipaddress.ip_address(address).is_loopback):
            warnings.warn(
                f"anyone who reaches {address} can use the model, and probe what it has learned; see --api-key",
                stacklevel=1,
            )
        app = create_app(router, tenants, origins)
        server = uvicorn.Server(
            uvicorn.Config(
                app, http=_Connection, log_level="warning", access_log=False, timeout_graceful_shutdown=drain_seconds
            )
        )
        # uvicorn raises the signal again once it has drained, which by default would end the process unsaved.
        for number in set(STOP_SIGNALS) - {signal.SIGINT}:
            signal.signal(number, server.handle_exit)
        url = f"http://{f'[{address}]' if ':' in address else address}:{port}"
        log.info("serving on %s/v1\nchat in a browser at %s/", url, url)
        handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%Y-%m-%d %H:%M:%S"))
        server.run([listener])
