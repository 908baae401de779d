"""Makes threads that need the same compile share it.

Symptom: simultaneous first calls each compile, and use up recompile_limit; later shapes run eagerly.
Cause: Dynamo looks in its cache before it waits for the compile lock, and not again. A lookup can also
    miss a valid entry that another thread's hit is moving to the front.
Upstream: https://github.com/pytorch/pytorch/issues/118260
Remove: when Dynamo looks again under the lock.

Dynamo's callback can only run compiled code by adding a cache entry. So a waiter adds a twin of the entry
that it found: the same code and guards, invalidated with it, and not counted against any limit.
"""

from __future__ import annotations

import copy
import dataclasses
import sys
import time
import weakref
from types import SimpleNamespace
from typing import Any

import torch

from torchfix_fx import events
from torchfix_fx.editing.declaration import Target
from torchfix_fx.editing.edits import Edits
from torchfix_fx.editing.hooks import Answer, Steps
from torchfix_fx.hook import ThreadLocal, thread_id
from torchfix_fx.isolation import company
from torchfix_fx.patches.dynamo.cache_entries import (
    entries_of,
    is_counted,
    manager_field,
    manager_of,
    stop_counting,
)
from torchfix_fx.patches.dynamo.shapes import Frame, GuardManager

DYNAMO = "torch._dynamo.convert_frame"
ORIGIN = "_torchfix_fx_origin"
LISTING_SECONDS = 2.0  # How long after its compile an entry may still be missing from the cache.
EFFECTS = ["Notes on the guards of each compiled frame what it was compiled for."]


class _Request:
    """One call of Dynamo's callback."""

    def __init__(self, callback: object, frame: Frame) -> None:
        self.code = frame.f_code
        region = getattr(torch._C._dynamo.eval_frame, "get_eval_frame_isolate_recompiles_id", None)
        self.key = (_backend_of(callback), region and region())


class _Origin:
    """What an entry was compiled for."""

    def __init__(self, request: _Request, result: Any) -> None:
        self.key, self.thread, self.time = request.key, thread_id(), time.monotonic()
        self.twins: list[weakref.ref[GuardManager]] = []
        # Holding the code or the manager here would keep them alive after torch._dynamo.reset().
        self.code_id, self.blank_result = id(request.code), _with(result, code=None, manager=None)


class _Current(ThreadLocal):
    request: _Request | None = None


_current = _Current()
_just_compiled = weakref.WeakSet[GuardManager]()  # Used under the compile lock.


def _backend_of(callback: object) -> object:
    """Entries belong to the backend at the end of a chain of wrappers."""
    link = "_torchdynamo_orig_backend"
    if not hasattr(callback, link):
        link = "_torchdynamo_orig_callable"
    while hasattr(callback, link):
        callback = getattr(callback, link)
    return callback


def _guarded_code(result: Any) -> Any:
    guarded = getattr(result, "guarded_code", result)
    return guarded if hasattr(guarded, "code") else None


def _with(result: Any, code: object, manager: object) -> Any:
    """A callback's result, with other code and guards in it."""
    guarded = _guarded_code(result)
    changed = dataclasses.replace(guarded, code=code, **{manager_field(guarded): manager})
    return changed if guarded is result else dataclasses.replace(result, guarded_code=changed)


def _reuse(request: _Request, frame: Frame) -> Answer | None:
    """A result that runs code already compiled for this call."""
    # With guard collectives, a rank whose guards pass has to recompile along with the others.
    if getattr(sys.modules.get("torch._dynamo.distributed"), "_GUARD_PG", None) is not None:
        return None
    for code, manager in entries_of(request.code):
        origin = getattr(manager, ORIGIN, None)
        if origin and origin.key == request.key and manager.check(frame.f_locals):
            twin = copy.copy(manager)
            delattr(twin, ORIGIN)
            stop_counting(twin)
            origin.twins.append(weakref.ref(twin))
            events.emit("compile-shared", code=request.code, holder=origin.thread)
            return Answer(_with(origin.blank_result, code, twin))
    return None


