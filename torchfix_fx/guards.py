"""Puts other people's lazily built flex_attention caches under a lock."""

from __future__ import annotations

import inspect
import sys
from typing import Any

import torch

from torchfix_fx import threads
from torchfix_fx.edits import Edits
from torchfix_fx.patch import Patch, Target


def guard_patch(getter: str) -> Patch:
    """The patch for one `module:function` entry of TORCHFIX_FX_GUARD."""

    def apply(edits: Edits) -> None:
        import wrapt  # Loading it takes longer than everything else that `import torch` pays for.

        module, _, path = getter.partition(":")
        owner, name, _ = wrapt.resolve_path(sys.modules[module], path)
        lock_calls(edits, owner, name, threads.new_lock())

    return Patch(f"guard:{getter}", [Target(getter)], apply)


def lock_calls(edits: Edits, owner: Any, name: str, lock: Any) -> None:
    """Let one thread at a time into a function or method."""
    declared = inspect.getattr_static(owner, name)
    getter = declared.__func__ if isinstance(declared, classmethod) else getattr(owner, name)
    if not callable(getter) or isinstance(getter, type):
        raise LookupError(f"{name} is not a function; for a class, name one of its methods")

    # A plain function, because Dynamo silently skips a wrapt.FunctionWrapper in compiled code.
    @edits.replace(owner, name, everywhere=not isinstance(owner, type))
    def locked(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():  # Dynamo can't trace a lock, and holds its own.
            return getter(*args, **kwargs)
        with threads.turn(lock, f"the cache getter {name}"):
            return getter(*args, **kwargs)

    for method in ("cache_clear", "cache_info"):  # Of functools.lru_cache.
        if hasattr(getter, method):
            setattr(locked, method, getattr(getter, method))
