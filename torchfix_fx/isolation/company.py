"""Knows whether a second thread has made a compiled call, a compile or a strict export.

Until then, the patches that alter torch's logic stay dormant. That other threads exist doesn't count.
"""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from torchfix_fx.hook import ThreadLocal, thread_id
from torchfix_fx.isolation import waits

awake = False
on_wake: list[Callable[[], object]] = []
_anyone_entered = False
_door = waits.Lock()


class _Thread(ThreadLocal):
    entered = False


_thread = _Thread()


def enter() -> bool:
    """Count this thread. Returns False if it only stands in for another, and so doesn't count yet."""
    global awake, _anyone_entered
    if _thread.entered or awake:
        return True
    if _is_device_thread():
        return False
    with waits.turn(_door, "a reset of Dynamo"):
        if _anyone_entered and not awake:
            awake = True
            for action in on_wake:
                action()
        _anyone_entered = _thread.entered = True
    return True


@contextmanager
def while_alone() -> Iterator[bool]:
    """Tell whether this is the only thread so far, and keep it so for the block."""
    enter()
    with waits.turn(_door, "a reset of Dynamo"):
        yield not awake


def _is_device_thread() -> bool:
    """Autograd's own threads work for the thread that called backward(), which waits meanwhile."""
    if sys.modules["torch"]._C._current_graph_task_id() == -1:
        return False
    started_by_python = (
        each for each in threading.enumerate() if not isinstance(each, threading._DummyThread)
    )
    return all(each.ident != thread_id() for each in started_by_python)
