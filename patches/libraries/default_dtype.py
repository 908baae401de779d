"""Lets loads take turns at torch's default dtype, which is a C++ global. Those that want the same one share it.

A thread that has to wait first gives up its own claim, so two that nest blocks can't wait for each other.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from torchfix_fx.editing.edits import Edits
from torchfix_fx.editing.hooks import Answer, Steps
from torchfix_fx.hook import ThreadLocal, thread_id
from torchfix_fx.isolation import forks, waits


class _Own(ThreadLocal):
    load: ExitStack | None = None  # Ends the block of a library that sets and restores in separate places.


_own = _Own()
_lock = forks.new_lock()
_claims: dict[int, torch.dtype] = {}  # By thread. They are all for the same dtype.
_outside: torch.dtype | None = None  # The default that the first of them found.


def as_seen_here() -> torch.dtype:
    """The default, as it would be without other threads' loads."""
    with _lock:
        return _outside if _claims and thread_id() not in _claims else torch.get_default_dtype()


@contextmanager
def block(dtype: torch.dtype) -> Iterator[None]:
    outer = _claims.get(thread_id())
    try:
        _claim(dtype)
        yield
    finally:
        if outer is None:
            _let_go(thread_id())
        else:
            _claim(outer)


def _claim(dtype: torch.dtype) -> None:
    def take(regardless: bool = False) -> bool:
        global _outside
        with _lock:
            others = {claimed for thread, claimed in _claims.items() if thread != thread_id()}
            if not regardless and others - {dtype}:
                _let_go(thread_id())
                return False
            if not _claims:
                _outside = torch.get_default_dtype()
            _claims[thread_id()] = dtype
            _set(dtype)
            return True

    waits.wait(take, lambda: next(iter(_claims.copy()), 0), "building a model in another dtype", insist=True)
    take(regardless=True)


def _let_go(thread: int) -> None:
    with _lock:
        if _claims.pop(thread, None) is not None and not _claims:
            _set(_outside)


def _set(dtype: torch.dtype) -> None:
    if torch.get_default_dtype() != dtype:
        torch.set_default_dtype(dtype)


def set_unless_claimed(dtype: torch.dtype) -> None:
    with _lock:
        if _claims.keys() <= {thread_id()}:
            _set(dtype)


def follow_split_blocks(edits: Edits, loaders: list[object], setter: object, no_init: object) -> None:
    """For a library whose loaders call a setter, build the model, and then restore the default themselves."""

    def one_load() -> Steps:
        outer = _own.load
        try:
            with ExitStack() as _own.load:
                yield
        finally:
            _own.load = outer

    def restore(dtype: torch.dtype) -> None:
        if _own.load is not None:
            _own.load.close()

    for loader in loaders:
        edits.surround(loader)(one_load)
        edits.redirect(loader, {"torch.set_default_dtype": restore})

    def begin(dtype: Any) -> Steps:
        if _own.load is None or not getattr(dtype, "is_floating_point", False):  # The library raises.
            return None
        before = as_seen_here()
        _own.load.enter_context(block(dtype))
        yield
        return Answer(before)

    edits.surround(setter)(begin)

    @edits.surround(no_init)
    def build_in_the_default() -> Steps:  # A load that names no dtype sets none.
        if _own.load is not None:
            with block(as_seen_here()):
                yield


def _drop_lost_threads() -> None:
    for thread in _claims.keys() - {thread_id()}:
        _let_go(thread)


forks.after_fork.append(_drop_lost_threads)
