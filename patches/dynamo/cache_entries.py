"""Reads Dynamo's cache, whose fields have other names in torch 2.5, and revives code without freeing it."""

from __future__ import annotations

import sys
import weakref
from types import CodeType
from typing import NamedTuple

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


def revive(code: CodeType) -> None:
    """Give the code all that freeing its entries would: its whole limits again, and another try if it was skipped."""
    for entry in entries_of(code):
        stop_counting(entry.manager)
    revived[id(code)] = code
    c_api = torch._C._dynamo.eval_frame
    if hasattr(c_api, "set_code_exec_strategy"):  # From torch 2.7.
        default = c_api._FrameAction.DEFAULT
        c_api.set_code_exec_strategy(code, c_api._FrameExecStrategy(default, default))
