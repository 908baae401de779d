"""The compiles that are pending, and the threads that do them, one at a time and oldest first.

A job begins once the call that asked for it has ended. That call is then not slowed down, and what it sets up on first
use is in place. Each job has a new thread, so no state of one caller's reaches the next compile.

Guarantees: a job leaves the backlog however it ends, and lets go of the call's arguments before anyone hears of that.
Locks: the mutex, for the list.
"""

from __future__ import annotations

import ctypes
import queue
import threading
import time
import weakref
from collections.abc import Callable
from contextlib import suppress

from torchfix_fx.isolation.threads import CompileThread
from torchfix_fx.native import mutex, start_thread
from torchfix_fx.patches.background.job import Cancelled, Job

MOST, MOST_OF_ONE_FUNCTION = 32, 8
LONGEST_CALL_SECONDS = 1.0  # A job doesn't wait longer than this for its call to end.
EXIT_SECONDS = 60
THREAD_NAME = "torchfix-fx background compile"
# Is given the job's function, and what the job raised or None.
Listener = Callable[[object, BaseException | None], None]


class Pending:
    def __init__(self, function: object, kind_of_call: object, job: Job, name: str, call: object) -> None:
        """`call` is an object that is freed when the call ends."""
        self.function, self.kind_of_call, self.name, self.began = function, kind_of_call, name, time.time()
        self.job: Job | None = job
        self.call_ended, self.done = queue.SimpleQueue[object](), threading.Event()
        self.call = weakref.ref(call, self.call_ended.put)
        self.thread: threading.Thread | None = None

    def cancel(self) -> None:
        if (job := self.job) is not None:
            job.is_cancelled = True


class Backlog:
    def __init__(self, on_end: Listener) -> None:
        self.on_end, self.is_closed = on_end, False
        self.forget_all()

    def forget_all(self) -> None:
        """A forked child has neither the threads nor a use for their jobs."""
        self.pending: list[Pending] = []
        self.bell: queue.SimpleQueue[None] | None = None

    def has_room_for(self, function: object, kind_of_call: object) -> bool:
        pending = self.pending.copy()
        own = [each.kind_of_call for each in pending if each.function == function]
        is_full = len(pending) >= MOST or len(own) >= MOST_OF_ONE_FUNCTION
        return not (self.is_closed or is_full or kind_of_call in own)

    def add(self, new: Pending) -> None:
        with mutex:
            if self.bell is None:
                bell = queue.SimpleQueue[None]()
                # Unlike a Thread, this one inherits none of the caller's blocks, and starts without a wait.
                start_thread(self._work, (bell,))
                self.bell = bell
            if self.has_room_for(new.function, new.kind_of_call):
                self.bell.put(None)
                self.pending.append(new)

    def _work(self, bell: queue.SimpleQueue[None]) -> None:
        while True:
            bell.get()
            with mutex:
                oldest = self.pending[:1]
            while oldest:
                self._finish(oldest.pop())

    def _finish(self, pending: Pending) -> None:
        try:
            with suppress(queue.Empty):
                pending.call_ended.get(timeout=max(0, pending.began + LONGEST_CALL_SECONDS - time.time()))
            pending.thread = CompileThread(
                target=self._compile, args=[pending], name=THREAD_NAME, daemon=True
            )
            pending.thread.start()
            pending.thread.join()
        except RuntimeError as error:  # No more threads can be started.
            self.on_end(pending.function, error)
        finally:
            pending.job = None
            with mutex:
                self.pending.remove(pending)
            pending.done.set()

    def _compile(self, pending: Pending) -> None:
        assert pending.job is not None
        with suppress(Cancelled):
            try:
                if not pending.job.is_cancelled:
                    pending.job.run()
                    self.on_end(pending.function, None)
            except BaseException as error:
                if not pending.job.is_cancelled:
                    self.on_end(pending.function, error)
            finally:
                pending.job.let_go()

    def wait(self, seconds: float | None) -> bool:
        deadline = None if seconds is None else time.monotonic() + seconds
        while newest := self.pending[-1:]:
            if not newest[0].done.wait(deadline and max(0, deadline - time.monotonic())):
                return False
        return True

    def cancel_all(self) -> None:
        for each in self.pending.copy():
            each.cancel()

    def cancel_for(self, code: object) -> list[Job]:
        with mutex:
            jobs = [job for each in self.pending if (job := each.job) and job.code is code]
        for job in jobs:
            job.is_cancelled = True
        return jobs

    def close(self) -> None:
        """At exit. A thread that is still inside torch's C++ when Python ends aborts the process."""
        self.is_closed = True
        self.cancel_all()
        for _ in range(EXIT_SECONDS):
            for each in self.pending[:1]:
                if (thread := each.thread) and thread.ident and thread.is_alive():
                    interrupt = ctypes.pythonapi.PyThreadState_SetAsyncExc
                    interrupt(ctypes.c_ulong(thread.ident), ctypes.py_object(Cancelled))
            if self.wait(1):
                return
