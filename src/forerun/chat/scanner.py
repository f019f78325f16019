"""Reading an answer while it is written.

A reader is a generator that yields whenever it needs more text, so it is written as if it had the whole answer.
"""

import json
import re
from collections.abc import Callable, Collection, Generator, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

from forerun.chat.request import WrittenCall
from forerun.chat.rules import MOST_SPACE
from forerun.text.special import SpecialTokens, pattern_of

_Result = TypeVar("_Result")
Reading = Generator[None, None, _Result]
Emit = Callable[[str], object]

# A marker's token stands in the text as its number between two surrogates, which no decoded text holds.
_TOKEN = re.compile("\ud800(\\d+)\ud801")
_IN_JSON = re.compile(r'\\.?|["{}]', re.DOTALL)
_SPACE = re.compile(f"[ \t\n]{{0,{MOST_SPACE}}}")


class LastCalls(NamedTuple):
    """How to read calls that a model has left in its thought."""

    openings: Collection[str]
    read: "Callable[[Scanner], Reading[None]]"
    is_sound: Callable[[WrittenCall], bool]


class CallPiece(NamedTuple):
    call: int  # counted from 0
    name: str  # only in a call's first piece
    arguments: str  # the next part of their JSON
    is_last: bool = False


@dataclass(slots=True)
class Aside:
    """What one token adds to an answer, beside its text."""

    thought: str = ""
    calls: list[CallPiece] = field(default_factory=list)


class _EndedError(Exception):
    pass


class UnexpectedError(Exception):
    """The text is no call. That happens only where no grammar has held it."""


def _start_of_part(text: str, markers: Collection[str]) -> int:
    """Where the text's end may be the beginning of a marker."""
    starts = range(max(0, len(text) - max(map(len, markers), default=0)), len(text))
    return next((at for at in starts if any(marker.startswith(text[at:]) for marker in markers)), len(text))


def _begins(text: str, words: Iterable[str]) -> bool | None:
    """None if that is too early to tell."""
    for word in words:
        text = _SPACE.sub("", text, 1)
        if not text.startswith(word):
            return None if word.startswith(text) else False
        text = text[len(word) :]
    return True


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
        self._splitter, self._special = re.compile(pattern_of(frozenset(markers))), special
        self._held, self._text, self._ended, self._in_thought = "", "", False, False
        self._written: list[str] | None = None  # of the call under way
        self._call: tuple[str, list[str]] | None = None  # its name and its arguments so far
        self._strayed = False  # from all that its reader knows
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

    def thought(self, closing: str, calls: LastCalls | None = None) -> Reading[None]:
        def add(text: str) -> None:
            self.asides[-1].thought += text

        self._in_thought = True
        yield from self.skip_space()
        ends = [closing, *(calls.openings if calls else ())]
        while (found := (yield from self.until(ends, add, trims=True, passes=False))) != closing:
            assert calls
            yield from self._take_last_calls(closing, calls)
            self._emit(self._held.index(marked := self._marked(found)) + len(marked), add)
        yield from self.accept(closing, after_space=True)
        self._in_thought = False

    def _take_last_calls(self, closing: str, calls: LastCalls) -> Reading[None]:
        """Holds the text back while it may be whole calls with which the answer ends. It returns if it is not."""
        inner, given, closing = Scanner(calls.read, self._markers, self._special), 0, self._marked(closing)
        while True:
            before, closed, after = self._held.partition(closing)
            end = max(given, len(before) if closed or self._ended else _start_of_part(before, [closing]))
            inner._held, inner._ended, given = inner._held + before[given:end], self._ended, end
            inner._resume()
            self._in_thought = True
            if inner._strayed or after.strip():
                return
            if self._ended:
                break
            self._in_thought = not closed
            yield
        if inner.calls and inner._written is None and not inner._held and all(map(calls.is_sound, inner.calls)):
            self.calls, self._held = inner.calls, ""
            self.asides[-1].calls += (CallPiece(at, *call, is_last=True) for at, call in enumerate(inner.calls))
            raise _EndedError

    def open_call(self, opening: str) -> None:
        self._written = [opening]

    def abandon_call(self) -> str:
        """Gives what it was taken to begin with."""
        written, self._written = "".join(self._written or ()), None
        return _TOKEN.sub("", written)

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

    def string_argument(self, *ends: str) -> Reading[str]:
        """Text with no escapes, as a JSON string. Gives the end that it has met."""
        self.arguments('"')
        end = yield from self.until(ends, self.string_piece)
        self.arguments('"')
        return end

    def json_arguments(self) -> Reading[None]:
        """An object, with which the call is whole."""
        depth, in_string = 0, False
        yield from self.skip_space()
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
        self.arguments("")
        self.asides[-1].calls[-1] = self.asides[-1].calls[-1]._replace(is_last=True)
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

    def expect(self, *options: str, after_space: bool = False) -> Reading[str]:
        if not (found := (yield from self.accept(*options, after_space=after_space))):
            raise _EndedError if self._ended else UnexpectedError
        return found

    def expect_spaced(self, *words: str) -> Reading[None]:
        for word in words:
            yield from self.expect(word, after_space=True)

    def peek_spaced(self, options: Sequence[Sequence[str]]) -> Reading[Sequence[str] | None]:
        """The row of words that comes next, if any, as `Rules.spaced` allows them."""
        while True:
            fits = {words: _begins(self._held, map(self._marked, words)) for words in map(tuple, options)}
            options = [words for words, fit in fits.items() if fit is None]
            if (found := next(filter(fits.get, fits), None)) or self._ended or not options:
                return found
            yield

    def is_token(self, marker: str) -> bool:
        return marker in self._markers

    def skip_space(self) -> Reading[None]:
        while True:
            self._take(len(self._held) - len(self._held.lstrip()))
            if self._held:
                return
            yield from self._more()

    def until(self, ends: Sequence[str], emit: Emit, *, trims: bool = False, passes: bool = True) -> Reading[str]:
        """Emits the text before the first of `ends`, and `passes` that. It `trims` the white space before it."""
        marked = {self._marked(end): end for end in ends}
        pattern = re.compile(pattern_of(frozenset(marked)))
        while not (found := pattern.search(self._held)):
            held = self._held
            safe = len(held) if self._ended else _start_of_part(held, marked)
            self._emit(len(held[:safe].rstrip()) if trims and not self._ended else safe, emit)
            yield from self._more()
        before = self._held[: found.start()]
        self._emit(count := len(before.rstrip() if trims else before), emit)
        self._take(passes * (found.end() - count))
        return marked[found[0]]

    def collect(self, *ends: str) -> Reading[tuple[str, str]]:
        """The text before the first of `ends`, and that end."""
        parts: list[str] = []
        end = yield from self.until(ends, parts.append)
        return "".join(parts), end

    def _resume(self) -> None:
        self.asides.append(Aside())
        self._text = ""
        try:
            next(self._reading)
        except UnexpectedError:
            self._strayed = True
        except (_EndedError, StopIteration):
            pass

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
        return _TOKEN.sub(
            lambda found: "" if (name := self._names[int(found[1])]) in self._special.control else name, taken
        )
