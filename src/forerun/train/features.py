"""What the model computed on the examples, kept on disk in shards so that memory does not grow with it."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from forerun import storage
from forerun.errors import InputError
from forerun.heads.records import Nodes
from forerun.ownership import FEATURES, FEATURES_ORIGIN

VERSION = 1
_COLUMNS = ("tokens", "states", "top_tokens", "top_probabilities")
_NUMBER, _LENGTH, _FIRST, _ANSWER = range(4)  # the columns of a shard's index


@dataclass(frozen=True)
class Passage:
    """One example with its answer. Every array has a row for each position."""

    number: int  # of the job that made it
    first: int  # the first position worth learning from
    answer_start: int
    tokens: NDArray[np.int32]  # the token that *follows* the position
    states: NDArray[np.float16]  # the inputs of the store's taps, and the last layer's output, each at unit RMS
    top_tokens: NDArray[np.int32]
    top_probabilities: NDArray[np.float16]

    @property
    def train_tokens(self) -> int:
        return len(self.tokens) - self.first


class Use(IntEnum):
    """What a node is to the heads."""

    CONTEXT = 0  # only attended to: it is a chat template's opening, or a prompt that has been learned before
    PROMPT = 1
    ANSWER = 2


@dataclass(frozen=True)
class Examples(Nodes):
    uses: NDArray[np.integer]


class Shard(Protocol):
    """A file of features."""

    @property
    def numbers(self) -> list[int]:
        """Of its texts."""

    @property
    def train_tokens(self) -> int: ...

    @property
    def answer_tokens(self) -> int: ...

    def column(self, name: str) -> NDArray[Any]: ...

    def nodes(self) -> Examples: ...


class PassageShard:
    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            with safe_open(path, "numpy") as file:
                self._index: NDArray[np.int64] = file.get_tensor("index")
                self.scale = float(file.metadata()["scale"])  # the states' usual RMS before they were normalised
        except SafetensorError as error:
            raise InputError(f"{path} is damaged ({error}); delete it, and it will be computed again") from None

    @property
    def numbers(self) -> list[int]:
        return [int(number) for number in self._index[:, _NUMBER]]

    @property
    def train_tokens(self) -> int:
        """How many positions are learned from."""
        return int((self._index[:, _LENGTH] - self._index[:, _FIRST]).sum())

    @property
    def answer_tokens(self) -> int:
        return int((self._index[:, _LENGTH] + 1 - self._index[:, _ANSWER]).sum())

    @property
    def draftable_tokens(self) -> int:
        """Those of its answers but each first, which is never drafted."""
        return self.answer_tokens - len(self._index)

    def column(self, name: str) -> NDArray[Any]:
        with safe_open(self.path, "numpy") as file:
            return np.asarray(file.get_tensor(name))

    def nodes(self) -> Examples:
        following, states, top_tokens, top_probabilities = map(self.column, _COLUMNS)
        numbers, _, firsts, answers = (np.repeat(one, self._index[:, _LENGTH]) for one in self._index.T)
        rows = np.arange(len(following), dtype=np.int32)
        positions = rows - np.repeat(
            np.cumsum(self._index[:, _LENGTH]) - self._index[:, _LENGTH], self._index[:, _LENGTH]
        )
        uses = np.select([positions >= answers, positions > firsts], [Use.ANSWER, Use.PROMPT], Use.CONTEXT)
        tokens = np.roll(following, 1)  # a text's first has no parent, so its token is never read
        chains = np.where(positions, rows - 1, -1), np.ones(len(rows), bool), numbers.astype(np.uint32)
        return Examples(tokens, *chains, states, top_tokens, top_probabilities, uses)


class FeatureStore:
    """A folder of shards. Several processes may add to it, each under a name of its own."""

    def __init__(self, folder: Path, origin: Mapping[str, object]) -> None:
        """`origin` says what the features are computed from. A folder with another origin is refused."""
        self.folder = folder
        manifest, wanted = folder / "features.json", {"version": VERSION, **origin}
        with storage.locked(manifest):
            if not manifest.exists():
                with storage.replacing(manifest, FEATURES_ORIGIN) as file:
                    file.write(json.dumps(wanted, indent=2).encode())
        try:
            found = dict(json.loads(manifest.read_bytes()))
        except (ValueError, TypeError):
            raise InputError(f"{manifest} is damaged; delete its folder, or choose another") from None
        if changed := [key for key in wanted if found.get(key) != wanted[key]]:
            raise InputError(f"the features in {folder} differ in their {changed[0]}; choose another folder")
        self.taps: tuple[int, ...] = tuple(found.get("taps", ()))

    def shards(self, part: str) -> list[PassageShard]:
        """Those of a part, "training" or "held-out", oldest first."""
        return [PassageShard(path) for path in sorted(self.folder.glob(f"{part}-{'[0-9]' * 9}.safetensors"))]

    def add(self, part: str, passages: Sequence[Passage], scale: float) -> None:
        tensors = {name: np.concatenate([getattr(passage, name) for passage in passages]) for name in _COLUMNS}
        tensors["index"] = np.array([(p.number, len(p.tokens), p.first, p.answer_start) for p in passages], np.int64)
        path = self.folder / f"{part}-{min(passage.number for passage in passages):09}.safetensors"
        with storage.replacing(path, FEATURES) as file:
            file.write(save(tensors, {"scale": repr(scale)}))
