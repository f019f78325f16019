"""What a batch has left to do, and in which order. Only a few numbers are kept of each line."""

import hashlib
import json
import zlib
from array import array
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from forerun.batch.lines import Line, Lines, Place
from forerun.config import ServerConfig
from forerun.errors import InputError
from forerun.runtime.library import label_of

_LENGTHS = [64 << step for step in range(9)]  # characters of a last message that are compared
_LEVELS = 2 + len(_LENGTHS)

Keys = NDArray[np.uint64]


def key_of(*parts: object) -> int:
    return int.from_bytes(hashlib.sha256(json.dumps(parts).encode()).digest()[:8])


def what_answers(config: ServerConfig) -> str:
    """Drafters, threads and the size of a batch change no token, so they may differ when a batch resumes."""
    names = "revision", "lora", "quant", "cache_type", "chat_template", "parse_special", "sampling"
    return json.dumps([label_of(str(config.model)), *(getattr(config, name) for name in names)])


class Task(NamedTuple):
    key: int  # of the line and the model, by which its result is known
    line: Line


class Plan:
    def __init__(self, lines: Lines, model: str) -> None:
        """`model` is `what_answers` them."""
        self._lines, self._model = lines, model
        places, keys, ids, openings = array("q"), array("Q"), array("Q"), array("I")
        for place in lines.places():
            line = lines.at(place)
            first, earlier, last = line.opening
            places.extend(place)
            keys.append(self._key(line))
            ids.append(key_of(line.custom_id or place.number))
            parts = first, earlier, *(last[:length] for length in _LENGTHS)
            openings.extend(zlib.crc32(part.encode(errors="replace")) for part in parts)
        if not keys:
            raise InputError("the file holds no prompts")
        self._places, self.keys, self.ids = (
            np.array(places).reshape(-1, 3),
            np.array(keys, np.uint64),
            np.array(ids, np.uint64),
        )
        self._first_use = _first_alike(self.ids)
        for at in np.flatnonzero(self._first_use != np.arange(len(keys))).tolist():
            self.keys[at] = self._key(self._line(at))
        self._order = _sharing_prefixes(np.frombuffer(openings, np.uint32).reshape(-1, _LEVELS))

    def tasks(self, done: Keys) -> Iterator[Task]:
        for at in map(int, self._order[~np.isin(self.keys[self._order], done)]):
            if (key := self._key(line := self._line(at))) != self.keys[at]:
                raise InputError("the file of requests has changed during the batch; run it again to go on")
            yield Task(key, line)

    def _key(self, line: Line) -> int:
        return key_of(self._model, line.digest.hex())

    def _line(self, at: int) -> Line:
        line = self._lines.at(Place(*self._places[at].tolist()))
        if (first := self._first_use[at]) != at:
            return Line(line.number, None, problem=f"its custom_id is that of line {self._places[first, 0]}")
        return line


def _first_alike(values: NDArray[np.uint64]) -> NDArray[np.intp]:
    _, firsts, kinds = np.unique(values, return_index=True, return_inverse=True)
    return firsts[kinds]


def _sharing_prefixes(openings: NDArray[np.uint32]) -> NDArray[np.intp]:
    """The file's order, except that lines which begin alike follow the first of them."""
    order, groups = np.arange(len(openings)), np.zeros(len(openings), np.intp)
    for level in openings.T:
        groups = _first_alike(groups.astype(np.uint64) << np.uint64(32) | level[order])
        moved = np.argsort(groups, kind="stable")
        order, groups = order[moved], groups[moved]
    return order
