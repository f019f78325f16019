"""Keeps what the model computes anyway, for heads to learn from. No failure here ever ends a run."""

import threading
import warnings
import zlib
from collections import defaultdict, deque
from collections.abc import Iterator
from contextlib import suppress
from time import monotonic
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from forerun import storage
from forerun.core.protocols import ModelIdentity, StateNeeds, States, TopK
from forerun.core.request import Request
from forerun.core.sampling import Floats
from forerun.core.tree import Tree
from forerun.heads.design import late_tap
from forerun.heads.records import RANKS, Nodes, add_record, at_unit_rms, records_folder

WRITE_SECONDS = 30
_PENDING_BYTES = 32e6
_MOST_STEPS = 16_384  # that wait for a disk which is too slow. Older ones are dropped


class _Text(NamedTuple):
    tenant: Any
    checksum: int
    run: object  # a request that was preempted starts another


class _Step(NamedTuple):
    text: _Text
    tree: Tree
    path: list[int]
    states: Floats
    top: TopK


class FeatureRecorder:
    """The thread that steps only appends to a queue."""

    top_k = RANKS

    def __init__(self, model: ModelIdentity, most_bytes: float) -> None:
        self._model, self._most_bytes, self.needs = model, most_bytes, StateNeeds(late_tap(len(model.config.layers)))
        self._fingerprint = model.fingerprint()
        self._texts = WeakKeyDictionary[Request, _Text]()
        self.start()

    def start(self) -> None:
        """Also in a forked child, whose parent writes what was pending."""
        self._steps, self._pending_bytes = deque[_Step](maxlen=_MOST_STEPS), 0
        self._writing, self._due = threading.RLock(), monotonic() + WRITE_SECONDS

    def observe(self, request: Request, tree: Tree, path: list[int], states: States, top: TopK, first: bool) -> None:
        if first or request not in self._texts:
            prompt = np.array(request.tokens[: request.prompt_length], np.int32)
            self._texts[request] = _Text(request.tenant, zlib.crc32(prompt.data), object())
        self._steps.append(_Step(self._texts[request], tree, path, states.of(self.needs.taps), top))
        self._pending_bytes += states.values.nbytes

    def save_if_due(self) -> None:
        if self._steps and (monotonic() > self._due or self._pending_bytes > min(_PENDING_BYTES, self._most_bytes / 4)):
            self._pending_bytes, self._due = 0, monotonic() + WRITE_SECONDS
            with suppress(RuntimeError):  # Python is shutting down, and the last save is still to come
                threading.Thread(target=self.save, name="records").start()

    def save(self) -> None:
        with self._writing:
            by_tenant = defaultdict[Any, list[_Step]](list)
            for step in self._taken():
                by_tenant[step.text.tenant].append(step)
            try:
                with storage.if_writable():
                    for tenant, steps in by_tenant.items():
                        folder = records_folder(self._fingerprint, tenant)
                        add_record(folder, self._model.name, self._nodes(steps), self._most_bytes)
            except OSError as error:
                warnings.warn(f"some features were not recorded: {error}", stacklevel=2)

    def _taken(self) -> Iterator[_Step]:
        return (self._steps.popleft() for _ in range(len(self._steps)))

    def _nodes(self, steps: list[_Step]) -> Nodes:
        tokens, parents, accepted, texts = list[int](), list[int](), list[bool](), list[int]()
        last_rows: dict[_Text, int] = {}
        for text, tree, path, _, _ in steps:
            root = len(tokens)
            tokens += tree.tokens
            parents += [last_rows.get(text, -1), *(root + parent for parent in tree.parents[1:])]
            accepted += (node in path for node in range(len(tree)))
            texts += [text.checksum] * len(tree)
            last_rows[text] = root + path[-1]
        top = TopK.joined(step.top for step in steps)
        return Nodes(
            np.array(tokens, np.int32),
            np.array(parents, np.int32),
            np.array(accepted, bool),
            np.array(texts, np.uint32),
            at_unit_rms(np.concatenate([step.states for step in steps]), self._model.config.hidden),
            top.tokens,
            top.probabilities.astype(np.float16),
        )