def _wait_for_listing(request: _Request) -> None:
    """Dynamo adds an entry to its cache only after it has released the compile lock, which we now hold."""
    for manager in list(_just_compiled):
        origin = getattr(manager, ORIGIN)
        if origin.thread == thread_id() or origin.code_id != id(request.code):
            continue
        while time.monotonic() < origin.time + LISTING_SECONDS:
            if any(entry.manager is manager for entry in entries_of(request.code)):
                break
            time.sleep(0.0005)
        _just_compiled.discard(manager)


def apply(edits: Edits) -> None:
    _look_again(edits)
    _leave_twins_uncounted(edits)
    _invalidate_twins(edits)


def _look_again(edits: Edits) -> None:
    dynamo = sys.modules[DYNAMO]

    @edits.surround(dynamo.CatchErrorsWrapper.__call__)
    def before_the_lock(self: object, frame: Frame) -> Steps:
        request, outer = _Request(self, frame), _current.request
        # Looking here as well keeps a warm call from waiting for anyone's compile.
        if company.awake and (reused := _reuse(request, frame)):
            return reused
        try:
            _current.request = request
            yield
        finally:
            _current.request = outer
        return None

    @edits.surround(dynamo.ConvertFrameAssert.__call__)
    def under_the_lock(frame: Frame) -> Steps:
        request = _current.request
        if request is None or request.code is not frame.f_code:
            return None
        if company.awake:
            _wait_for_listing(request)
            if reused := _reuse(request, frame):
                return reused
        result = yield
        if guarded := _guarded_code(result):
            setattr(manager_of(guarded), ORIGIN, _Origin(request, result))
            _just_compiled.add(manager_of(guarded))
        return None


def _leave_twins_uncounted(edits: Edits) -> None:
    dynamo = sys.modules[DYNAMO]
    stock_size = dynamo.compute_cache_size

    @edits.replace(dynamo, "compute_cache_size")
    def compute_cache_size(frame: Frame, entries: Any, *total: int) -> object:
        uncounted = sum(not is_counted(entry.manager) for entry in entries_of(frame.f_code))
        if not uncounted:
            return stock_size(frame, entries, *total)
        if isinstance(entries, list):
            counted = [entry for entry in entries if is_counted(manager_of(entry))]
            return stock_size(frame, counted, *(count - uncounted for count in total))
        chain = None
        while entries is not None:  # A linked list, before torch 2.13.
            if is_counted(manager := manager_of(entries)):
                chain = SimpleNamespace(check_fn=manager, guard_manager=manager, next=chain)
            entries = entries.next
        return stock_size(frame, chain)


def _invalidate_twins(edits: Edits) -> None:
    checker = sys.modules["torch._dynamo.guards"].CheckFunctionManager
    stock_invalidate = checker.invalidate

    @edits.replace(checker, "invalidate")
    def invalidate(self: object, *args: Any, **kwargs: Any) -> None:
        origin = getattr(getattr(self, manager_field(self), None), ORIGIN, None)
        twins = [reference() for reference in origin.twins] if origin else []
        for twin in filter(None, twins):
            holder = SimpleNamespace(check_fn=twin, guard_manager=twin)
            stock_invalidate(holder, *args, **kwargs)
            stop_counting(holder.guard_manager)  # The marker that torch leaves in the dead entry.
        stock_invalidate(self, *args, **kwargs)


TARGETS = [
    Target(f"{DYNAMO}:CatchErrorsWrapper.__call__", "self, frame, cache_entry, frame_state"),
    Target(f"{DYNAMO}:ConvertFrameAssert.__call__", "self, frame, cache_entry, hooks, frame_state, skip"),
    Target(
        f"{DYNAMO}:compute_cache_size",
        "frame, (cache_entry|cache_entries, total_cache_entries_all_regions)",
    ),
    Target("torch._dynamo.guards:CheckFunctionManager.invalidate", "self(, obj_str)?"),
]
