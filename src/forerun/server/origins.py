"""Which web pages and apps may call the server from a browser."""

import re
from collections.abc import Iterable

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import Response
from starlette.types import ASGIApp

from forerun.errors import InputError

_LOCAL = (
    r"https?://(([a-z0-9-]+\.)*localhost|127\.0\.0\.1|\[::1\])(:\d+)?",
    r"(app|tauri|vscode-webview|vscode-file)://.*",
)
_ORIGIN = re.compile(r"\*|[a-z][a-z0-9+.-]*://[^/\s]+")


def allowed_origins(others: Iterable[str]) -> re.Pattern[str]:
    """Those of this machine, and the `others`, in which a star stands for anything."""
    given = [origin.strip().lower().removesuffix("/") for origin in others]
    for origin in given:
        if not _ORIGIN.fullmatch(origin):
            raise InputError(f"--allow-origin takes a scheme and a host, as in https://example.com, not {origin!r}")
    return re.compile("|".join([*_LOCAL, *(re.escape(origin).replace(r"\*", ".*") for origin in given)]))


class Cors(CORSMiddleware):
    """It answers only the preflights that it allows. The others go on to the routes, which refuse them."""

    def __init__(self, app: ASGIApp, origins: re.Pattern[str], exposed: str) -> None:
        super().__init__(
            app,
            allow_origin_regex=origins.pattern,
            allow_methods=["*"],
            allow_headers=["*"],
            allow_private_network=True,
            expose_headers=[exposed, "Retry-After"],
        )

    def preflight_response(self, request_headers: Headers) -> Response:
        allowed = self.is_allowed_origin(request_headers["origin"])
        return super().preflight_response(request_headers) if allowed else self.app  # type: ignore[return-value]
