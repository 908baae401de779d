"""Keeps this process's report on disk as the program runs, so that it survives any end.

All writing is done on one thread, which `threading` doesn't list. So none happens inside a trace or a compiled call.

Guarantees: a change is on disk within about TICK_SECONDS. A thread that asks for `now` waits for that, up to a limit.
Locks: it takes the mutex to read the journal, so a thread that holds the mutex doesn't wait.
"""

from __future__ import annotations

import atexit
import os
import sys
import time
from collections import deque
from collections.abc import Callable
from typing import Any, NoReturn

from torchfix_fx import events
from torchfix_fx.editing import faults
from torchfix_fx.isolation import forks
from torchfix_fx.native import allocate_lock, mutex, thread_id
from torchfix_fx.recording import journal, own_threads

TICK_SECONDS = 0.25
WAIT_SECONDS, WAIT_AT_EXIT_SECONDS = 1.0, 30.0
# Each saves a report, or returns TRY_AGAIN. It is told whether the process is ending.
Output = Callable[[dict[str, Any], bool], object]
TRY_AGAIN = object()
_outputs: list[Output] = []


class _Saver:
    def __init__(self, is_forked: bool) -> None:
        self.bell, self.waiters, self.pid = allocate_lock(), deque[Any](), os.getpid()
        # A daemon now closes all descriptors, and would be given the number of our file for its own.
        if is_forked:
            self.bell.acquire()
        self.is_ending = self.is_behind = False
        self.saved: object = None
        self.thread = own_threads.start(self._run)

    def save_and_wait(self, seconds: float) -> None:
        can_run = self.pid == os.getpid() and not sys.is_finalizing()
        if not can_run or mutex._is_owned() or thread_id() == self.thread:
            return
        done = allocate_lock()
        done.acquire()
        self.waiters.append(done)
        try:  # noqa: SIM105  A warm call may come here, and suppress() would add frames for Dynamo to look at.
            self.bell.release()
        except RuntimeError:
            pass
        # A slow disk holds up one thread, once.
        self.is_behind = not faults.for_the_program(done.acquire, timeout=seconds)

    def _run(self) -> None:
        while True:
            self.bell.acquire(timeout=TICK_SECONDS)
            waiters = [self.waiters.popleft() for _ in range(len(self.waiters))]
            with faults.Contained(events.WATCHING):
                self._save()
            for waiter in waiters:
                waiter.release()

    def _save(self) -> None:
        # The second shows in the length of work that is in flight.
        state = (journal.state(), self.is_ending, journal.has_unfinished() and int(time.time()))
        if state != self.saved:
            self.saved, report = state, journal.report()
            for output in _outputs:
                with faults.Contained(events.WATCHING):
                    if output(report, state[1]) is TRY_AGAIN:
                        self.saved = None


_saver: _Saver | None = None


def now() -> None:
    if _saver is not None and not _saver.is_behind:
        _saver.save_and_wait(WAIT_SECONDS)


def add(output: Output) -> None:
    _outputs.append(output)
    if _saver is None:
        _start(is_forked=False)
        forks.after_fork.append(_start)
        journal.on_news.append(now)
        atexit.register(_finish)
        _finish_before_os_exit()


def _start(is_forked: bool = True) -> None:
    global _saver
    _saver = _Saver(is_forked)


def _finish() -> None:
    if _saver is not None:
        _saver.is_ending = True
        _saver.save_and_wait(WAIT_AT_EXIT_SECONDS)


def _finish_before_os_exit() -> None:
    stock_exit = os._exit

    def exit_now(status: int) -> NoReturn:
        try:
            _finish()
        finally:
            stock_exit(status)

    # It is pickled by name, as when it is the target of a spawned process.
    exit_now.__module__, exit_now.__qualname__ = "os", "_exit"
    os._exit = exit_now
