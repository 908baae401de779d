"""Tells who holds what and who waits for whom: at a stall, and on SIGUSR1."""

from __future__ import annotations

import ctypes
import faulthandler
import os
import signal
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from torchfix_fx import events
from torchfix_fx.editing import faults
from torchfix_fx.isolation import forks, frames, progress, threads
from torchfix_fx.native import allocate_lock, start_thread
from torchfix_fx.recording import activities, places, process
from torchfix_fx.recording.activities import Activity, Wait
from torchfix_fx.recording.journal import printable

MAY_STALL = ("compile", "backward-compile", "wait")
_read = os.read  # gevent may replace it later.


def show(text: str) -> None:
    with suppress(OSError):  # The program may have closed its streams.
        os.write(2, f"{text}\n".encode(errors="backslashreplace"))


def describe(reason: str) -> str:
    holder = threads.compile_lock_holder()
    lines = [
        f"torchfix-fx: {reason}, in {process.label(os.getpid(), process.rank())}",
        f"Dynamo's compile lock is {f'held by {frames.name_of(holder)}' if holder else 'free'}",
    ]
    for thread, stack in frames.stacks().items():
        if frames.module_of(stack[-1]).startswith(("torchfix_fx.recording", "torchfix_fx.editing")):
            continue
        doing = "; ".join(map(_doing, activities.of(thread)))
        lines.append(f"{frames.name_of(thread)} {doing or 'is not tracing, compiling or waiting for either'}")
        lines += [f"    {line}" for line in places.lines_of(stack)]
    return "\n".join(map(printable, lines))


def _doing(activity: Activity) -> str:
    return activity.so_far() + (f", at {activity.place}" if activity.place else "")


def _in_the_background(function: Callable[..., None], *arguments: object) -> None:
    start_thread(faults.with_fallback(events.WATCHING, function, faults.nothing), arguments)


def describe_stalls(seconds: float) -> None:
    _in_the_background(_watch_for_stalls, seconds)
    forks.after_fork.append(lambda: _in_the_background(_watch_for_stalls, seconds))


def _watch_for_stalls(seconds: float) -> None:
    """Describe each stall once."""
    seen: dict[Activity, tuple[object, float]] = {}  # Where each was last seen, and since when.
    shown: set[Activity] = set()
    never_free = allocate_lock()
    while True:
        never_free.acquire(timeout=min(seconds / 4, 1.0))  # Unlike sleep, gevent leaves this alone.
        now, earlier, seen = time.monotonic(), seen, {}
        for activity in activities.everything():
            if activity.kind in MAY_STALL:
                _, stack = progress.worker_for(
                    activity.holder if isinstance(activity, Wait) else activity.thread
                )
                position = (progress.position_in_torch(stack), places.lines_of(stack))
                has_moved = activity not in earlier or earlier[activity][0] != position
                seen[activity] = (position, now) if has_moved else earlier[activity]
        stalled = {activity for activity, (_, since) in seen.items() if now - since >= seconds}
        if stalled - shown:
            show(describe(f"no progress for {seconds:g} s"))
        shown = stalled


def describe_on_sigusr1() -> None:
    """If it has no handler. faulthandler's is in C: `signal.getsignal` doesn't show it, and the program's replaces it.

    It writes to a pipe, which wakes a thread of ours, also while the main thread waits in C++.
    """
    handler_of: Any = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int)(("PyOS_getsig", ctypes.pythonapi))
    if not hasattr(signal, "SIGUSR1") or handler_of(signal.SIGUSR1) is not None:
        return
    pipe = _Pipe()
    faulthandler.register(signal.SIGUSR1, pipe.write_end, all_threads=False)
    forks.after_fork.append(pipe.renew)


class _Pipe:
    def __init__(self) -> None:
        self._listen(*os.pipe())

    def _listen(self, read_end: int, write_end: int) -> None:
        self.read_end, self.write_end, self.identity = read_end, write_end, os.fstat(read_end)
        os.set_blocking(write_end, False)
        _in_the_background(self._answer)

    def _is_open(self) -> bool:
        """A daemon closes all descriptors, and their numbers then serve for its own files."""
        with suppress(OSError):
            ends = (self.read_end, self.write_end)
            return all(os.path.samestat(os.fstat(end), self.identity) for end in ends)
        return False

    def _answer(self) -> None:
        while self._is_open():
            if b"Stack (" in _read(self.read_end, 2**16):  # The stack comes in pieces, and this is the first.
                show(describe("SIGUSR1"))

    def renew(self) -> None:
        """A forked child needs a pipe of its own, under the number that faulthandler knows."""
        if self._is_open():
            os.close(self.read_end)
            read_end, write_end = os.pipe()
            os.dup2(write_end, self.write_end, inheritable=False)
            os.close(write_end)
            self._listen(read_end, self.write_end)
