"""Puts the lazily built cache that an entry of TORCHFIX_FX_GUARD names under a lock."""

from __future__ import annotations

import inspect
import sys
from contextlib import suppress
from types import FunctionType, SimpleNamespace
from typing import Any

import torch
import wrapt

from torchfix_fx.editing.declaration import Target
from torchfix_fx.editing.edits import Edits
from torchfix_fx.editing.hooks import Steps
from torchfix_fx.errors import StandDown
from torchfix_fx.isolation import waits


def configured(getter: str) -> SimpleNamespace:
    """The patch's code for one `module:function` entry."""

    def apply(edits: Edits) -> None:
        module, _, path = getter.partition(":")
        owner, name, _ = wrapt.resolve_path(sys.modules[module], path)
        _lock_calls(edits, owner, name)

    return SimpleNamespace(TARGETS=[Target(getter)], apply=apply)


def _lock_calls(edits: Edits, owner: object, name: str) -> None:
    declared, lock = inspect.getattr_static(owner, name), waits.Lock()
    getter = declared.__func__ if isinstance(declared, classmethod) else getattr(owner, name)
    if not callable(getter) or isinstance(getter, type):
        raise StandDown(f"{name} is not a function; for a class, name one of its methods")

    def take_turns() -> Steps:
        with waits.turn(lock, f"the cache getter {name}"):
            yield

    # A decorator may be the cache itself, so a decorated getter is wrapped, as is one without source.
    if type(getter) is FunctionType and not hasattr(getter, "__wrapped__") and getter.__name__ == name:
        with suppress(StandDown):
            return edits.surround(getter)(take_turns)

    # A plain function, because Dynamo silently skips a wrapt.FunctionWrapper in compiled code.
    @edits.replace(owner, name, everywhere=not isinstance(owner, type))
    def locked(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():  # Dynamo can't trace a lock, and holds its own.
            return getter(*args, **kwargs)
        with waits.turn(lock, f"the cache getter {name}"):
            return getter(*args, **kwargs)

    for method in ("cache_clear", "cache_info"):  # Of functools.lru_cache.
        if hasattr(getter, method):
            setattr(locked, method, getattr(getter, method))
    return None
