"""Judges whether a thread that others wait for is making progress. One that isn't may be waiting for them.

This reads stacks and clocks, and so it only decides when a wait gives up, and what a message says.
"""

import sys
import time
from collections.abc import Callable

from torchfix_fx.isolation import cpu_clocks, forks, frames, threads
from torchfix_fx.native import thread_id

PATIENCE_SECONDS = 8.0  # With a thread that stands still.
OWN_CODE_SECONDS = 30.0  # With one that only moves outside torch, as it also would if it polled for us.
CAP_SECONDS = 600.0  # With any.
PARENT_SECONDS = 2.0  # With a helper's parent that does nothing in torch.
LOOK_SECONDS = 0.1
_WAITS_FOR_A_HELPER = {
    ("threading", "join"),
    ("multiprocessing.pool", "get"),
    *(("concurrent.futures._base", name) for name in ("result", "exception", "wait", "as_completed")),
}

# For each thread that is waiting for a lock of ours, the threads that hold it.
waiting_for: dict[int, Callable[[], list[int]]] = {}
forks.after_fork.append(waiting_for.clear)


class Watch:
    """One waiter's view of one hold after another."""

    def __init__(self) -> None:
        self.hold: object = None

    def is_hopeless(self) -> bool:
        return self.is_deadlocked or time.monotonic() - self.began > CAP_SECONDS

    def is_stuck(self, hold: object, thread: int) -> bool:
        now = time.monotonic()
        if hold is not self.hold:
            self.hold, self.is_deadlocked = hold, False
            self.began = self.looked = self.moved = self.moved_in_torch = self.not_mine = now
            self.position = self.position_in_torch = hold
        if now < self.looked + LOOK_SECONDS:
            return False
        (worker, stack), self.looked = worker_for(thread), now
        if worker != thread_id():
            self.not_mine = now
        # A loop can be at the same instruction at every look, since Python switches threads at few places.
        position = (cpu_clocks.time_of(worker), [(frame.f_code, frame.f_lasti) for frame in stack])
        if position != self.position:
            self.position, self.moved = position, now
        if (in_torch := position_in_torch(stack)) != self.position_in_torch:
            self.position_in_torch, self.moved, self.moved_in_torch = in_torch, now, now
        self.is_deadlocked = now - self.not_mine > PATIENCE_SECONDS / 8  # A glimpse of a cycle isn't enough.
        still, outside = now - self.moved, now - self.moved_in_torch
        return still > PATIENCE_SECONDS or outside > OWN_CODE_SECONDS or self.is_hopeless()


def wait_while_parent_works(parent: int, is_over: Callable[[], bool]) -> None:
    """For a helper that would disturb its parent. It gives up as soon as the parent seems to be waiting for it."""
    position, began = None, time.monotonic()
    moved = began
    while not is_over() and time.monotonic() < min(moved + PARENT_SECONDS, began + CAP_SECONDS):
        stack = frames.stack_of(parent)
        if any((frames.module_of(frame), frame.f_code.co_name) in _WAITS_FOR_A_HELPER for frame in stack[:4]):
            return
        if (in_torch := position_in_torch(stack)) != position:
            position, moved = in_torch, time.monotonic()
        time.sleep(LOOK_SECONDS / 10)


def worker_for(thread: int) -> tuple[int, frames.Stack]:
    """The thread whose progress counts, and its stack. One that waits for a lock gets on as its holder does."""
    passed = set()
    while True:
        passed.add(thread)
        stack, holders = frames.stack_of(thread), waiting_for.get(thread, list)()
        if stack and "compile_lock" in stack[0].f_code.co_names:
            holders = [threads.compile_lock_holder() or thread]
        if thread == thread_id() or not holders or holders[-1] in passed:
            return thread, stack
        thread = holders[-1]


def position_in_torch(stack: frames.Stack) -> object:
    """A value that changes as the thread gets on in torch's code."""
    for depth, frame in enumerate(stack):
        if frames.package_of(frame) == "torch":
            in_library = all(frames.package_of(inner) in sys.stdlib_module_names for inner in stack[:depth])
            if depth and in_library and frames.module_of(frame).startswith("torch._inductor."):
                return object()  # Inductor is waiting for a C++ or Triton compiler.
            return frame.address, frame.f_code, frame.f_lasti
    return None
