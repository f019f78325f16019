"""An answer's text, piece by piece."""

from collections import defaultdict
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Generator, Iterator

from forerun.api.translate import tool_call_of
from forerun.chat.events import Finished, Output, Token, ToolCall
from forerun.chat.request import WrittenCall
from forerun.chat.scanner import CallPiece


class _Pieces:
    def __init__(self, choices: int, finish: Callable[[list[Finished]], Output]) -> None:
        self.output: Output | None = None
        self.source = "model"  # who drafted the latest piece: the name of a Source, in lower case
        self.choice = 0  # that the latest piece belongs to, if `n` is above 1
        self.on_thought: Callable[[str], object] | None = None  # gets each piece of the thought, which is not yielded
        self.on_tool_call: Callable[[ToolCall], object] | None = None  # gets each call as soon as it is whole
        self._calls, self._pieces = defaultdict[int, list[ToolCall]](list), defaultdict[int, list[CallPiece]](list)
        self._choices, self._finish, self._ends = choices, finish, list[Finished]()

    def _take(self, event: Token | Finished) -> str:
        self.choice = event.choice
        if isinstance(event, Token):
            self.source = event.source.name.lower()
        if event.thought and self.on_thought:
            self.on_thought(event.thought)
        for piece in event.calls:
            self._add(piece)
        if isinstance(event, Finished):
            self._ends.append(event)
            if len(self._ends) == self._choices:
                self.output = self._finish(self._ends)
                for choice, output in enumerate(self.output.choices):
                    output.tool_calls[:] = self._calls[choice]  # with the ids that have been given out
        return event.text

    def _add(self, piece: CallPiece) -> None:
        self._pieces[self.choice].append(piece)
        if piece.is_last:
            pieces = self._pieces.pop(self.choice)
            call = tool_call_of(WrittenCall(pieces[0].name, "".join(one.arguments for one in pieces)))
            self._calls[self.choice].append(call)
            if self.on_tool_call:
                self.on_tool_call(call)


class Stream(_Pieces, Iterator[str]):
    """An answer's text, piece by piece. `output` is set once the last piece has been taken."""

    def __init__(
        self, events: Generator[Token | Finished, None, None], choices: int, finish: Callable[[list[Finished]], Output]
    ) -> None:
        super().__init__(choices, finish)
        self._events = events

    def __next__(self) -> str:
        for event in self._events:
            if text := self._take(event):
                return text
        raise StopIteration

    def close(self) -> None:
        """Stops the work and frees its cache, as dropping the stream also does."""
        self._events.close()


class AsyncStream(_Pieces, AsyncIterator[str]):
    """A Stream for `async for`."""

    def __init__(
        self, events: AsyncGenerator[Token | Finished, None], choices: int, finish: Callable[[list[Finished]], Output]
    ) -> None:
        super().__init__(choices, finish)
        self._events = events

    async def __anext__(self) -> str:
        async for event in self._events:
            if text := self._take(event):
                return text
        raise StopAsyncIteration

    async def aclose(self) -> None:
        """Stops the work and frees its cache, as cancelling the task that waits for a piece also does."""
        await self._events.aclose()
