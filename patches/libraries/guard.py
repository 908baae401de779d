"""Puts the lazily built cache that an entry of TORCHFIX_FX_GUARD names under a lock."""

import inspect
import sys
from contextlib import suppress
from types import FunctionType, SimpleNamespace
from typing import Any

import torch
import wrapt

from torchfix_fx.editing import Edits, Target
from torchfix_fx.errors import StandDown
from torchfix_fx.isolation import lock_order
from torchfix_fx.isolation.locks import Lock


def row(name: str) -> SimpleNamespace:
    """The patch's code for one `module:function` entry."""
    getter = name.removeprefix("guard:")

    def apply(edits: Edits) -> None:
        module, _, path = getter.partition(":")
        owner, attribute, _ = wrapt.resolve_path(sys.modules[module], path)
        _lock_calls(edits, owner, attribute)

    return SimpleNamespace(__doc__=__doc__, TARGETS=[Target(getter)], apply=apply)


def _lock_calls(edits: Edits, owner: object, name: str) -> None:
    declared, lock = (
        inspect.getattr_static(owner, name),
        Lock(lock_order.CACHE_GETTER, f"the cache getter {name}"),
    )
    getter = declared.__func__ if isinstance(declared, classmethod) else getattr(owner, name)
    if not callable(getter) or isinstance(getter, type):
        raise StandDown(f"{name} is not a function; for a class, name one of its methods")

    # A decorator may be the cache itself, so a decorated getter is wrapped, as is one without source.
    if type(getter) is FunctionType and not hasattr(getter, "__wrapped__") and getter.__name__ == name:
        with suppress(StandDown):
            return edits.surround(getter)(lock.around())

    # A plain function, because Dynamo silently skips a wrapt.FunctionWrapper in compiled code.
    @edits.replace(owner, name, everywhere=not isinstance(owner, type), traced=True)
    def locked(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():  # Dynamo can't trace a lock, and holds its own.
            return getter(*args, **kwargs)
        with lock.hold(patch=edits.patch):
            return getter(*args, **kwargs)

    for method in ("cache_clear", "cache_info"):  # Of functools.lru_cache.
        if hasattr(getter, method):
            setattr(locked, method, getattr(getter, method))
    return None
