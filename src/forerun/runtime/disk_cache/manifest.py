"""What a stored prefix consists of. docs/architecture.md describes the format.

A piece is a page, or a recurrent state. Its name is a digest of the tokens that decide its content, so the turns of a
conversation share all their earlier pages.
"""

import hashlib
import json
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from forerun import _native
from forerun.core.prefixes import PAGE_TOKENS, Prefix
from forerun.drafting.network import StoredState

Bytes = NDArray[np.uint8]
Pieces = dict[str, Bytes]  # by name


def _digests(seed: str, chunks: Iterable[bytes]) -> Iterator[str]:
    """Of the chunks so far."""
    digest = hashlib.sha256(seed.encode())
    for chunk in chunks:
        digest.update(chunk)
        yield digest.hexdigest()[:32]


@dataclass(frozen=True)
class Layout:
    """The names of a KV cache's pieces."""

    length: int
    dropped: int  # the pages that its sliding windows have let go
    full: list[str]
    sliding: list[str]
    states: list[str]

    @classmethod
    def of(cls, cache: _native.KvCache, seed: str, chunks: list[bytes]) -> "Layout":
        """A chunk is what decides a page, beside the chunks before it."""
        full, sliding, states = (list(_digests(f"{seed} {kind} ", chunks)) for kind in ("full", "sliding", "state"))
        return cls(
            cache.length,
            cache.dropped,
            full * bool(cache.token_bytes(sliding=False)),
            sliding[cache.dropped :] * bool(cache.token_bytes(sliding=True)),
            states[-1:] * bool(cache.state_bytes),
        )

    def pieces(self, cache: _native.KvCache) -> Pieces:
        """The cache's own memory. It may have fewer tokens than the layout."""
        kinds = (self.full, cache.pages(sliding=False)), (self.sliding, cache.pages(sliding=True))
        return {
            name: piece for own in (*kinds, (self.states, cache.states())) for name, piece in zip(*own, strict=False)
        }

    def usable(self, length: int, present: set[str]) -> int:
        """How many of the first `length` tokens have all their pieces."""
        pages = enumerate(self.full), enumerate(self.sliding, self.dropped)
        missing = [page * PAGE_TOKENS for kind in pages for page, name in kind if name not in present]
        return min([length, *missing]) if present.issuperset(self.states) else 0


@dataclass(frozen=True)
class DraftLayout:
    """A StoredState's."""

    key: str
    cache: Layout
    positions: list[int]
    waiting: str  # the piece's name
    waiting_shape: list[int]
    end: int


@dataclass(frozen=True, eq=False)
class Manifest:
    prefix: Prefix  # without a cache
    model: Layout
    draft: DraftLayout | None
    sizes: dict[str, int]  # of the pieces that are to be stored

    @property
    def name(self) -> str:
        return next(_digests("prefix", [self.prefix.tokens.tobytes()]))

    def encoded(self) -> bytes:
        prefix = self.prefix
        text = {"tokens": prefix.tokens.tolist(), "prompt": None if prefix.prompt is None else prefix.prompt.tolist()}
        layouts = {"model": asdict(self.model), "draft": self.draft and asdict(self.draft)}
        return json.dumps(text | {"earliest": prefix.earliest, "sizes": self.sizes} | layouts).encode()

    @classmethod
    def decoded(cls, data: bytes) -> "Manifest":
        stored: dict[str, Any] = json.loads(data)
        prompt = None if stored["prompt"] is None else np.array(stored["prompt"], np.int32)
        prefix = Prefix(None, np.array(stored["tokens"], np.int32), None, [], None, stored["earliest"], prompt)
        draft = stored["draft"] and DraftLayout(**stored["draft"] | {"cache": Layout(**stored["draft"]["cache"])})
        return cls(prefix, Layout(**stored["model"]), draft, stored["sizes"])


def laid_out(prefix: Prefix, draft: StoredState | None) -> tuple[Manifest, Pieces]:
    """The pieces come in the order of their use, so that the first few can serve without the others."""
    tokens, cache = prefix.tokens, prefix.cache
    chunks = [tokens[at : min(at + PAGE_TOKENS, cache.length)].tobytes() for at in range(0, cache.length, PAGE_TOKENS)]
    model, layout = Layout.of(cache, "model", chunks), None
    pieces = model.pieces(cache)
    if draft:
        chunks, start = [], 0
        for at in range(0, len(draft.positions), PAGE_TOKENS):
            positions = np.array(draft.positions[at : at + PAGE_TOKENS], np.int32)
            end = positions[-1] + 2  # a head reads each state with the next token
            chunks.append(np.int32(len(positions)).tobytes() + positions.tobytes() + tokens[start:end].tobytes())
            start = end
        waiting = next(_digests(f"{draft.key} {draft.end} {draft.waiting.shape} ", [tokens.tobytes()]))
        own = Layout.of(draft.cache, draft.key, chunks)
        layout = DraftLayout(draft.key, own, draft.positions, waiting, list(draft.waiting.shape), draft.end)
        pieces |= own.pieces(draft.cache) | {waiting: draft.waiting.reshape(-1).view(np.uint8)}
    text = Prefix(None, tokens, None, [], None, prefix.earliest, prefix.prompt)
    return Manifest(text, model, layout, {name: piece.nbytes for name, piece in pieces.items()}), pieces
