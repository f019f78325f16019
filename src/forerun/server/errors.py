"""Errors in OpenAI's shape."""

import logging
import traceback
from typing import Any

from forerun.errors import ForerunError, InputError

_TYPES = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error", 503: "server_error"}


class ApiError(Exception):
    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(status, message, param, code)  # all of them, so that it can be sent between processes
        self.status, self.message, self.param, self.code = status, message, param, code

    @property
    def body(self) -> dict[str, Any]:
        kind = _TYPES.get(self.status, "invalid_request_error")
        return {"error": {"message": self.message, "type": kind, "param": self.param, "code": self.code}}


def queue_is_full(limit: int) -> ApiError:
    return ApiError(429, f"the queue is at its limit of {limit}; try again later", code="queue_full")


def failure(error: BaseException) -> ApiError:
    """Logs where an unforeseen error arose, but not its message, which could quote a prompt."""
    if isinstance(error, ApiError):
        return error
    if isinstance(error, ForerunError):
        return ApiError(400 if isinstance(error, InputError) else 500, str(error))
    place = "".join(traceback.format_tb(error.__traceback__)).rstrip()
    logging.getLogger("forerun").error("%s\n%s", type(error).__name__, place)
    cause = "is out of memory" if isinstance(error, MemoryError) else "failed; see its log"
    return ApiError(500, f"the server {cause}")
