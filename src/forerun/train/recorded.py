"""Recorded features as shards to train on."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import fields
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from forerun.errors import InputError
from forerun.heads.records import Nodes, read_record, record_files
from forerun.train.features import Shard

_HELD_OUT_ONE_IN = 10
_HELD_OUT_TOKENS = 16_000  # the newest
_OPENING_TOKENS = 16


class RecordShard:
    """One part of a file. A prompt is always in the same part, so heads that go on learning never see the other."""

    def __init__(self, path: Path, held_out: bool, hidden: int) -> None:
        self.path, self._held_out, self._hidden = path, held_out, hidden
        nodes = self._read(with_states=False)
        self.answer_tokens = self.train_tokens = int((nodes.parents >= 0).sum())
        self.numbers = np.unique(nodes.texts).tolist()

    def column(self, name: str) -> NDArray[np.generic]:
        return np.asarray(getattr(self._read(with_states=False), name))

    def nodes(self) -> Nodes:
        return self._read(with_states=True)

    def _read(self, *, with_states: bool) -> Nodes:
        names = [one.name for one in fields(Nodes) if with_states or one.name != "states"]
        with suppress(FileNotFoundError):  # a server has made room for newer ones
            columns = read_record(self.path, *names)[1]
            columns.setdefault("states", np.empty((len(columns["tokens"]), 0), np.float16))
            nodes = Nodes(**columns)
            return nodes.where((nodes.texts % _HELD_OUT_ONE_IN == 0) == self._held_out)
        return Nodes.none(self._hidden)


def recorded_names(folder: Path) -> list[str]:
    if not (names := [path.name for path in record_files(folder)]):
        raise InputError("nothing has been recorded for this model and key; give --record to run, chat or serve")
    return names


def recorded_shards(folder: Path, names: list[str], hidden: int) -> tuple[list[RecordShard], list[RecordShard]]:
    """Those to train on, and those held out."""
    training = [shard for name in names if (shard := RecordShard(folder / name, False, hidden)).train_tokens]
    held_out: list[RecordShard] = []
    for name in reversed(names):
        if sum(shard.train_tokens for shard in held_out) < _HELD_OUT_TOKENS:
            held_out += filter(lambda shard: shard.train_tokens, [RecordShard(folder / name, True, hidden)])
    if not (training and held_out):
        raise InputError(
            f"too few prompts have been recorded: one in {_HELD_OUT_ONE_IN} is held out, and both parts need some"
        )
    return training, held_out


def openings(shards: Sequence[Shard]) -> Iterator[list[int]]:
    """The first tokens of each recorded answer. They stand in for its prompt, which no record holds."""
    for shard in shards:
        tokens, parents, accepted, texts = map(shard.column, ("tokens", "parents", "accepted", "texts"))
        for text in shard.numbers:
            yield tokens[(texts == text) & accepted.astype(bool) & (parents != -1)][:_OPENING_TOKENS].tolist()
