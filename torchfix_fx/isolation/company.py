"""Knows whether a second thread has made a compiled call, a compile or a strict export.

Until then, the patches that alter torch's logic stay dormant. That other threads exist doesn't count.
"""

from __future__ import annotations

import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from torchfix_fx.hook import ThreadLocal, thread_id
from torchfix_fx.isolation import forks, waits

awake = False
on_wake: list[Callable[[], object]] = []
door = waits.Lock()  # Held while something relies on no thread beginning a compiled call.
_anyone_entered = False


class _Pass:
    """Lives in its thread's locals, and so ends with the thread."""


_own = ThreadLocal()
_passes_lock = forks.new_lock()
_passes: weakref.WeakValueDictionary[int, _Pass] = weakref.WeakValueDictionary()


def enter() -> bool:
    """Count this thread. Returns False if it only stands in for another, and so doesn't count yet."""
    global awake, _anyone_entered
    if hasattr(_own, "entry_pass"):
        return True
    if _is_device_thread():
        return False
    with waits.turn(door, "a reset of Dynamo"):
        if _anyone_entered and not awake:
            awake = True
            for action in on_wake:
                action()
        _anyone_entered = True
    with _passes_lock:
        _own.entry_pass = _passes[thread_id()] = _Pass()
    return True


def others() -> list[int]:
    """The other threads that have entered, and are still alive."""
    with _passes_lock:
        return [thread for thread in _passes if thread != thread_id()]


@contextmanager
def while_alone() -> Iterator[bool]:
    """Tell whether this is the only thread so far, and keep it so for the block."""
    enter()
    with waits.turn(door, "a reset of Dynamo"):
        yield not awake


def _is_device_thread() -> bool:
    """Autograd's own threads work for the thread that called backward(), which waits meanwhile."""
    if sys.modules["torch"]._C._current_graph_task_id() == -1:
        return False
    started_by_python = (
        each for each in threading.enumerate() if not isinstance(each, threading._DummyThread)
    )
    return all(each.ident != thread_id() for each in started_by_python)
