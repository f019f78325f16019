"""Reading an answer while it is written.

A reader is a generator that yields whenever it needs more text, so it is written as if it had the whole answer.
"""

import json
import re
from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

from forerun.chat.request import WrittenCall
from forerun.text.special import SpecialTokens, pattern_of

_Result = TypeVar("_Result")
Reading = Generator[None, None, _Result]
Emit = Callable[[str], object]

# A marker's token stands in the text as its number between two surrogates, which no decoded text holds.
_TOKEN = re.compile("\ud800(\\d+)\ud801")
_IN_JSON = re.compile(r'\\.?|["{}]', re.DOTALL)


class CallPiece(NamedTuple):
    call: int  # counted from 0
    name: str  # only in a call's first piece
    arguments: str  # the next part of their JSON


@dataclass(slots=True)
class Aside:
    """What one token adds to an answer, beside its text."""

    thought: str = ""
    calls: list[CallPiece] = field(default_factory=list)


class _EndedError(Exception):
    pass


class Scanner:
    """Splits an answer into its thought, its text and its tool calls."""

    def __init__(
        self, read: "Callable[[Scanner], Reading[None]]", markers: Mapping[str, int], special: SpecialTokens
    ) -> None:
        self.asides: list[Aside] = []  # one for each token, and one for the end
        self.calls: list[WrittenCall] = []  # that are whole
        self.cut_off = ""  # a call that has begun and not ended, as it was written
        self.thought_tokens = 0  # from the answer's start to its thought's end
        self._markers, self._names = markers, {number: name for name, number in markers.items()}
        self._splitter, self._control = re.compile(pattern_of(frozenset(markers))), special.control
        self._held, self._text, self._ended, self._in_thought = "", "", False, False
        self._written: list[str] | None = None  # of the call under way
        self._call: tuple[str, list[str]] | None = None  # its name and its arguments so far
        self._reading = read(self)
        next(self._reading)  # so that it knows of a thought which the prompt has opened

    @property
    def thinking(self) -> bool:
        """Whether a thought is open, and its closing marker not yet begun."""
        return self._in_thought and not _TOKEN.search(self._held)

    def feed(self, token: int, text: str) -> str:
        """Takes a token and its text, and returns the answer's next text."""
        if token in self._names:
            text = text.removesuffix(self._names[token]) + f"\ud800{token}\ud801"
        was_thinking, self._held = self._in_thought, self._held + text
        self._resume()
        if was_thinking or self._in_thought:
            self.thought_tokens = len(self.asides)
        return self._text

    def finish(self, text: str) -> str:
        self._held, self._ended = self._held + text, True
        self._resume()
        if self._written is not None:
            self.cut_off = _TOKEN.sub(lambda found: self._names[int(found[1])], "".join(self._written) + self._held)
        if not self._call:  # nothing of it has been passed on as a call
            self._text, self.cut_off = self._text + self.cut_off, ""
        return self._text

    # What a reader finds.

    def text(self, text: str) -> None:
        self._text += text

    def thought(self, ends: Sequence[str]) -> Reading[None]:
        def add(text: str) -> None:
            self.asides[-1].thought += text

        self._in_thought = True
        yield from self.skip_space()
        yield from self.until(ends, add, trims=True)
        self._in_thought = False

    def open_call(self, opening: str) -> None:
        self._written = [opening]

    def name_call(self, name: str) -> None:
        self._call = name, []
        self.asides[-1].calls.append(CallPiece(len(self.calls), name, ""))

    def arguments(self, text: str) -> None:
        assert self._call
        self._call[1].append(text)
        pieces, index = self.asides[-1].calls, len(self.calls)
        last = pieces.pop() if pieces and pieces[-1].call == index else CallPiece(index, "", "")
        pieces.append(last._replace(arguments=last.arguments + text))

    def string_piece(self, text: str) -> None:
        self.arguments(json.dumps(text, ensure_ascii=False)[1:-1])

    def string_argument(self, end: str) -> Reading[None]:
        """Text with no escapes, as a JSON string."""
        self.arguments('"')
        yield from self.until([end], self.string_piece)
        self.arguments('"')

    def json_arguments(self) -> Reading[None]:
        """An object, with which the call is whole."""
        depth, in_string = 0, False
        while True:
            end = len(self._held)
            for found in _IN_JSON.finditer(self._held):
                if found[0] == "\\":  # what it escapes is yet to come
                    end -= 1
                elif found[0] == '"':
                    in_string = not in_string
                elif found[0] in "{}" and not in_string and not (depth := depth + (1 if found[0] == "{" else -1)):
                    self.arguments(self._take(found.end()))
                    return self.close_call()
            if end:
                self.arguments(self._take(end))
            yield from self._more()

    def close_call(self) -> None:
        assert self._call
        self.calls.append(WrittenCall(self._call[0], "".join(self._call[1])))
        self._call = self._written = None

    # How it looks for them. All but `ahead`, `peek` and `accept` end the reading if the answer ends first.

    def ahead(self, count: int) -> Reading[str]:
        """So many of the next characters, or as many as there are."""
        while len(self._held) < count and not self._ended:
            yield
        return self._held[:count]

    def peek(self, *options: str, after_space: bool = False) -> Reading[str | None]:
        """The one that comes next, if any."""
        marked = {self._marked(option): option for option in options}
        while True:
            held = self._held.lstrip() if after_space else self._held
            if found := next(filter(held.startswith, marked), None):
                return marked[found]
            if self._ended or not any(option.startswith(held) for option in marked):
                return None
            yield

    def accept(self, *options: str, after_space: bool = False) -> Reading[str | None]:
        """The same, and passes it."""
        if found := (yield from self.peek(*options, after_space=after_space)):
            self._take(self._held.index(marked := self._marked(found)) + len(marked))
        return found

    def expect(self, *options: str) -> Reading[str | None]:
        if not (found := (yield from self.accept(*options))) and self._ended:
            raise _EndedError
        return found

    def skip_space(self) -> Reading[None]:
        while True:
            self._take(len(self._held) - len(self._held.lstrip()))
            if self._held:
                return
            yield from self._more()

    def until(self, ends: Sequence[str], emit: Emit, *, trims: bool = False) -> Reading[str]:
        """Emits the text before the first of `ends`, and passes that. It `trims` the white space before it."""
        marked = {self._marked(end): end for end in ends}
        pattern, longest = re.compile(pattern_of(frozenset(marked))), max(map(len, marked), default=0)
        while not (found := pattern.search(self._held)):
            held = self._held
            starts = range(len(held) if self._ended else max(0, len(held) - longest), len(held))
            safe = next((at for at in starts if any(end.startswith(held[at:]) for end in marked)), len(held))
            self._emit(len(held[:safe].rstrip()) if trims and not self._ended else safe, emit)
            yield from self._more()
        before = self._held[: found.start()]
        self._emit(count := len(before.rstrip() if trims else before), emit)
        self._take(found.end() - count)
        return marked[found[0]]

    def collect(self, *ends: str) -> Reading[tuple[str, str]]:
        """The text before the first of `ends`, and that end."""
        parts: list[str] = []
        end = yield from self.until(ends, parts.append)
        return "".join(parts), end

    def _resume(self) -> None:
        self.asides.append(Aside())
        self._text = ""
        with suppress(_EndedError, StopIteration):
            next(self._reading)

    def _more(self) -> Reading[None]:
        if self._ended:
            raise _EndedError
        yield

    def _marked(self, text: str) -> str:
        return self._splitter.sub(lambda found: f"\ud800{self._markers[found[0]]}\ud801", text)

    def _emit(self, count: int, emit: Emit) -> None:
        if text := self._take(count):
            emit(text)

    def _take(self, count: int) -> str:
        taken, self._held = self._held[:count], self._held[count:]
        if self._written is not None:
            self._written.append(taken)
        return _TOKEN.sub(lambda found: "" if (name := self._names[int(found[1])]) in self._control else name, taken)
