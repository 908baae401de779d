"""Dynamo's cache of compiled code: reading it, answering a miss without a compile, and reviving code."""

from __future__ import annotations

import sys
import weakref
from types import CodeType, SimpleNamespace
from typing import Any, NamedTuple

import torch

from torchfix_fx.patches.dynamo.shapes import GuardManager

_UNCOUNTED = "_torchfix_fx_uncounted"
# By id. Only Dynamo's callback can reach a code's count of compiles, so compile-once clears it there.
revived: weakref.WeakValueDictionary[int, CodeType] = weakref.WeakValueDictionary()


class Entry(NamedTuple):
    code: CodeType
    manager: GuardManager


def entries_of(code: CodeType) -> list[Entry]:
    entries = torch._C._dynamo.eval_frame._debug_get_cache_entry_list(code)
    return [Entry(entry.code, manager_of(entry)) for entry in entries]


def manager_field(holder: object) -> str:
    """It has another name in torch 2.5."""
    return "check_fn" if hasattr(holder, "check_fn") else "guard_manager"


def manager_of(holder: object) -> GuardManager:
    return getattr(holder, manager_field(holder))


def stop_counting(manager: object) -> None:
    """Have compile-once leave this entry out of the recompile limits."""
    setattr(manager, _UNCOUNTED, True)


def is_counted(manager: object) -> bool:
    return not hasattr(manager, _UNCOUNTED)


def run_uncompiled() -> object:
    """The callback's result for "run this one call as it is". Before torch 2.7 it also holds for later calls."""
    result = getattr(sys.modules["torch._dynamo.convert_frame"], "ConvertFrameReturn", None)
    return result and result(apply_to_code=False)


def run_eagerly_once() -> Any:
    """Like run_uncompiled, for the frame and all that it calls. It needs torch 2.7."""
    eval_frame, types = torch._C._dynamo.eval_frame, sys.modules["torch._dynamo.types"]
    # From torch 2.12, a call with fullgraph=True raises unless it has counted a compiled frame.
    if set_count := getattr(eval_frame, "set_fullgraph_compiled_frame_count", None):
        count = set_count(-1)
        set_count(count or 1)
    skip_all = types.FrameExecStrategy(types.FrameAction.SKIP, types.FrameAction.SKIP)
    return types.ConvertFrameReturn(skip_all, apply_to_code=False)


def link(callback: object, backend: object) -> None:
    """C++ follows this link to the backend whose entries a callback may use. It has another name up to torch 2.8."""
    vars(callback).update(_torchdynamo_orig_backend=backend, _torchdynamo_orig_callable=backend)


def revive(code: CodeType) -> None:
    """Give the code all that freeing its entries would: its whole limits again, and another try if it was skipped."""
    for entry in entries_of(code):
        stop_counting(entry.manager)
    revived[id(code)] = code
    c_api = torch._C._dynamo.eval_frame
    if hasattr(c_api, "set_code_exec_strategy"):  # From torch 2.7.
        default = c_api._FrameAction.DEFAULT
        c_api.set_code_exec_strategy(code, c_api._FrameExecStrategy(default, default))


def retire(code: CodeType) -> list[GuardManager]:
    """A reset of this code that frees no entry. Returns their guards, which another thread may be evaluating."""
    managers = [entry.manager for entry in entries_of(code)]
    for manager in managers:
        holder = SimpleNamespace(guard_manager=manager)
        sys.modules["torch._dynamo.guards"].CheckFunctionManager.invalidate(holder, "Dynamo's cache")
    revive(code)
    return managers
