"""Makes threads that need the same compile share it.

Symptom: simultaneous first calls each compile, and use up recompile_limit; later shapes run eagerly.
Cause: Dynamo looks in its cache before it waits for the compile lock, and not again. A lookup can also
    miss a valid entry that another thread's hit is moving to the front.
Upstream: https://github.com/pytorch/pytorch/issues/118260
Remove: when Dynamo looks again under the lock.

Dynamo's callback can only run compiled code by adding a cache entry. So a waiter adds a twin of the entry
that it found: the same code and guards, invalidated with it, and not counted against any limit.
"""

import copy
import dataclasses
import sys
import threading
import time
import weakref
from types import CodeType, FrameType, SimpleNamespace
from typing import Any

import torch

from torchfix_fx import threads
from torchfix_fx.edits import Edits
from torchfix_fx.patch import Patch, Target

DYNAMO = "torch._dynamo.convert_frame"
ENTRY_SECONDS = 1.0
ORIGIN = "_torchfix_fx_origin"
_eval_frame = torch._C._dynamo.eval_frame


class _Origin:
    """What a guard manager's entry was compiled for. Its twins share it."""

    def __init__(self, request: "_Request", result: Any) -> None:
        self.key, self.twins = request.key, weakref.WeakSet[Any]()
        # Holding the code or the manager here would keep them alive after torch._dynamo.reset().
        self.blank = _with(result, code=None, manager=None)


class _Request:
    """One call of Dynamo's callback."""

    def __init__(self, callback: Any, code: CodeType, caller: FrameType | None) -> None:
        # Entries belong to the backend at the end of a chain of wrappers.
        link = "_torchdynamo_orig_backend"
        link = link if hasattr(callback, link) else "_torchdynamo_orig_callable"
        while hasattr(callback, link):
            callback = getattr(callback, link)
        region = getattr(_eval_frame, "get_eval_frame_isolate_recompiles_id", int)()
        self.code, self.key, self.caller = code, (callback, region), _position(caller)


class _Current(threading.local):
    request: _Request | None = None


_current = _Current()
# The last compile, if nobody has waited for it yet: its thread, its caller, its code and its manager's id.
_last_compile: list[tuple[int, object, CodeType, int]] = []


def _position(frame: FrameType | None) -> object:
    return frame and (id(frame), frame.f_lasti)


def _await_last_entry() -> None:
    """Dynamo adds an entry just after it has released the compile lock."""
    thread, caller, code, manager_id = _last_compile.pop()
    deadline = time.monotonic() + ENTRY_SECONDS
    while thread != threading.get_ident() and time.monotonic() < deadline:
        in_the_call = caller in map(_position, threads.stacks().get(thread, []))
        if not in_the_call or any(id(manager) == manager_id for _, manager in _entries(code)):
            return
        time.sleep(0.0005)


def _manager_field(holder: Any) -> str:
    return "check_fn" if hasattr(holder, "check_fn") else "guard_manager"


def _manager(holder: Any) -> Any:
    return getattr(holder, _manager_field(holder))


def _guarded(result: Any) -> Any:
    """The GuardedCode in a callback's result, if it has one."""
    guarded = getattr(result, "guarded_code", result)
    return guarded if hasattr(guarded, "code") else None


def _with(result: Any, code: CodeType | None, manager: Any) -> Any:
    guarded = _guarded(result)
    changed = dataclasses.replace(guarded, code=code, **{_manager_field(guarded): manager})
    return changed if guarded is result else dataclasses.replace(result, guarded_code=changed)


def _entries(code: CodeType) -> list[tuple[CodeType, Any]]:
    return [(entry.code, _manager(entry)) for entry in _eval_frame._debug_get_cache_entry_list(code)]


def _is_twin(manager: Any) -> bool:
    return hasattr(manager, ORIGIN) and manager in getattr(manager, ORIGIN).twins


