"""Knows whether a second thread has made a compiled call, a compile or a strict export.

Until then, the patches that alter torch's logic stay dormant. That other threads exist doesn't count.
"""

from __future__ import annotations

import sys
import threading
import weakref
from collections.abc import Callable

from torchfix_fx.editing import AroundHook, context
from torchfix_fx.isolation import blocks, lock_order, threads
from torchfix_fx.isolation.locks import Lock
from torchfix_fx.native import ThreadLocal, mutex, thread_id

more_than_one = False
on_second_thread: list[Callable[[], object]] = []
# Held while something relies on no thread beginning a compiled call.
new_call_lock = Lock(lock_order.NEW_CALLS)
dynamo_lock = Lock(lock_order.DYNAMO)  # Compiles and resets share it, and a strict export has it to itself.
COMPILES = "under torch's lock"  # What those who share it say.
_anyone_entered = False


class _Presence:
    """Lives in its thread's locals, and so ends with the thread."""


_own = ThreadLocal()
_present: weakref.WeakValueDictionary[int, _Presence] = weakref.WeakValueDictionary()


def enter() -> bool:
    """Count this thread. Returns False if it only works for another, and so doesn't count yet."""
    global _anyone_entered
    if hasattr(_own, "presence"):
        return True
    if _is_device_thread():
        return False
    with new_call_lock.hold():
        if _anyone_entered:
            expect_a_second()
        _anyone_entered = True
        with mutex:
            _own.presence = _present[thread_id()] = _Presence()
    return True


def expect_a_second() -> None:
    """Wake the dormant patches. A second thread has entered, or this one is about to start it."""
    global more_than_one
    if more_than_one:
        return
    with new_call_lock.hold():
        if not more_than_one:
            more_than_one = True
            for action in on_second_thread:
                action()


def others() -> list[int]:
    """The other threads that have entered, and are still alive."""
    with mutex:
        return [thread for thread in _present if thread != thread_id()]


def is_compiling_here() -> bool:
    """Whether this thread is in a compile, or in strict export's run of Dynamo."""
    return threads.compile_lock()._is_owned() or blocks.own(dynamo_lock) is not None


@context
def no_newcomers() -> AroundHook:
    """Count this thread, and keep `more_than_one` as it is for the block."""
    enter()
    with new_call_lock.hold():
        yield


def _is_device_thread() -> bool:
    """Autograd's own threads work for the thread that called backward(), which waits meanwhile."""
    if sys.modules["torch"]._C._current_graph_task_id() == -1:
        return False
    started_by_python = (
        each for each in threading.enumerate() if not isinstance(each, threading._DummyThread)
    )
    return all(each.ident != thread_id() for each in started_by_python)
