"""Refusals and failures, in no protocol's form."""

import logging
import re
import traceback
from collections.abc import Sequence

from forerun.errors import ForerunError, InputError

_QUOTING = re.compile(r""", not |: | ['"]""")  # a message names its cause first, and only then quotes the input


class ApiError(Exception):
    def __init__(
        self, status: int, message: str, param: str | None = None, code: str | None = None, reason: str | None = None
    ) -> None:
        """`reason` is for the log, in place of a message that could quote the request."""
        super().__init__(status, message, param, code, reason)  # all of them, so that it can be sent between processes
        self.status, self.message, self.param, self.code, self.reason = status, message, param, code, reason or message


def queue_is_full(limit: int) -> ApiError:
    return ApiError(429, f"the queue is at its limit of {limit}; try again later", code="queue_full")


def check_unused(unused: Sequence[str], strict: bool) -> None:
    if strict and unused:
        name = unused[0][:200]
        raise ApiError(400, f"the field {name} is not supported", name, "unsupported_parameter")


def foreign_page() -> ApiError:
    return ApiError(403, "this server takes no requests from other sites' pages; see --allow-origin")


def refusal(error: ForerunError, status: int = 400) -> ApiError:
    return ApiError(status, str(error), reason=_QUOTING.split(str(error), 1)[0])


def failure(error: BaseException) -> ApiError:
    """Logs where an unforeseen error arose, but not its message, which could quote a prompt."""
    if isinstance(error, ApiError):
        return error
    if isinstance(error, ForerunError):
        return refusal(error, 400 if isinstance(error, InputError) else 500)
    place = "".join(traceback.format_tb(error.__traceback__)).rstrip()
    logging.getLogger("forerun").error("%s\n%s", type(error).__name__, place)
    cause = "is out of memory" if isinstance(error, MemoryError) else "failed; see its log"
    return ApiError(500, f"the server {cause}")
