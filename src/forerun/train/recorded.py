"""Recorded features as shards to train on."""

from collections.abc import Iterator, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from forerun.errors import InputError
from forerun.heads.records import RANKS, Nodes, read_record, record_files
from forerun.train.features import Examples, Shard, Use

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

    def column(self, name: str) -> NDArray[Any]:
        return np.asarray(getattr(self._read(with_states=False), name))

    def nodes(self) -> Examples:
        return self._read(with_states=True)

    def _read(self, *, with_states: bool) -> Examples:
        names = [one.name for one in fields(Nodes) if with_states or one.name != "states"]
        try:
            columns = read_record(self.path, *names)[1]
        except FileNotFoundError:  # a server has made room for newer ones
            rows, top = np.empty(0, np.int32), np.empty((0, RANKS), np.int32)
            states = np.empty((0, 2 * self._hidden), np.float16)
            return Examples(rows, rows, rows > 0, rows.view(np.uint32), states, top, top.astype(np.float16), rows)
        count = len(columns["tokens"])
        nodes = Examples(**{"states": np.empty((count, 0), np.float16), "uses": np.full(count, Use.ANSWER)} | columns)
        return nodes.where((nodes.texts % _HELD_OUT_ONE_IN == 0) == self._held_out)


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
