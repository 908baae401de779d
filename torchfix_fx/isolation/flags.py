"""Per-thread flags that every compiled call reads, and that are seldom raised.

A thread-local is slower to read than a global, so it is read only while some thread has the flag raised.
"""

from __future__ import annotations

from functools import partial
from types import ModuleType

from torchfix_fx.editing.edits import Edits
from torchfix_fx.hook import ThreadLocal, thread_id
from torchfix_fx.isolation import forks


def per_thread(edits: Edits, module: ModuleType, *names: str) -> None:
    """Like `edits.per_thread(module, name=bool)`."""
    lock, raised_by = forks.new_lock(), {name: set[int]() for name in names}
    own = type("Own", (ThreadLocal,), dict.fromkeys(names, False))()

    class Flags:
        def __setattr__(self, name: str, value: object) -> None:
            with lock:
                if value is False:
                    raised_by[name].discard(thread_id())
                else:
                    raised_by[name].add(thread_id())
                setattr(own, name, value)
                if raised_by[name]:
                    setattr(Flags, name, property(partial(getattr, own, name)))  # It runs no Python.
                elif name in vars(Flags):
                    delattr(Flags, name)

    holder = Flags()
    for name in names:
        object.__setattr__(holder, name, False)
    edits.move(module, holder, *names)
