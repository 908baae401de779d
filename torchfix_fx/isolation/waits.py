"""The one way in which this package waits for another thread: only while that thread gets on.

One that doesn't may be waiting for us. Then the waiter logs a warning, and goes on as on stock torch.
"""

from __future__ import annotations

import re
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from torchfix_fx import events
from torchfix_fx.editing.hooks import Steps
from torchfix_fx.hook import thread_id
from torchfix_fx.isolation import cpu_clocks, forks, frames, threads
from torchfix_fx.log import warn_once

PATIENCE_SECONDS = 8.0  # With a thread that stands still.
OWN_CODE_SECONDS = 30.0  # With one that only moves outside torch, as it also would if it polled for us.
CAP_SECONDS = 600.0  # With any.
POLL_SECONDS = 0.005
LOOK_SECONDS = 0.1  # Between looks at how the other thread is getting on.


class Lock:
    """A reentrant lock to take turns on."""

    def __init__(self) -> None:
        self.raw = forks.new_lock()
        self.last_holder = 0

    def holder(self) -> int:
        return self.last_holder


class CompileLock(Lock):
    def __init__(self) -> None:
        self.raw = threads.compile_lock()

    def holder(self) -> int:
        owner = re.search(r"owner=(\d+)", repr(self.raw))  # Only its repr tells.
        return int(owner[1]) if owner else 0


@contextmanager
def turn(lock: Lock, purpose: str, needless: Callable[[], bool] | None = None) -> Iterator[None]:
    """Hold the lock for the block, unless the wait for it gives up or becomes needless."""
    if lock.raw._is_owned():
        yield
        return

    def is_over() -> bool:
        return lock.raw._is_owned() or (needless is not None and needless())

    # An interrupt can land between any two steps, so the lock itself is asked whether it was taken.
    try:
        try:
            if not lock.raw.acquire(blocking=False):
                wait(is_over, lock.holder, purpose, pause=partial(lock.raw.acquire, True))
            if lock.raw._is_owned():
                lock.last_holder = thread_id()
            yield
        finally:
            _release(lock)
    finally:
        _release(lock)


def taking_turns(purpose: str) -> Callable[[], Steps]:
    """A hook that lets one thread at a time into the functions that it surrounds."""
    lock = Lock()

    def take_turns() -> Steps:
        with turn(lock, purpose):
            yield

    return take_turns


def _release(lock: Lock) -> None:
    if lock.raw._is_owned():
        lock.raw.release()


def wait(
    is_over: Callable[[], bool],
    holder: Callable[[], int],
    purpose: str,
    pause: Callable[[float], object] = time.sleep,
    insist: bool = False,
) -> None:
    """Wait for the holder until `is_over()`. With `insist`, a stuck holder is only named, up to the cap."""
    if is_over():
        return
    progress, gave_up = _Progress(), False
    events.emit("wait-began", holder=holder(), purpose=purpose)
    try:
        while not gave_up and not is_over():
            pause(POLL_SECONDS)
            if progress.is_stuck(thread := holder()):
                gave_up = not insist or progress.is_capped()
                verb = "stopped waiting" if gave_up else "still waiting"
                warn_once(
                    f"{verb} for another thread, {frames.name_of(thread)!r}, which is stuck in {purpose}."
                )
    finally:
        events.emit("wait-ended", gave_up=gave_up)


class _Progress:
    def __init__(self) -> None:
        self.began = self.looked = self.moved = self.moved_in_torch = time.monotonic()
        self.position: object = None
        self.position_in_torch: object = None

    def is_capped(self) -> bool:
        return time.monotonic() - self.began > CAP_SECONDS

    def is_stuck(self, thread: int) -> bool:
        if (now := time.monotonic()) < self.looked + LOOK_SECONDS:
            return False
        (worker, stack), self.looked = worker_for(thread), now
        # A loop can be at the same instruction at every look, since Python switches threads at few places.
        position = (cpu_clocks.time_of(worker), [(frame.f_code, frame.f_lasti) for frame in stack])
        if position != self.position:
            self.position, self.moved = position, now
        if (in_torch := position_in_torch(stack)) != self.position_in_torch:
            self.position_in_torch, self.moved, self.moved_in_torch = in_torch, now, now
        still, outside = now - self.moved, now - self.moved_in_torch
        return still > PATIENCE_SECONDS or outside > OWN_CODE_SECONDS or self.is_capped()


def worker_for(thread: int) -> tuple[int, frames.Stack]:
    """The thread whose progress counts, and its stack. One that is queued behind a compile gets on as that does."""
    stacks, compiler = frames.stacks(), CompileLock().holder()
    stack = stacks.get(thread, frames.Stack())
    is_queued = stack and "compile_lock" in stack[0].f_code.co_names and compiler in stacks
    return (compiler, stacks[compiler]) if is_queued else (thread, stack)


def position_in_torch(stack: frames.Stack) -> object:
    """A value that changes as the thread gets on in torch's code."""
    for depth, frame in enumerate(stack):
        if frames.package_of(frame) == "torch":
            in_library = all(frames.package_of(inner) in sys.stdlib_module_names for inner in stack[:depth])
            if depth and in_library and frames.module_of(frame).startswith("torch._inductor."):
                return object()  # Inductor is waiting for a C++ or Triton compiler.
            return frame.address, frame.f_code, frame.f_lasti
    return None
