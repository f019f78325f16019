"""The runner on a thread of its own. Callers only wait for it, so an interrupt in one of them harms no other."""

import atexit
import os
import sys
import threading
import weakref
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from functools import partial
from queue import Empty, SimpleQueue
from typing import TypeVar

from forerun.errors import ForerunError
from forerun.runtime.job import Job
from forerun.runtime.runner import Runner, Sink
from forerun.runtime.tenants import SAVE_SECONDS

_Arrival = TypeVar("_Arrival")
_WAKE_SECONDS = 0.1 if sys.platform == "win32" else None  # there, Ctrl-C does not end a wait


class EngineStoppedError(ForerunError):
    pass


class ThreadedRunner(Runner):
    _stopped: EngineStoppedError | None = None
    _paused_by: int | None = None

    @property
    def alive(self) -> bool:
        return not self._stopped

    def submit(self, jobs: Sequence[Job], sink: Sink) -> None:
        super().submit(jobs, sink)
        if self._stopped:  # checked afterwards, as the thread may stop at any moment
            self._abort_submitted()

    def close(self) -> None:
        """Ends the thread, and the jobs that are left."""
        self._stopped = self._stopped or EngineStoppedError("the engine has been closed")
        if threading.get_ident() != self._paused_by:
            self._wake.put(None)
            if threading.current_thread() is not self._thread:  # the garbage collector may call this there
                self._thread.join()  # or it could be freeing the model while Python shuts down, which aborts
        super().close()

    def pause(self) -> None:
        """Waits until no step and no save is under way, and keeps it so."""
        with self._turnstile:
            self._stepping.acquire()
        if self._tenants:
            self._tenants.disk_lock.acquire()
        if self._disk:
            self._disk.writer.disk_lock.acquire()
        self._paused_by = threading.get_ident()

    def resume(self) -> None:
        if self._paused_by == threading.get_ident():
            self._paused_by = None
            if self._disk:
                self._disk.writer.disk_lock.release()
            if self._tenants:
                self._tenants.disk_lock.release()
            self._stepping.release()

    def restart_in_child(self) -> None:
        if self._paused_by != threading.get_ident() or self._thread.ident == threading.get_ident():
            self._stopped = EngineStoppedError("this process was forked in the middle of a step; load the model again")
        if self._tenants:
            self._tenants.start()
        if self._recorder:
            self._recorder.start()
        if self._disk:
            self._disk.start()
        self._wake = SimpleQueue()
        forked = ForerunError("the process was forked during this answer, which goes on in the parent")
        inherited = [*self._live, *(job.request for jobs, _ in self._submitted for job in jobs)]
        self._post(partial(self._end, inherited, forked))
        self._start()

    def _start(self) -> None:
        # With one lock, the thread would take it back after each step before another could wake.
        self._stepping, self._turnstile = threading.RLock(), threading.RLock()
        self._paused_by = None
        self._thread = threading.Thread(target=self._run, name="engine", daemon=True)
        self._thread.start()
        _RUNNERS.add(self)

    def _run(self) -> None:
        try:
            while not self._stopped:
                with self.turns.taken_by(self) if self.turns and self.busy else nullcontext():
                    self._step_unless_paused()
                if not (self.busy or self._stopped):
                    self._leave_turns()
                    self._await_message(SAVE_SECONDS / 2)
        except BaseException as error:
            self._stopped = EngineStoppedError(f"the engine has stopped after an error ({type(error).__name__})")
            raise
        finally:
            self._submitted += [([job], sink) for job, sink in self._live.values()]
            self._live = {}
            self._abort_submitted()
            self._leave_turns()

    def _step_unless_paused(self) -> None:
        with self._turnstile:
            self._stepping.acquire()
        try:
            if self._tenants:
                self._tenants.follow_if_due()
            self.step()
            if self._tenants and not self._live:
                self._tenants.save_if_due()
        finally:
            self._stepping.release()

    def _leave_turns(self) -> None:
        if self.turns:
            self.turns.leave(self)

    def _abort_submitted(self) -> None:
        assert self._stopped
        with suppress(IndexError):
            while True:
                self._abort(*self._submitted.popleft(), self._stopped)

    def next_event(self, arrived: SimpleQueue[_Arrival]) -> _Arrival:
        # After the pause at exit, another exit handler may still want an answer.
        if self._paused_by == threading.get_ident():
            return super().next_event(arrived)
        while True:
            with suppress(Empty):
                return arrived.get(timeout=_WAKE_SECONDS)


_RUNNERS = weakref.WeakSet[ThreadedRunner]()


def _for_all(method: Callable[[ThreadedRunner], None]) -> None:
    for runner in list(_RUNNERS):
        method(runner)


if sys.platform != "win32":
    os.register_at_fork(
        before=partial(_for_all, ThreadedRunner.pause),
        after_in_parent=partial(_for_all, ThreadedRunner.resume),
        after_in_child=partial(_for_all, ThreadedRunner.restart_in_child),
    )
atexit.register(_for_all, ThreadedRunner.save)
# This one runs first. Python aborts if it shuts down while a daemon thread is inside a pass.
atexit.register(_for_all, ThreadedRunner.pause)
