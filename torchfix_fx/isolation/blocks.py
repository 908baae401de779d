"""A block is a stretch of work with state of its own: a trace, a load, a config.patch, the hold of a lock.

    with block:                      # This thread sees block.values.
        Thread(target=f).start()     # So do these two, its helpers, until the block ends.
        pool.submit(g)               # The pool's other jobs don't, nor does any other thread.

Guarantees: any thread can end a block, and that ends it for all who see it. A forked child keeps only the blocks
    that the forking thread sees.
Assumes: the `helpers` patch makes a `Handover` at each start and each submit.
Locks: none. An ended block is simply empty.
Not handled: a thread that only resumes a generator doesn't see a block that the generator began elsewhere.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, suppress
from functools import partial
from typing import Any, Literal

from torchfix_fx.editing import AroundHook, Hook, HookRun
from torchfix_fx.isolation import forks, threads
from torchfix_fx.native import ThreadLocal

# Which helpers see a block. With "new threads", a job does only if its worker was started inside the block too.
Reach = Literal["nobody", "new threads", "helpers"]


class Block:
    def __init__(self, values: dict[Any, Any] | None = None, reach: Reach = "helpers") -> None:
        self.values, self.reach, self.home = values or {}, reach, this_thread.own

    def begin(self) -> None:
        if self not in self.home:
            self.home.append(self)

    def end(self) -> None:
        """It may be called again, as after an interrupt."""
        self.values.clear()
        try:  # noqa: SIM105  A warm call may come here, and suppress() would add frames for Dynamo to look at.
            self.home.remove(self)
        except ValueError:
            pass

    def is_seen_here(self) -> bool:
        return self.home is this_thread.own or self in visible()

    def __enter__(self) -> Any:
        self.begin()
        return self

    def __exit__(self, *error: object) -> None:
        self.end()


class _OpenBlocks(list[Block]):
    """Those that one thread has begun, outermost first. Unlike a list, it can be referred to weakly."""


class _ThisThread(ThreadLocal):
    helped: tuple[Block, ...] = ()
    started_in: tuple[Block, ...] = ()

    def __init__(self) -> None:
        self.own = _OpenBlocks()
        _of_all_threads[id(self.own)] = weakref.ref(self.own, partial(_of_all_threads.pop, id(self.own)))


_of_all_threads: dict[int, weakref.ref[_OpenBlocks]] = {}
this_thread = _ThisThread()
# For state that has no block to end it. Each is called at a handover, and may give the helper a context to run in.
also_handed_over: list[Callable[[], Callable[[], AbstractContextManager[Any]] | None]] = []


def own(key: object) -> Any:
    """The innermost block with this key that this thread has begun, or None."""
    for block in reversed(this_thread.own):
        if key in block.values:
            return block
    return None


def helped(key: object) -> Any:
    """The innermost block with this key that this thread is a helper of, or None."""
    for block in reversed(this_thread.helped):
        if key in block.values:
            return block
    return None


def find(key: object) -> Any:
    return own(key) or helped(key)


def visible() -> list[Block]:
    return [block for block in (*this_thread.helped, *this_thread.own) if block.values]


def of_all_threads() -> list[Block]:
    return [block for blocks in _of_all_threads.copy().values() for block in list(blocks() or ())]


def to_end(key: object) -> Any:
    """The block that an `__exit__` ends: this thread's if it has one, or else the newest of another's."""
    return own(key) or next((block for block in reversed(of_all_threads()) if key in block.values), None)


class Handover:
    """What the calling thread has for a thread that it is starting, or for a job that it is submitting."""

    blocks: tuple[Block, ...] = ()

    def __init__(self) -> None:
        self.giver, self.extras = this_thread.own, []
        if self.giver or this_thread.helped:  # Every submit comes here, and most have nothing to hand over.
            self.blocks = tuple(block for block in visible() if block.reach != "nobody")
        for give in also_handed_over:
            if (extra := give()) is not None:
                self.extras.append(extra)

    def __bool__(self) -> bool:
        return bool(self.blocks or self.extras)

    def taken(self, by_new_thread: bool = False) -> HookRun:
        """Run as a helper of these blocks, and of no others."""
        return Hook(self._helping, "helpers").run([by_new_thread])

    def _helping(self, by_new_thread: bool) -> AroundHook:
        if self.giver is this_thread.own and threads.has_greenlets():
            return None  # A greenlet shares all of its thread's state.
        before = this_thread.helped
        if by_new_thread:
            this_thread.started_in = self.blocks
        try:
            this_thread.helped = tuple(
                block for block in self.blocks if block.reach == "helpers" or block in this_thread.started_in
            )
            with ExitStack() as extras:
                for extra in self.extras:
                    extras.enter_context(extra())
                yield
        finally:
            this_thread.helped = before


def _end_those_of_lost_threads() -> None:
    for block in reversed(of_all_threads()):
        if not block.is_seen_here():
            with suppress(Exception):  # Its thread may have been at any step.
                block.end()


forks.after_fork.append(_end_those_of_lost_threads)
