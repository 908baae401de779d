"""Lets threads start importing Dynamo and Inductor at the same time, from any end.

Symptom: an ImportError or AttributeError about a partially initialized module, which lasts for good.
Cause: those packages import each other. Python locks each module by itself, and breaks the resulting
    deadlock by handing one thread a half-run module.
Upstream: no report known.
Remove: when the packages no longer form a cycle.

One thread at a time runs the modules of those packages, so they run in the order that one thread gives. A
waiter may hold the lock of the very module that the other needs next. Then it runs that module for the other,
which stands still meanwhile. So this wait is never part of a cycle. importlib is only read, not changed.
"""

from __future__ import annotations

import sys
import time
from typing import Any

from torchfix_fx import hook
from torchfix_fx.editing.declaration import Target
from torchfix_fx.editing.edits import Edits
from torchfix_fx.isolation import forks, waits

MODULE = "importlib._bootstrap"
PACKAGES = tuple(
    f"torch.{name}."
    for name in ("_dynamo", "_inductor", "_functorch", "_export", "export", "distributed", "onnx")
)
EFFECTS = ["Makes a thread wait to import from Dynamo, Inductor and the like while another thread does."]

_lock = forks.new_lock()
_running: dict[str, int] = {}  # The modules that are being run, and by which thread.


def _waits_for_me(thread: int | None) -> bool:
    """Whether the thread is blocked, perhaps through others, on a module's lock that this thread holds."""
    passed = set()
    while thread is not None and thread not in passed:
        if thread == hook.thread_id():
            return True
        passed.add(thread)
        blocked_on: Any = sys.modules[MODULE]._blocking_on.get(thread)
        if isinstance(blocked_on, list):  # From Python 3.12.
            blocked_on = next(reversed(blocked_on), None)
        thread = blocked_on and blocked_on.owner
    return False


def _start(name: str) -> None:
    def attempt(seconds: float) -> bool:
        if seconds:
            time.sleep(seconds / 10)  # The other thread may be waiting for us to go on.
        with _lock:
            importers = set(_running.values())
            if not importers or any(map(_waits_for_me, importers)):
                _running[name] = hook.thread_id()
            return name in _running

    waits.wait(attempt, lambda: next(iter(_running.copy().values()), 0), "an import")
    with _lock:
        _running[name] = hook.thread_id()


def _end(name: str) -> None:
    with _lock:
        _running.pop(name, None)


def _forget_lost_threads() -> None:
    for name, thread in list(_running.items()):
        if thread != hook.thread_id():
            del _running[name]


def apply(edits: Edits) -> None:
    edits.register(forks.after_fork, _forget_lost_threads)
    edits.register(hook.followers, hook.Follower(PACKAGES, _start, _end))


TARGETS = [Target(f"{MODULE}:_blocking_on")]
