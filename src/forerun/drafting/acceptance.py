"""Notices a published drafter that is nearly always wrong. That costs only speed, so nothing else would show it."""

import logging
from weakref import WeakKeyDictionary

from forerun.core.request import Request

_JUDGED_AFTER = 24  # guesses
# Published drafters' first choice is right in over half of the steps. So few in a whole ranking cannot be bad luck.
_LEAST_SHARE = 0.25


class AcceptanceWatch:
    def __init__(self, drafter: str) -> None:
        self._drafter, self._guesses, self._right = drafter, 0, 0
        self._open = WeakKeyDictionary[Request, tuple[int, list[int]]]()  # a position, and the tokens ranked for it
        self._has_warned = False

    def guess(self, request: Request, ranked: list[int]) -> None:
        """Takes the ranking after the request's last token, and judges the one before."""
        if self._has_warned or request.sampler.constraint or request.sampler.options.temperature > 1:
            return
        position, earlier = self._open.get(request, (len(request.tokens), []))
        self._open[request] = len(request.tokens), ranked
        if position < len(request.tokens):
            self._guesses, self._right = self._guesses + 1, self._right + (request.tokens[position] in earlier)
        if self._guesses >= _JUDGED_AFTER and self._right < _LEAST_SHARE * self._guesses:
            self._has_warned = True
            # Not a warning, which a filter could turn into an error that ends the answer.
            logging.getLogger("forerun").warning(
                f"the drafter {self._drafter!a} ranked the right token in only {self._right} of {self._guesses} steps, "
                "far fewer than its kind should. It may be for another model or fine-tune. "
                "The answers are not affected, and it runs only while it pays"
            )
