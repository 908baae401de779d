"""Makes threads that need the same compile share it.

Symptom: simultaneous first calls each compile, and use up recompile_limit; later shapes run eagerly.
Cause: Dynamo looks in its cache before it waits for the compile lock, and not again when it gets the lock, by which
    time another thread may have compiled the same thing. A lookup can also miss a valid entry, because each hit
    moves its entry to the front of the list that other threads are searching.
Upstream: https://github.com/pytorch/pytorch/issues/118260
Remove: when Dynamo looks in its cache again once it has the compile lock.

Once a second thread has used compiled code, a call that has missed looks in the cache again, both before and after it
waits for the lock. Dynamo's callback has no way to say "use that entry": whatever it returns becomes a new one. So the
call returns a twin of the entry that it found. A twin has the same code and guards, is invalidated with the original,
and doesn't count against any limit.

C++ inserts a new entry only after the compile lock has been released, so the call also looks at each thread's latest
compile. Nothing is shared under guard collectives, or for a backend that can't be weakly referenced.
"""

from __future__ import annotations

import copy
import dataclasses
import sys
import weakref
from contextlib import suppress
from types import SimpleNamespace
from typing import Any

import torch

from torchfix_fx import events
from torchfix_fx.editing import AroundHook, Edits, Return, Target
from torchfix_fx.isolation import compiling_threads
from torchfix_fx.native import ThreadLocal, thread_id
from torchfix_fx.patches.dynamo.cache_entries import (
    Entry,
    entries_of,
    is_counted,
    manager_field,
    manager_of,
    revived,
    stop_counting,
)
from torchfix_fx.patches.dynamo.shapes import Frame, GuardManager

DYNAMO = "torch._dynamo.convert_frame"
ORIGIN = "_torchfix_fx_origin"
EFFECTS = ["Stores the backend of each compile in an attribute of its guards."]


class _Request:
    """One call of Dynamo's callback."""

    def __init__(self, callback: object, frame: Frame, frame_state: dict[str, object]) -> None:
        self.code, self.backend, self.region = frame.f_code, backend_of(callback), region()
        self.frame_state = frame_state  # One dict for each code, until a reset frees that code's cache.


class _Origin:
    """What an entry was compiled for. The references are weak, since torch keeps invalidated guards for a while."""

    def __init__(self, request: _Request, result: Any) -> None:
        self.region, self.frame_state, self.thread = request.region, request.frame_state, thread_id()
        self.code, self.backend = weakref.ref(_guarded_code(result).code), weakref.ref(request.backend)
        self.blank_result = _with(result, code=None, manager=None)
        self.twins: list[weakref.ref[GuardManager]] = []

    def serves(self, request: _Request) -> bool:
        if self.region != request.region:
            return False
        # False stands for run-only mode, in which any backend's code will do.
        backend = request.backend
        return backend is False or self.backend() is backend or self.backend() == backend


class _Current(ThreadLocal):
    request: _Request | None = None


_current = _Current()
# The guards of each thread's latest compile. Used under the compile lock.
_latest = weakref.WeakValueDictionary[int, GuardManager]()


def region() -> int | None:
    """With `isolate_recompiles`, a compiled call has entries of its own. -1 is the region of all others."""
    get_region = getattr(torch._C._dynamo.eval_frame, "get_eval_frame_isolate_recompiles_id", None)
    return get_region and get_region()


def entries_for(callback: object, frame: Frame) -> list[Entry]:
    """The cache entries that were compiled for this code, backend and region."""
    request = _Request(callback, frame, {})
    origins = [(entry, getattr(entry.manager, ORIGIN, None)) for entry in entries_of(frame.f_code)]
    return [entry for entry, origin in origins if origin and origin.serves(request)]


def backend_of(callback: object) -> object:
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


def _reuse(request: _Request, frame: Frame, entries: list[Entry]) -> Return | None:
    """A result that runs code already compiled for this call."""
    # With guard collectives, a rank whose guards pass has to recompile along with the others.
    if getattr(sys.modules.get("torch._dynamo.distributed"), "_GUARD_PG", None) is not None:
        return None
    for code, manager in entries:
        origin = getattr(manager, ORIGIN, None)
        if origin and origin.serves(request) and manager.check(frame.f_locals):
            twin = copy.copy(manager)
            vars(twin).pop(ORIGIN, None)
            stop_counting(twin)
            origin.twins.append(weakref.ref(twin))
            events.emit("compile-shared", code=request.code, holder=origin.thread)
            return Return(_with(origin.blank_result, code, twin))
    return None


def look_again(callback: object, frame: Frame, frame_state: dict[str, object]) -> Return | None:
    """For warm-stances, whose callbacks never compile: a twin, if C++ has missed an entry that fits this call."""
    return _reuse(_Request(callback, frame, frame_state), frame, entries_of(frame.f_code))


def _perhaps_not_yet_cached(request: _Request) -> list[Entry]:
    origins = [(getattr(manager, ORIGIN, None), manager) for manager in list(_latest.values())]
    return [
        Entry(code, manager)
        for origin, manager in origins
        if origin and origin.frame_state is request.frame_state and (code := origin.code())
    ]


def apply(edits: Edits) -> None:
    _look_before_compiling(edits)
    _leave_twins_uncounted(edits)
    _invalidate_twins(edits)


def _look_before_compiling(edits: Edits) -> None:
    dynamo = sys.modules[DYNAMO]

    @edits.surround(dynamo.CatchErrorsWrapper.__call__)
    def before_the_lock(self: object, frame: Frame, frame_state: dict[str, object]) -> AroundHook:
        request, outer = _Request(self, frame, frame_state), _current.request
        # A warm call that C++ has wrongly missed ends here, and so doesn't wait for anyone's compile.
        if compiling_threads.more_than_one and (reused := _reuse(request, frame, entries_of(request.code))):
            return reused
        try:
            _current.request = request
            yield
        finally:
            _current.request = outer
        return None

    @edits.surround(dynamo.ConvertFrameAssert.__call__)
    def under_the_lock(frame: Frame) -> AroundHook:
        request = _current.request
        if request is None or request.code is not frame.f_code:
            return None
        if compiling_threads.more_than_one:
            entries = _perhaps_not_yet_cached(request) + entries_of(request.code)
            if reused := _reuse(request, frame, entries):
                return reused
        # A reset has spared this code's entries, and left it to us to forget its dynamic sizes.
        if revived.pop(id(request.code), None):
            request.frame_state.clear()
        result = yield
        if guarded := _guarded_code(result):
            with suppress(TypeError):  # A backend that takes no weak reference shares no compile.
                setattr(manager_of(guarded), ORIGIN, _Origin(request, result))
                _latest[thread_id()] = manager_of(guarded)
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
        notes = getattr(getattr(self, manager_field(self), None), "__dict__", {})
        # In torch 2.5, a dead guard is a class, whose __dict__ has no pop().
        origin = notes.pop(ORIGIN, None) if ORIGIN in notes else None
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
