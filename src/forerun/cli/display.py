"""An answer as it comes: its text on standard output, and its thought and its speed on standard error."""

import sys
from collections import Counter
from contextlib import closing

from forerun.api.streams import Stream
from forerun.chat.events import Output
from forerun.cli.terminal import has_styles, note, visible
from forerun.core.request import named_drafters
from forerun.core.tree import Source
from forerun.errors import ForerunError

_COLOURS = {source.name.lower(): colour for source, colour in zip(Source, (39, 32, 36, 35, 33, 34, 31), strict=True)}
_DIM = 2


def _styled(text: str, style: int) -> str:
    return f"\x1b[{style}m{text}\x1b[0m"


def _aside(text: str) -> None:
    print(
        _styled(visible(text), _DIM) if has_styles(sys.stderr) else visible(text), end="", file=sys.stderr, flush=True
    )


class Display:
    """For one answer. `text` and `thought` hold what it has shown so far."""

    def __init__(self, *, explain: bool = False) -> None:
        self.text = self.thought = ""
        self._explain, self._sources = explain, Counter[str]()

    def show(self, stream: Stream) -> Output:
        stream.on_thought = self._think
        try:
            with closing(stream):
                for piece in stream:
                    if self.thought and not self.text:
                        _aside("\n\n")
                    self.text += piece
                    self._sources[stream.source] += 1
                    self._write(piece, stream.source)
        except (KeyboardInterrupt, ForerunError):
            self._end()
            raise
        self._end()
        assert stream.output
        self._report(stream.output)
        return stream.output

    def _think(self, piece: str) -> None:
        self.thought += piece
        _aside(piece)

    def _write(self, piece: str, source: str) -> None:
        shown = visible(piece) if sys.stdout.isatty() else piece
        print(_styled(shown, _COLOURS[source]) if self._explain else shown, end="", flush=True)

    def _end(self) -> None:
        print(flush=True)

    def _report(self, output: Output) -> None:
        stats = output.stats
        if self._explain:
            counts = (_styled(f"{source}: {self._sources[source]}", colour) for source, colour in _COLOURS.items())
            print("  ".join(counts), file=sys.stderr)
        _aside(
            f"{len(output.token_ids)} tokens, {stats.tokens_per_second:.1f} tokens/s, "
            f"{stats.tokens_per_step:.2f} tokens/step; "
            f"prompt of {stats.prompt_tokens} tokens in {stats.prefill_seconds:.2f} s{named_drafters(stats)}"
            + ("; cut off at --max-tokens or the end of the context" if output.finish_reason == "length" else "")
        )
        note("")
