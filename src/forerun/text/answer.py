"""An answer's text as its tokens arrive, cut at the first stop string."""

from collections.abc import Sequence

from tokenizers.decoders import DecodeStream

from forerun.text.tokenizer import Tokenizer


class AnswerText:
    """Releases text only once it is whole characters, and cannot be the start of a stop string."""

    def __init__(self, tokenizer: Tokenizer, stops: Sequence[str], follows: Sequence[int] = ()) -> None:
        """`follows` is the text that the answer continues: some tokenizers drop a text's first space."""
        self.pieces: list[str] = []  # what has been released for each token, possibly nothing
        self._tokenizer = tokenizer.core
        self._stops = stops
        self._stream = self._stream_after(list(follows[-8:]))
        self._undecoded: list[int] = []
        self._held: list[str] = []  # one for each token whose text is not wholly released
        self.stopped = False

    def push(self, token: int) -> bool:
        """Takes the next token, and tells whether it completes a stop string."""
        try:
            text = self._stream.step(self._tokenizer, token)
        except Exception:  # nothing narrower is raised when a stray byte spoils bytes that were already released
            text = self._tokenizer.decode([*self._undecoded, token], skip_special_tokens=True)
            self._stream = self._stream_after([token])
        self._undecoded = [] if text else [*self._undecoded, token]
        self._held.append(text or "")
        self._release(final=False)
        return self.stopped

    def finish(self) -> None:
        if self._undecoded and not self.stopped:  # the answer ends inside a character
            self._held[-1] += self._tokenizer.decode(self._undecoded, skip_special_tokens=True)
            self._undecoded = []
        self._release(final=True)

    def _stream_after(self, tokens: list[int]) -> DecodeStream:
        stream = DecodeStream(skip_special_tokens=True)
        # The stream would hold back a last U+FFFD as unfinished, and hand it to the answer.
        if tokens and not self._tokenizer.decode(tokens).endswith("\ufffd"):
            stream.step(self._tokenizer, tokens)
        return stream

    def _release(self, *, final: bool) -> None:
        held = "".join(self._held)
        if found := [start for stop in self._stops if (start := held.find(stop)) >= 0]:
            self.stopped, safe = True, min(found)
        elif final or not self._stops:
            safe = len(held)
        else:
            safe = next(at for at in range(len(held) + 1) if any(stop.startswith(held[at:]) for stop in self._stops))
        keep = 0 if self.stopped else len(self._undecoded)  # finish() may yet add to these
        while len(self._held) > keep and (len(self._held[0]) <= safe or self.stopped):
            self.pieces.append(self._held.pop(0)[:safe])
            safe -= len(self.pieces[-1])
