"""Counts, for each patch, the times that two threads needed it at once.

A thread *holds* a patch from its first use of it to the end of the work that it is in: the outermost hook or stand-in,
such as that around a compile. It also holds one while it has changed a per-thread value. An overlap is another
thread's use of a patch that is held, counted once for each hold.

Guarantees: a hold ends when it is freed, so neither an interrupt nor the end of a thread can leave one behind.
Not handled: an overlap need not have gone wrong on stock torch. The counts err towards keeping a patch.
Locks: none, so that counting never makes one thread wait for another.
"""

from __future__ import annotations

import itertools
import threading
import weakref
from collections.abc import Callable, Iterator

from torchfix_fx.editing.declaration import Matters
from torchfix_fx.isolation import forks
from torchfix_fx.native import ThreadLocal


class Hold:
    __slots__ = ("__weakref__",)


class _Thread:
    """Unlike a thread's id, it never serves twice."""

    def __init__(self) -> None:
        self.work: Callable[[], Hold | None] = lambda: None
        self.met: dict[str, list[object]] = {}  # By patch, the holds that it has been counted against.


class _Current(ThreadLocal):
    def __init__(self) -> None:
        self.thread = _Thread()


when_it_matters: dict[str, Matters] = {}  # For each applied patch.
on_first_overlap: list[Callable[[], object]] = []
_counts: dict[str, int] = {}
_used: set[str] = set()
_counters: dict[str, Iterator[int]] = {}
_holds: dict[str, dict[weakref.ref[Hold], _Thread]] = {}
_current, _has_threads = _Current(), False


def meet(patch: str) -> None:
    """This thread reads what the patch keeps apart."""
    if not (holds := _holds.get(patch)):
        return
    me, others = _current.thread, list[object]()
    for reference, holder in holds.copy().items():
        if reference() is None:
            holds.pop(reference, None)
        elif holder is not me:
            others.append(reference)
    if others and others != (before := me.met.get(patch, [])):
        me.met[patch] = others
        if any(each not in before for each in others):
            _count(patch)


def take(patch: str, hold: Hold) -> Hold:
    """This thread holds the patch for as long as `hold` lives. A call of `meet` has to follow, to clear up."""
    _holds.setdefault(patch, {})[weakref.ref(hold)] = _current.thread
    return hold


def use(patch: str) -> Hold | None:
    """This thread runs the patch's code. Its work lasts while the caller keeps the result."""
    matters, me = when_it_matters.get(patch), _current.thread
    if matters is Matters.ONLY_TO_OTHERS:
        return None
    if (work := me.work()) is None:
        me.work = weakref.ref(work := Hold())
    if matters is not None:
        take(patch, work)
        meet(patch)
    if matters is Matters.WITH_THREADS and patch not in _used:
        _used.add(patch)
        if _has_threads or threading.active_count() > 1:
            note_threads()
            _announce()
    return work


def _count(patch: str) -> None:
    count = _counts[patch] = next(_counters.setdefault(patch, itertools.count(1)))
    if count == 1:
        _announce()


def note_threads() -> None:
    global _has_threads
    _has_threads = True


def _announce() -> None:
    for action in on_first_overlap:
        action()


def counts() -> dict[str, int]:
    """Each patch that has mattered. One that can matter without an overlap may have a count of 0."""
    return dict(sorted((dict.fromkeys(_used.copy() if _has_threads else (), 0) | _counts).items()))


def _forget_the_parent() -> None:
    """What has been used stays: `fork-child` has run by now."""
    for record in (_counts, _counters, _holds):
        record.clear()


forks.after_fork.append(_forget_the_parent)
