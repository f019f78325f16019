"""An answer's text as its tokens arrive, cut at the first stop string."""

from collections.abc import Sequence
from typing import Protocol

from forerun.text.core import Step, decode_stream
from forerun.text.tokenizer import Tokenizer


class Reader(Protocol):
    """It keeps for itself what is not the answer's own text, such as a thought. No stop string applies to that."""

    def feed(self, token: int, text: str) -> str: ...

    def finish(self, text: str) -> str: ...


class AnswerText:
    """Releases text only once it is whole characters, and cannot be the start of a stop string."""

    def __init__(
        self, tokenizer: Tokenizer, stops: Sequence[str], follows: Sequence[int] = (), reader: Reader | None = None
    ) -> None:
        """`follows` is the text that the answer continues: some tokenizers drop a text's first space."""
        self.pieces: list[str] = []  # what has been released for each token, possibly nothing
        self.rest = ""  # what the reader had held back at the end
        self._tokenizer = tokenizer.core
        self._stops, self._reader = stops, reader
        self._step = self._stream_after(list(follows[-8:]))
        self._undecoded: list[int] = []
        self._held: list[str] = []  # one for each token whose text is not wholly released
        self.stopped: str | None = None  # by this string

    @property
    def in_character(self) -> bool:
        """Whether the last token ends inside a character."""
        return bool(self._undecoded)

    def push(self, token: int) -> bool:
        """Takes the next token, and tells whether it completes a stop string."""
        try:
            text = self._step(token)
        except Exception:  # nothing narrower is raised when a stray byte spoils bytes that were already released
            text = self._tokenizer.decode([*self._undecoded, token], skip_special_tokens=True)
            self._step = self._stream_after([token])
        silent = not text and not self._tokenizer.decode([*self._undecoded, token])  # as a control token is
        self._undecoded = [] if text or silent else [*self._undecoded, token]
        self._held.append(self._reader.feed(token, text or "") if self._reader else text or "")
        self._release(final=False)
        return bool(self.stopped)

    def finish(self) -> None:
        text = "" if self.stopped else self._tokenizer.decode(self._undecoded)  # it may end inside a character
        self._undecoded = []
        if self._reader:
            self._held.append(self._reader.finish(text))
        elif text:
            self._held[-1] += text
        self._release(final=True)
        if self._reader:
            self.rest = self.pieces.pop()

    def _stream_after(self, tokens: list[int]) -> Step:
        step = decode_stream(self._tokenizer)
        # The stream would hold back a last U+FFFD as unfinished, and hand it to the answer.
        if tokens and not self._tokenizer.decode(tokens).endswith("\ufffd"):
            step(tokens)
        return step

    def _release(self, *, final: bool) -> None:
        held = "".join(self._held)
        if self.stopped:
            safe = 0
        elif found := [(start, stop) for stop in self._stops if (start := held.find(stop)) >= 0]:
            safe, self.stopped = min(found)
        elif final or not self._stops:
            safe = len(held)
        else:
            safe = next(at for at in range(len(held) + 1) if any(stop.startswith(held[at:]) for stop in self._stops))
        keep = 0 if self.stopped else len(self._undecoded)  # finish() may yet add to these
        while len(self._held) > keep and (len(self._held[0]) <= safe or self.stopped):
            self.pieces.append(self._held.pop(0)[:safe])
            safe -= len(self.pieces[-1])
