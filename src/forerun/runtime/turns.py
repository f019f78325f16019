"""Engines that share one pool of threads."""

import threading
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from time import perf_counter


class Turns:
    """One steps at a time, so that none times another's pass as its own. Those that are busy get equal time."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._seconds: dict[Hashable, float] = {}  # that each busy engine has had
        self._is_taken = False

    @contextmanager
    def taken_by(self, engine: Hashable) -> Iterator[None]:
        seconds = self._seconds
        with self._changed:
            seconds.setdefault(engine, min(seconds.values(), default=0))
            self._changed.wait_for(lambda: not self._is_taken and seconds[engine] <= min(seconds.values()))
            self._is_taken = True
        start = perf_counter()
        try:
            yield
        finally:
            with self._changed:
                seconds[engine] += perf_counter() - start
                self._is_taken = False
                self._changed.notify_all()

    def leave(self, engine: Hashable) -> None:
        """Until then, the others wait for it whenever it is due."""
        with self._changed:
            self._seconds.pop(engine, None)
            self._changed.notify_all()
