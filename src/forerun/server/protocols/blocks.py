"""An answer as a row of blocks, each a thought, a text or a tool call, as in Responses and Messages."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal

from forerun.chat.events import Finished, Token
from forerun.server.call import Chunk, Json, Reply, ReplyContext

Kind = Literal["thought", "text", "call"]


@dataclass
class Block:
    index: int
    kind: Kind
    name: str = ""  # of the tool
    pieces: list[str] = field(default_factory=list)
    tokens: list[Token] = field(default_factory=list)
    cut_off: bool = False

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class BlockReply(Reply, ABC):
    """A subclass makes the events for a block's start, each of its pieces, its end, and the answer's end."""

    def __init__(self, context: ReplyContext) -> None:
        self.context = context
        self.blocks: list[Block] = []

    @abstractmethod
    def started(self, block: Block) -> list[Json]: ...

    @abstractmethod
    def piece(self, block: Block, text: str, token: Token | None) -> Json | None: ...

    @abstractmethod
    def ended(self, block: Block) -> list[Json]: ...

    @abstractmethod
    def closing(self, end: Finished) -> list[Json]: ...

    @abstractmethod
    def message(self, end: Finished) -> Json:
        """The whole reply, once its blocks are complete."""

    def chunks(self, events: Sequence[Token | Finished]) -> list[Chunk]:
        return [Chunk(0, data) for event in events for data in self._events(event)]

    def whole(self, events: Sequence[Token | Finished]) -> Json:
        self.chunks(events)
        assert isinstance(events[-1], Finished)
        return self.message(events[-1])

    def _events(self, event: Token | Finished) -> Iterator[Json]:
        token = event if isinstance(event, Token) else None
        parts: list[tuple[Kind, str, str]] = [("thought", "", event.thought), ("text", "", event.text)]
        for kind, name, text in [*parts, *(("call", call.name, call.arguments) for call in event.calls)]:
            if name or (text and not (self.blocks and self.blocks[-1].kind == kind)):
                yield from self._start(kind, name)
            if text:
                self.blocks[-1].pieces.append(text)
                self.blocks[-1].tokens += [token] if token else []
                yield from filter(None, [self.piece(self.blocks[-1], text, token)])
        if isinstance(event, Finished):
            if not self.blocks:
                yield from self._start("text", "")
            self.blocks[-1].cut_off = bool(event.cut_off) or (
                event.output.finish_reason == "length" and self.blocks[-1].kind != "call"
            )
            yield from self.ended(self.blocks[-1])
            yield from self.closing(event)

    def _start(self, kind: Kind, name: str) -> Iterator[Json]:
        if self.blocks:
            yield from self.ended(self.blocks[-1])
        self.blocks.append(Block(len(self.blocks), kind, name))
        yield from self.started(self.blocks[-1])
