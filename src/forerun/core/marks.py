"""Where to keep a fork of a cache that cannot be wound back, so that a later prompt can resume from there."""

from forerun.core.prefixes import LEAST_TOKENS
from forerun.core.request import Request

_NEAR_THE_END = 32  # tokens; a chat template's opening of the answer is shorter


def marks_of(request: Request, start: int, parting: int) -> list[int]:
    """The lengths, past `start`, at which later prompts are likely to part from this one.

    They are the end of its first message, which holds the system prompt and the tools; the end of its last, since a
    template may rewrite the answer that follows; and `parting`, where it has itself parted from an earlier prompt.
    """
    prompt = request.tokens[: request.prompt_length]
    ends = [at for at, token in enumerate(prompt) if token in request.stop_ids]
    last = ends[-1] if ends and ends[-1] >= len(prompt) - _NEAR_THE_END else len(prompt) - LEAST_TOKENS
    marks = [last]
    for earlier in sorted({*ends[:1], parting}, reverse=True):
        if earlier <= marks[0] - LEAST_TOKENS:
            marks.insert(0, earlier)
    return [mark for mark in marks if mark >= start + LEAST_TOKENS]
