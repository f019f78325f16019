"""A lock that threads get in turn."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager


class Turns:
    """Re-entrant. With a plain lock, a thread that steps in a loop would take it back before another woke."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._next_in_line = threading.RLock()
        self._holder: int | None = None

    @property
    def free(self) -> bool:
        return self._holder is None

    def take(self) -> bool:
        """Waits for the lock, and tells whether this thread did not hold it already."""
        if self._holder == threading.get_ident():
            return False
        with self._next_in_line:
            self._lock.acquire()
        self._holder = threading.get_ident()
        return True

    @contextmanager
    def turn(self) -> Iterator[None]:
        taken = self.take()
        try:
            yield
        finally:
            if taken:
                self._holder = None
                self._lock.release()
