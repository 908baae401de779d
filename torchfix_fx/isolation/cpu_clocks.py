"""Tells whether any other thread has run since some moment."""

import os
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from types import FunctionType, MethodType


class Clocks:
    """The CPU time of the other threads, leaving out Inductor's helpers and ours."""

    def __init__(self) -> None:
        self.times = {thread: _cpu_time(thread) for thread in _other_threads()}

    def moved(self) -> list[threading.Thread]:
        """The threads that have run since."""
        return [
            thread for thread, before in self.times.items() if before is None or _cpu_time(thread) != before
        ]


def time_of(ident: int) -> int | None:
    return next((_cpu_time(thread) for thread in threading.enumerate() if thread.ident == ident), None)


def rest_test(ident: int) -> Callable[[], bool]:
    """A test of whether a thread is known not to have run since now."""
    thread = next((each for each in threading.enumerate() if each.ident == ident), None)
    before = thread and _cpu_time(thread)
    return lambda: thread is not None and before is not None and _cpu_time(thread) == before


def _other_threads() -> list[threading.Thread]:
    left_out = {threading.current_thread(), *_inductors_pool()}
    return [
        thread
        for thread in threading.enumerate()
        if thread not in left_out
        and not isinstance(thread, threading._DummyThread)
        and not thread.name.startswith("torchfix-fx")
        and not _home_of_target(thread).startswith("torch._inductor")
    ]


def _inductors_pool() -> list[threading.Thread]:
    with suppress(AttributeError, KeyError):  # Inductor isn't imported, or something has wrapped its pool.
        pool = sys.modules["torch._inductor.async_compile"].AsyncCompile.pool
        if pool.cache_info().currsize:
            return list(pool()._threads)
    return []


def _home_of_target(thread: threading.Thread) -> str:
    """A target can be any object, so only functions and their methods are asked."""
    target = vars(thread).get("_target")
    function = target.__func__ if type(target) is MethodType else target
    return str(function.__module__) if type(function) is FunctionType else ""


def _cpu_time(thread: threading.Thread) -> int | None:
    """None if it can't be known, or the thread has ended."""
    # After a fork, Python may still report the parent's id for the main thread.
    native_id = os.getpid() if thread is threading.main_thread() else thread.native_id
    try:
        return (
            time.clock_gettime_ns(_linux_clock_of(native_id))
            if native_id and sys.platform == "linux"
            else None
        )
    except OSError:
        return None


def _linux_clock_of(native_id: int) -> int:
    """The kernel's id for a thread's CPU clock. pthread_getcpuclockid can crash on a thread that has ended."""
    per_thread, scheduler_time = 0b100, 0b010
    return (~native_id << 3) | per_thread | scheduler_time
