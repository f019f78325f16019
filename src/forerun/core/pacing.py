"""Chunked prefill by the clock: how many prompt tokens a pass may carry while others wait for their next token."""

import math

_PROMPT_TIME = 2.0  # that a chunk may add, in steps without one. The others then keep a third of their speed
_MEASURE_EVERY = 8  # steps; one without a chunk shows what the others' speed now is


class PrefillPacer:
    def __init__(self, max_rows: int) -> None:
        self._max_rows = max_rows
        self._rows = 8.0
        self._decode_seconds = 0.0
        self._unmeasured = _MEASURE_EVERY

    @property
    def rows(self) -> int:
        return 0 if self._unmeasured >= _MEASURE_EVERY else int(self._rows)

    def record(self, rows: int, seconds: float) -> None:
        """A step of running answers, which carried so many prompt tokens."""
        usual = self._decode_seconds
        if not rows:
            # It falls at once and rises slowly, so that a hiccup does not license a long chunk.
            self._decode_seconds, self._unmeasured = min(seconds, (usual + seconds) / 2) if usual else seconds, 0
            return
        self._unmeasured += 1
        growth = _PROMPT_TIME * usual / max(seconds - usual, _PROMPT_TIME * usual / 4, 1e-9)
        if growth < 1:
            self._rows = max(1, min(self._rows, rows * growth))
        elif rows == int(self._rows):  # a shorter chunk says little about a longer one
            self._rows = min(self._rows * math.sqrt(growth), self._max_rows)
