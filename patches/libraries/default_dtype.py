"""Lets loads take turns at torch's default dtype, which is a C++ global. Those that want the same one share it.

Guarantees: a block puts back the default that it found, and the last to end puts back the program's. A block that
    is nested in another sets the other's claim aside until it ends. So does a helper's, once its parent has ended
    or stopped to wait for it. So neither can hang the other.
Not handled: a parent that stops for some other reason, and then goes on, sees its helper's dtype, as on stock torch.
Locks: DEFAULT_DTYPE across the building of a model. Giving up on it would corrupt a model, so its waiters
    keep waiting for a holder that is stuck.
"""

from __future__ import annotations

from contextlib import ExitStack
from functools import partial
from typing import Any

import torch

from torchfix_fx.editing import AroundHook, Edits, Return, context
from torchfix_fx.isolation import blocks, lock_order, progress
from torchfix_fx.isolation.blocks import Block
from torchfix_fx.isolation.locks import Claim, Lock
from torchfix_fx.native import ThreadLocal, mutex, thread_id

NAMES = ("get_default_dtype", "set_default_dtype")


class _Load(ExitStack):
    """Ends the block of a library that sets and restores in separate places."""

    has_block = False


class _Own(ThreadLocal):
    load: _Load | None = None


_own = _Own()
_lock = Lock(lock_order.DEFAULT_DTYPE, insists=True)
_in_force: set[_Build] = set()
_outside: torch.dtype | None = None  # The default that the first of those found.


class _Build(Block):
    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__({_lock: dtype, _lock.name: dtype})
        self.dtype, self.thread = dtype, thread_id()
        self.default = dtype  # What the default is to be when it next has its turn.
        self.claim: Claim | None = None
        self.alike = [each for each in _around() if each.dtype == dtype]  # It shares their turn.
        self.set_aside_by: set[_Build] = set()

    def take_turn(self) -> None:
        global _outside
        with mutex:
            if self.set_aside_by or self.claim or not self.values:
                return
            claim = self.claim = Claim(
                _lock, self.dtype, may_pass=lambda: not _in_force.isdisjoint(self.alike)
            )
        claim.acquire()
        with mutex:
            if claim is self.claim:
                if not _in_force:
                    _outside = torch.get_default_dtype()
                _in_force.add(self)
                _set(self.default)

    def let_go(self) -> None:
        with mutex:
            if self in _in_force:
                self.default = torch.get_default_dtype()
                _in_force.remove(self)
                if not _in_force:
                    _set(_outside)
            if self.claim is not None:
                self.claim.release()
                self.claim = None

    def end(self) -> None:
        with mutex:
            self.let_go()
            super().end()


def _is_out_of_force(build: _Build) -> bool:
    return build not in _in_force


def _around() -> list[_Build]:
    return [each for each in blocks.visible() if type(each) is _Build]


def as_seen_here(as_helper: bool = True) -> torch.dtype:
    """The default, as it would be without other threads' loads."""
    with mutex:
        build = blocks.find(_lock) if as_helper else blocks.own(_lock)
        if build is not None and build not in _in_force:
            return build.default
        return _outside if _in_force and build is None else torch.get_default_dtype()


@context
def block(dtype: torch.dtype) -> AroundHook:
    lock_order.check(_lock.name)
    outer, build, found = blocks.find(_lock), _Build(dtype), as_seen_here()
    in_the_way = [each for each in _around() if each.dtype != dtype]
    for each in in_the_way:
        if each.home is not build.home:
            progress.wait_while_parent_works(each.thread, partial(_is_out_of_force, each))
    try:
        build.begin()
        with mutex:
            for each in reversed(in_the_way):
                each.set_aside_by.add(build)
                each.let_go()
        build.take_turn()
        yield
    finally:
        with mutex:
            build.end()
            if outer in _in_force and outer.dtype == dtype:
                _set(found)
        for each in in_the_way:
            each.set_aside_by.discard(build)
            each.take_turn()


def _set(dtype: torch.dtype) -> None:
    if torch.get_default_dtype() != dtype:
        torch.set_default_dtype(dtype)


def restore(dtype: torch.dtype) -> None:
    """Set the default, unless another thread is building a model."""
    with mutex:
        if _in_force <= set(blocks.this_thread.own):
            _set(dtype)


def follow_split_blocks(edits: Edits, loaders: list[object], setter: object, no_init: object) -> None:
    """For a library whose loaders call a setter, build the model, and then restore the default themselves."""

    def one_load() -> AroundHook:
        outer = _own.load
        try:
            with _Load() as _own.load:
                yield
        finally:
            _own.load = outer

    def end_block(dtype: torch.dtype) -> None:
        if _own.load is not None and _own.load.has_block:
            _own.load.close()
        else:
            torch.set_default_dtype(dtype)

    for loader in loaders:
        edits.surround(loader)(one_load)
        edits.redirect(loader, {"torch.set_default_dtype": end_block})

    def begin(dtype: Any) -> AroundHook:
        if _own.load is None or not getattr(dtype, "is_floating_point", False):  # The library raises.
            return None
        before = as_seen_here()
        _own.load.enter_context(block(dtype))
        _own.load.has_block = True
        yield
        return Return(before)

    edits.surround(setter)(begin)

    @edits.surround(no_init)
    def build_in_the_default() -> AroundHook:  # A load that names no dtype sets none.
        if _own.load is not None:
            with block(as_seen_here()):
                yield
