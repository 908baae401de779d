"""Lets threads share a context manager that saves a per-thread setting on itself. A decorator is such an object.

    thread A: enter (saves a)                    exit (restores b, and then we restore a)
    thread B:                  enter (saves b)

Guarantees: torch's own methods run unchanged, and a thread that is alone gets what they restore.
Assumes: the setting is the thread's own, so nobody sees the wrong value in between.
Locks: none.
"""

import weakref
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

from torchfix_fx.native import ThreadLocal


class OwnSetting(ThreadLocal):
    """`read` and `write` take a manager. Unless its class `keeps_a_stack`, it restores what it saved last."""

    def __init__(
        self, read: Callable[[Any], object], write: Callable[[Any, Any], object], keeps_a_stack: bool = False
    ) -> None:
        self.read, self.write, self.keeps_a_stack = read, write, keeps_a_stack
        # By the manager's id. A WeakKeyDictionary runs Python, which Dynamo would look at inside a compiled call.
        self.saved = dict[int, tuple[list[object], object]]()

    def save(self, manager: object) -> None:
        """Call it before the manager is entered."""
        if id(manager) not in self.saved:
            self.saved[id(manager)] = ([], weakref.ref(manager, partial(self.saved.pop, id(manager))))
        values, _ = self.saved[id(manager)]
        if not self.keeps_a_stack:
            values.clear()
        values.append(self.read(manager))

    def restore(self, manager: object) -> None:
        """Call it after the manager's exit. It does nothing on a thread that has not entered it."""
        values, _ = self.saved.get(id(manager), ([], None))
        if values:
            value = values.pop() if self.keeps_a_stack else values[-1]
            if self.read(manager) != value:
                self.write(manager, value)


class OwnFlagStack(ThreadLocal):
    """Takes the place of a deque on which a manager saves a per-thread flag. It is pickled as a deque."""

    def __init__(self) -> None:
        self.saved: deque[bool] = deque()

    def append(self, flag: bool) -> None:
        self.saved.append(flag)

    def pop(self) -> bool:
        """A thread that ends another's block has saved nothing."""
        return self.saved.pop() if self.saved else False

    def __len__(self) -> int:
        return len(self.saved)

    def __deepcopy__(self, memo: object) -> "OwnFlagStack":
        own = OwnFlagStack()
        own.saved.extend(self.saved)
        return own

    def __reduce__(self) -> Any:
        return deque, (list(self.saved),)
