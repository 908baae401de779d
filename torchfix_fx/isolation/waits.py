"""The one way in which this package waits for another thread: only while that thread gets on.

One that doesn't may be waiting for us. Then the waiter logs a warning, and goes on as on stock torch.
"""

from __future__ import annotations

import re
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

from torchfix_fx import events
from torchfix_fx.hook import thread_id
from torchfix_fx.isolation import forks, frames, threads
from torchfix_fx.log import warn_once

PATIENCE_SECONDS = 8.0  # With a thread that stands still.
OWN_CODE_SECONDS = 30.0  # With one that only moves outside torch, as it also would if it polled for us.
CAP_SECONDS = 600.0  # With any.
POLL_SECONDS = 0.05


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
def turn(
    lock: Lock, purpose: str, needless: Callable[[], bool] | None = None, **options: Any
) -> Iterator[None]:
    """Hold the lock for the block, unless the wait for it gives up or becomes needless."""
    if lock.raw._is_owned():
        yield
        return

    def attempt(seconds: float) -> bool:
        return bool(needless and needless()) or lock.raw.acquire(timeout=seconds)

    # An interrupt can land between any two steps, so the lock itself is asked whether it was taken.
    try:
        try:
            if not lock.raw.acquire(blocking=False):
                wait(attempt, lock.holder, purpose, **options)
            if lock.raw._is_owned():
                lock.last_holder = thread_id()
            yield
        finally:
            _release(lock)
    finally:
        _release(lock)


def _release(lock: Lock) -> None:
    if lock.raw._is_owned():
        lock.raw.release()


def wait(
    attempt: Callable[[float], bool], holder: Callable[[], int], purpose: str, insist: bool = False
) -> None:
    """Call `attempt(seconds)` until it succeeds. With `insist`, a stuck holder is named, and only the cap holds."""
    if attempt(0):
        return
    progress, gave_up = _Progress(), False
    events.emit("wait-began", holder=holder(), purpose=purpose)
    try:
        while not attempt(POLL_SECONDS):
            if progress.is_stuck(holder()):
                gave_up = not insist or progress.is_capped()
                verb = "stopped waiting" if gave_up else "still waiting"
                warn_once(
                    f"{verb} for another thread, {frames.name_of(holder())}, which is stuck in {purpose}."
                )
                if gave_up:
                    return
    finally:
        events.emit("wait-ended", gave_up=gave_up)


class _Progress:
    def __init__(self) -> None:
        self.began = self.moved = self.moved_in_torch = time.monotonic()
        self.position: object = None
        self.position_in_torch: object = None

    def is_capped(self) -> bool:
        return time.monotonic() - self.began > CAP_SECONDS

    def is_stuck(self, thread: int) -> bool:
        stack, now = _stack_of_worker(thread), time.monotonic()
        position = [(frame.f_code, frame.f_lasti) for frame in stack]
        if position != self.position:
            self.position, self.moved = position, now
        if (in_torch := position_in_torch(stack)) != self.position_in_torch:
            self.position_in_torch, self.moved, self.moved_in_torch = in_torch, now, now
        still, outside = now - self.moved, now - self.moved_in_torch
        return still > PATIENCE_SECONDS or outside > OWN_CODE_SECONDS or self.is_capped()


def _stack_of_worker(thread: int) -> list[FrameType]:
    """A thread that is queued behind a compile gets on as that compile does."""
    stacks = frames.stacks()
    stack = stacks.get(thread, [])
    queued = stack and "compile_lock" in stack[0].f_code.co_names
    return stacks.get(CompileLock().holder(), stack) if queued else stack


def position_in_torch(stack: list[FrameType]) -> object:
    """A value that changes as the thread gets on in torch's code."""
    for depth, frame in enumerate(stack):
        if frames.package_of(frame) == "torch":
            in_library = all(frames.package_of(inner) in sys.stdlib_module_names for inner in stack[:depth])
            if depth and in_library and frames.module_of(frame).startswith("torch._inductor."):
                return object()  # Inductor is waiting for a C++ or Triton compiler.
            return id(frame), frame.f_code, frame.f_lasti
    return None
