"""Repairs, in a forked child, what the threads that didn't come along were in the middle of."""

from __future__ import annotations

import os
import weakref
from collections.abc import Callable
from typing import Any

from torchfix_fx.editing import collector
from torchfix_fx.hook import RLock

# A list, because os.register_at_fork can't be undone.
after_fork: list[Callable[[], object]] = []
_locks: weakref.WeakSet[Any] = weakref.WeakSet([collector.lock])


def new_lock() -> Any:
    """An RLock that is free in a forked child if a lost thread was holding it."""
    lock = RLock()
    _locks.add(lock)
    return lock


def free_if_orphaned(lock: Any) -> None:
    if not lock._is_owned():
        lock._at_fork_reinit()


def _repair() -> None:
    for lock in list(_locks):
        free_if_orphaned(lock)
    for action in after_fork:
        action()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_repair)
