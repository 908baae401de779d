"""Lets threads start importing Dynamo and Inductor at the same time, from any end.

Symptom: an ImportError or AttributeError about a partially initialized module, which lasts for good.
Cause: those packages import each other. Python locks each module by itself, and breaks the resulting
    deadlock by handing one thread a half-run module.
Upstream: no report known.
Remove: when the packages no longer form a cycle.

One thread at a time runs the modules of those packages, so they run in the order that one thread gives. A
waiter may hold the lock of the very module that the other needs next. Then it runs that module for the other,
which stands still meanwhile and lends it the module locks that it holds. So this wait is never part of a cycle.
Python locks a submodule before it turns to the parent, so a thread that waits for the parent lends that lock too.
Python 3.15 locks the parents first, and keeps them locked once they have run, so that a thread which needs only
a parent seems to need the submodule. For those packages it is made to lock as Python 3.14 does. On earlier Pythons,
no function of importlib is replaced.
"""

from __future__ import annotations

import sys
from importlib.machinery import PathFinder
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
EFFECTS = [
    "Makes a thread wait to import from Dynamo, Inductor and the like while another thread does.",
    "Lends a blocked importer's module locks to the thread that it waits for.",
    "Has the importer of a submodule wait here for a half-run parent, and not in importlib.",
]

_lock = forks.new_lock()
_running: dict[str, int] = {}  # The modules that are being run, and by which thread.
_borrowed: dict[
    str, list[tuple[Any, int]]
] = {}  # For a module: the locks on loan while it runs, and their owners.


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
    me = hook.thread_id()

    def may_start() -> bool:
        with _lock:
            importers = set(_running.values())
            blocked = [] if me in importers else list(filter(_waits_for_me, importers))
            if importers and me not in importers and not blocked:
                return False
            _borrow_locks(name, blocked)
            _running[name] = me
            return True

    waits.wait(may_start, lambda: next(iter(_running.copy().values()), 0), "an import")
    with _lock:
        _running[name] = me


def _module_locks() -> list[Any]:
    locks = (reference() for reference in sys.modules[MODULE]._module_locks.copy().values())
    return [lock for lock in locks if lock is not None]


def _is_taken_early(lock: Any) -> bool:
    """Whether the lock's holder has yet to start on its module, which is one of ours."""
    return lock.name.startswith(PACKAGES) and lock.name not in sys.modules


def _borrow_locks(name: str, lenders: list[int]) -> None:
    """Otherwise Python would report a deadlock where one thread simply gets a half-run module."""
    me = hook.thread_id()
    loans = _borrowed[name] = []
    for lock in _module_locks():
        owner = lock.owner
        if owner in lenders or (owner != me and _is_taken_early(lock) and _waits_for_me(owner)):
            loans.append((lock, owner))
    for lock, _ in loans:
        lock.owner = me


def _wants_a_submodule_of(name: str) -> bool:
    """Newer Pythons would block such a thread on the parent, perhaps too late for a loan. It waits in `_start`."""
    me = hook.thread_id()
    if _running.get(name, me) == me:
        return False
    mine = [lock.name for lock in _module_locks() if lock.owner == me and _is_taken_early(lock)]
    children = [each for each in mine if each.rpartition(".")[0] == name]
    # One that has no file may be an alias that the parent has yet to make.
    folders = getattr(sys.modules.get(name), "__dict__", {}).get("__path__", [])
    return any(PathFinder.find_spec(child, folders) for child in children)


def _end(name: str) -> None:
    with _lock:
        _running.pop(name, None)
        for lock, owner in _borrowed.pop(name, ()):
            lock.owner = owner


def _forget_lost_threads() -> None:
    for name, thread in list(_running.items()):
        if thread != hook.thread_id():
            del _running[name]


def _lock_no_parents(edits: Edits, bootstrap: Any) -> None:
    stock_chain = bootstrap._get_module_chain

    @edits.replace(bootstrap, "_get_module_chain")
    def modules_to_lock(name: str) -> Any:
        return [name] if name.startswith(PACKAGES) else stock_chain(name)


def apply(edits: Edits) -> None:
    if hasattr(sys.modules[MODULE], "_get_module_chain"):  # From Python 3.15.
        _lock_no_parents(edits, sys.modules[MODULE])
    edits.register(forks.after_fork, _forget_lost_threads)
    edits.register(hook.followers, hook.Follower(PACKAGES, _start, _end, _wants_a_submodule_of))


TARGETS = [Target(f"{MODULE}:_blocking_on"), Target(f"{MODULE}:_module_locks")]
