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

from torchfix_fx import events
from torchfix_fx.editing.declaration import Matters
from torchfix_fx.isolation import forks
from torchfix_fx.native import ThreadLocal

# A patch that has mattered is counted for so many more uses. Warm calls then stop paying for it.
MOST_USES = 1000


class Hold:
    __slots__ = ("__weakref__", "patches")
    patches: set[str]


class _Thread:
    """Unlike a thread's id, it never serves twice."""

    def __init__(self) -> None:
        self.work: Callable[[], Hold | None] = lambda: None
        self.met: dict[str, list[object]] = {}  # By patch, the holds that it has been counted against.


class _Current(ThreadLocal):
    def __init__(self) -> None:
        self.thread = _Thread()


on_first_overlap: list[Callable[[], object]] = []
not_counted = {events.WATCHING}
_followed: set[str] = set()
_matter_with_threads: set[str] = set()
_uses_left: dict[str, int] = {}  # For each patch that has mattered, or will have once there are threads.
_counts: dict[str, int] = {}
_counters: dict[str, Iterator[int]] = {}
_holds: dict[weakref.ref[Hold], _Thread] = {}
_current, _has_threads = _Current(), False


def follow(patch: str, matters: Matters) -> None:
    if matters is Matters.ONLY_TO_OTHERS:
        not_counted.add(patch)
    else:
        _followed.add(patch)
    if matters is Matters.WITH_THREADS:
        _matter_with_threads.add(patch)


def meet(patch: str) -> None:
    """This thread reads what the patch keeps apart."""
    me, others = _current.thread, list[object]()
    for reference, holder in _holds.copy().items():
        if holder is not me and (hold := reference()) is not None and patch in hold.patches:
            others.append(reference)
    if others and patch in _followed and others != (before := me.met.get(patch, [])):
        me.met[patch] = others
        if any(each not in before for each in others):
            _count(patch)


def take(*patches: str) -> Hold:
    """This thread holds the patches for as long as the result lives."""
    hold = Hold()
    hold.patches = set(patches)
    _holds[weakref.ref(hold, _holds.pop)] = _current.thread
    return hold


def work() -> Hold:
    """The hold of the work that this thread is in, or else of a new one."""
    me = _current.thread
    if (hold := me.work()) is None:
        me.work = weakref.ref(hold := take())
    return hold


def use(patch: str) -> Hold:
    """This thread runs the patch's code. Its work lasts while the caller keeps the result."""
    hold = work()
    hold.patches.add(patch)
    if len(_holds) > 1:
        meet(patch)
    if patch in _uses_left:
        _uses_left[patch] -= 1
        if _uses_left[patch] < 0:
            not_counted.add(patch)
    elif patch in _matter_with_threads:
        _uses_left[patch] = MOST_USES
        if _has_threads or threading.active_count() > 1:
            note_threads()
            _announce()
    return hold


def _count(patch: str) -> None:
    count = _counts[patch] = next(_counters.setdefault(patch, itertools.count(1)))
    if count == 1:
        _uses_left.setdefault(patch, MOST_USES)
        _announce()


def note_threads() -> None:
    global _has_threads
    _has_threads = True


def _announce() -> None:
    for action in on_first_overlap:
        action()


def counts() -> dict[str, int]:
    """Each patch that has mattered. One that can matter without an overlap may have a count of 0."""
    used = _matter_with_threads.intersection(_uses_left.copy()) if _has_threads else set()
    return dict(sorted((dict.fromkeys(used, 0) | _counts).items()))


def _forget_the_parent() -> None:
    """What has been used stays: `fork-child` has run by now."""
    for patch in _counts.keys() - _matter_with_threads:
        _uses_left.pop(patch, None)
        not_counted.discard(patch)
    for record in (_counts, _counters):
        record.clear()
    for reference, holder in _holds.copy().items():
        if holder is not _current.thread and (hold := reference()) is not None:
            hold.patches.clear()


forks.after_fork.append(_forget_the_parent)
