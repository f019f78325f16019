"""The responses that a later request may name. They are kept in memory only, and apart for each key."""

import re
from collections import OrderedDict, defaultdict
from itertools import islice

from forerun.server.call import Stored
from forerun.server.errors import ApiError

BYTES_FOR_A_KEY, BYTES_IN_ALL = 32 << 20, 256 << 20
_BOOKKEEPING_BYTES = 512
_PREVIOUS = re.compile(rb'"previous_response_id"\s*:\s*"resp_([0-9a-f]{24})"')
_REFERENCE = re.compile(rb'"item_reference"|\{\s*"id"\s*:\s*"\w+"\s*\}')
_ITEM = re.compile(rb'"(?:rs|msg|fc|ctc|tsc)_([0-9a-f]{24})_\d+"')


def call_id_of(name: str) -> str:
    """From the id of a response, or of one of its items."""
    return name.partition("_")[2].partition("_")[0]


def not_stored(param: str, status: int) -> ApiError:
    cause = "it was not stored, or newer ones have taken its place, or the server has restarted"
    return ApiError(
        status, f"the response that {param} names is not here: {cause}", param, "previous_response_not_found"
    )


def _size(stored: Stored) -> int:
    return len(stored.response) + len(stored.items) + _BOOKKEEPING_BYTES


class ResponseStore:
    """Past a key's share, the least recently used go."""

    def __init__(self, keys: int) -> None:
        self._share = min(BYTES_FOR_A_KEY, BYTES_IN_ALL // max(keys, 1))
        self._kept = defaultdict[str | None, OrderedDict[str, Stored]](OrderedDict)
        self._bytes = defaultdict[str | None, int](int)

    def keep(self, tenant: str | None, stored: Stored) -> None:
        self.drop(tenant, stored.call_id)
        if _size(stored) <= self._share:
            self._kept[tenant][stored.call_id] = stored
            self._bytes[tenant] += _size(stored)
        while self._bytes[tenant] > self._share:
            self.drop(tenant, next(iter(self._kept[tenant])))

    def find(self, tenant: str | None, call_id: str) -> Stored | None:
        if found := self._kept[tenant].get(call_id):
            self._kept[tenant].move_to_end(call_id)
        return found

    def drop(self, tenant: str | None, call_id: str) -> bool:
        if found := self._kept[tenant].pop(call_id, None):
            self._bytes[tenant] -= _size(found)
        return bool(found)

    def named_in(self, tenant: str | None, body: bytes) -> dict[str, Stored]:
        """Found by a search, since parsing a large body here would hold up every stream."""
        named = {}
        for call_id in map(bytes.decode, set(_ITEM.findall(body)) if _REFERENCE.search(body) else ()):
            if found := self.find(tenant, call_id):
                named[call_id] = found._replace(items=b"")
        for previous in islice(_PREVIOUS.finditer(body), 4):
            if found := self.find(tenant, previous[1].decode()):
                named[found.call_id] = found
        return named
