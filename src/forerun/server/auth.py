"""API keys. Past this module, a key is known only as its tenant."""

import hashlib
import os
import re
from collections.abc import Collection, Iterable, Mapping

from forerun.errors import InputError
from forerun.server.errors import ApiError, foreign_page

KEYS_VARIABLE = "FORERUN_API_KEYS"
_ADDRESS = r"\d+(\.\d+){3}|\[[\da-f:.]+\]"
# Nobody can register these: a name without a dot, or one in a domain that is kept for private networks.
_PRIVATE_NAME = r"[\w-]+|[\w.-]+\.(localhost|local|internal|home\.arpa)"


def tenant_of(key: str) -> str:
    return hashlib.sha256(b"forerun key " + key.encode(errors="replace")).hexdigest()


def tenants_of(keys: Iterable[str]) -> frozenset[str]:
    """For these keys, and those in the environment. An empty one is refused: it would leave the server open."""
    listed = os.environ.get(KEYS_VARIABLE)
    every = [key.strip() for key in (*keys, *(() if listed is None else listed.split(",")))]
    if not all(key and key.isascii() and key.isprintable() for key in every):
        raise InputError(f"an API key, given or in {KEYS_VARIABLE}, is empty or is not printable ASCII")
    return frozenset(map(tenant_of, every))


def _is_own(origin: str, headers: Mapping[str, str]) -> bool:
    """Whether it is the server's page, opened at an IP address. A name could be a stranger's that was pointed here."""
    host = headers.get("host", "")
    return origin.partition("://")[2] == host and bool(re.fullmatch(rf"({_ADDRESS})(:\d+)?", host))


def _may_be_called(host: str, origins: re.Pattern[str]) -> bool:
    """A site that points its name at this machine can read it as its own, and a browser then sends no Origin."""
    name = re.sub(r":\d+\Z", "", host)
    if re.fullmatch(f"{_ADDRESS}|{_PRIVATE_NAME}|", name, re.ASCII):
        return True
    return any(origins.fullmatch(f"{scheme}://{one}") for scheme in ("http", "https") for one in (host, name))


def authenticate(headers: Mapping[str, str], tenants: Collection[str], origins: re.Pattern[str]) -> str | None:
    """Whose request it is. With no keys, all are one user's."""
    if not tenants:
        # Any web page can make a browser post to loopback.
        if (origin := headers.get("origin")) and not (origins.fullmatch(origin) or _is_own(origin, headers)):
            raise foreign_page()
        if not _may_be_called(headers.get("host", "").lower(), origins):
            raise ApiError(403, "without keys, this server answers no public host name; see --allow-origin")
        return None
    scheme, _, bearer = headers.get("authorization", "").partition(" ")
    for key in bearer * (scheme.lower() == "bearer"), headers.get("x-api-key", ""):
        if (tenant := tenant_of(key.strip())) in tenants:
            return tenant
    raise ApiError(401, "the API key is missing or wrong", code="invalid_api_key")
