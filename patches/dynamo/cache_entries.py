"""Reads Dynamo's cache, whose fields have other names in torch 2.5."""

from __future__ import annotations

from types import CodeType
from typing import NamedTuple

import torch

from torchfix_fx.patches.dynamo.shapes import GuardManager

_UNCOUNTED = "_torchfix_fx_uncounted"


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


def renew_budget(code: CodeType) -> None:
    """Give the code its whole recompile limit again, as freeing its entries would."""
    for entry in entries_of(code):
        stop_counting(entry.manager)
