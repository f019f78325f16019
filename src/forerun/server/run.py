"""One server process, from its socket to its last save."""

import ipaddress
import logging
import signal
import socket
import warnings
from collections.abc import Collection
from contextlib import closing

import uvicorn

from forerun.errors import ForerunError, check_integer
from forerun.server.app import create_app
from forerun.server.service import Service
from forerun.server.settings import DRAIN_SECONDS, Settings


def _listen(host: str, port: int) -> socket.socket:
    check_integer("port", port, 0, 65535)
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise ForerunError(f"cannot listen on {host} port {port}: {error.strerror}") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # or a chunk may wait 40 ms for the next
    return listener


def run(settings: Settings, host: str, port: int, owners: Collection[str]) -> None:
    log = logging.getLogger("forerun")
    log.addHandler(logging.StreamHandler())
    log.setLevel(logging.INFO)
    # The port is taken first, so that a clash shows before a long download.
    with _listen(host, port) as listener, closing(Service(settings)) as service:
        address, port = listener.getsockname()[:2]
        if not (owners or ipaddress.ip_address(address).is_loopback):
            warnings.warn(
                f"anyone who reaches {address} can use the model, and probe what it has learned; see --api-key",
                stacklevel=1,
            )
        config = uvicorn.Config(
            create_app(service, owners), log_level="warning", access_log=False, timeout_graceful_shutdown=DRAIN_SECONDS
        )
        server = uvicorn.Server(config)
        # uvicorn raises the signal again once it has drained, which by default would end the process unsaved.
        signal.signal(signal.SIGTERM, server.handle_exit)
        log.info("serving on http://%s:%d/v1", f"[{address}]" if ":" in address else address, port)
        server.run([listener])
