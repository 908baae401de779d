"""Repairs what other threads were in the middle of, once they will never run again: in a forked child, and at exit."""

import atexit
import gc
import os
import sys
from collections.abc import Callable
from typing import Any

from torchfix_fx.editing import collector
from torchfix_fx.native import ThreadLocal, mutex, overrides_lock

_LONGEST_WAIT_SECONDS = 5  # The holder may need a lock that another library has taken for the fork.
# A list, because os.register_at_fork can't be undone.
after_fork: list[Callable[[], object]] = []


def free_if_orphaned(lock: Any) -> None:
    """Make an RLock free, if a lost thread was holding it."""
    if not lock._is_owned():
        lock._at_fork_reinit()


def hold_across_forks(lock: Any) -> None:
    """Have a fork wait for an RLock, so that the child finds nothing half done that is done under it."""
    forking = ThreadLocal()

    def take() -> None:
        forking.has_it = lock.acquire(timeout=_LONGEST_WAIT_SECONDS)

    def give_back() -> None:
        if vars(forking).pop("has_it", False):
            lock.release()

    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=take, after_in_parent=give_back, after_in_child=give_back)
    after_fork.append(lambda: free_if_orphaned(lock))


def _free_plain_locks() -> None:
    for lock in (overrides_lock, mutex, collector.lock):
        free_if_orphaned(lock)


def _repair() -> None:
    collector.end_lost_pauses()
    _free_plain_locks()
    for action in after_fork:
        action()


def _before_the_last_finalizers(phase: str, info: object) -> None:
    """Python stops daemon threads wherever they are, and then collects. A finalizer may need a lock that one held."""
    if sys.is_finalizing() and phase == "start":
        _free_plain_locks()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_repair)
    atexit.register(gc.callbacks.append, _before_the_last_finalizers)