def _reuse(request: _Request, frame: Any) -> Any:
    """A result that runs code already compiled for this call, or None."""
    # With guard collectives, a rank whose guards pass has to recompile along with the others.
    if getattr(sys.modules.get("torch._dynamo.distributed"), "_GUARD_PG", None) is not None:
        return None
    for code, manager in _entries(request.code):
        origin = getattr(manager, ORIGIN, None)
        if origin and origin.key == request.key and not _is_twin(manager) and manager.check(frame.f_locals):
            twin = copy.copy(manager)
            origin.twins.add(twin)
            return _with(origin.blank, code, twin)
    return None


def apply(edits: Edits) -> None:
    dynamo, checker = sys.modules[DYNAMO], sys.modules["torch._dynamo.guards"].CheckFunctionManager
    stock_callback, stock_convert = dynamo.CatchErrorsWrapper.__call__, dynamo.ConvertFrameAssert.__call__
    stock_size, stock_invalidate = dynamo.compute_cache_size, checker.invalidate

    @edits.replace(dynamo.CatchErrorsWrapper, "__call__")
    def callback(self: Any, frame: Any, cache_entry: Any, frame_state: Any) -> Any:
        request, outer = _Request(self, frame.f_code, sys._getframe().f_back), _current.request
        try:
            _current.request = request
            # Looking before the lock as well keeps a warm call from waiting for anyone's compile.
            return _reuse(request, frame) or stock_callback(self, frame, cache_entry, frame_state)
        finally:
            _current.request = outer

    @edits.replace(dynamo.ConvertFrameAssert, "__call__")
    def convert(self: Any, frame: Any, *args: Any, skip: int = 0) -> Any:
        request = _current.request
        if request is None or request.code is not frame.f_code:
            return stock_convert(self, frame, *args, skip=skip + 1)
        if _last_compile:
            _await_last_entry()
        if reused := _reuse(request, frame):
            return reused
        result = stock_convert(self, frame, *args, skip=skip + 1)
        if guarded := _guarded(result):
            setattr(_manager(guarded), ORIGIN, _Origin(request, result))
            _last_compile[:] = [(threading.get_ident(), request.caller, request.code, id(_manager(guarded)))]
        return result

    @edits.replace(dynamo, "compute_cache_size")
    def compute_cache_size(frame: Any, entries: Any, *total: int) -> Any:
        if isinstance(entries, list):
            twins = sum(_is_twin(manager) for _, manager in _entries(frame.f_code))
            kept = [entry for entry in entries if not _is_twin(_manager(entry))]
            return stock_size(frame, kept, *(count - twins for count in total))
        chain = None
        while entries is not None:  # A linked list, before torch 2.13.
            if not _is_twin(manager := _manager(entries)):
                chain = SimpleNamespace(check_fn=manager, guard_manager=manager, next=chain)
            entries = entries.next
        return stock_size(frame, chain)

    @edits.replace(checker, "invalidate")
    def invalidate(self: Any, *args: Any, **kwargs: Any) -> None:
        origin = getattr(getattr(self, _manager_field(self), None), ORIGIN, None)
        for twin in list(origin.twins) if origin else ():
            stock_invalidate(SimpleNamespace(check_fn=twin, guard_manager=twin), *args, **kwargs)
        stock_invalidate(self, *args, **kwargs)


PATCH = Patch(
    "compile-once",
    [
        Target(f"{DYNAMO}:CatchErrorsWrapper.__call__", "self, frame, cache_entry, frame_state"),
        Target(f"{DYNAMO}:ConvertFrameAssert.__call__", "self, frame, cache_entry, hooks, frame_state, skip"),
        Target(
            f"{DYNAMO}:compute_cache_size",
            "frame, (cache_entry|cache_entries, total_cache_entries_all_regions)",
        ),
        Target("torch._dynamo.guards:CheckFunctionManager.invalidate", "self(, obj_str)?"),
    ],
    apply,
)
