"""Lends a symbolic trace's hooks to the threads that the traced code hands its proxies to.

A call with a tracer's proxies is part of that trace, whichever thread makes it.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from torchfix_fx.isolation import frames, stand_ins, threads
from torchfix_fx.isolation.stand_ins import Cover, Slot

_at_work: dict[int, ModuleCallCover] = {}  # By the tracer's id.


class ModuleCallCover(Cover):
    """The cover of nn.Module.__call__, which lasts as long as its trace."""

    def __init__(self, owner: type, name: str, hook: Callable[..., Any]) -> None:
        super().__init__(owner, name, hook)
        self.tracer = _symbolic_tracer_of(hook)

    def patch(self) -> None:
        super().patch()
        if self.tracer is not None:
            _at_work[id(self.tracer)] = self

    def revert(self) -> None:
        _at_work.pop(id(self.tracer), None)
        super().revert()


def _symbolic_tracer_of(hook: Any) -> Any:
    """The tracer that a hook calls, unless it is make_fx's, which passes no proxies around."""
    if not getattr(hook, "__closure__", None) or "self" not in hook.__code__.co_freevars:
        return None
    tracer = hook.__closure__[hook.__code__.co_freevars.index("self")].cell_contents
    return None if any(kind.__name__ == "PythonKeyTracer" for kind in type(tracer).__mro__) else tracer


def lend(slot: Slot, instance: object) -> Any:
    """What a thread with no cover of this slot should call, or None for the original."""
    if not _at_work or threads.is_compiling_here():
        return None
    if slot.owner is stand_ins.MATH:
        return _math_function_for_caller(slot)
    if isinstance(slot.owner, type) and not (slot.name == "__call__" and _is_being_traced(instance)):
        return None

    def call(*args: Any, **kwargs: Any) -> Any:
        with stand_ins.viewing_as(_lender_of(args, kwargs) or stand_ins.own.viewer):
            return slot.seen()(*args, **kwargs)

    return call


def _math_function_for_caller(slot: Slot) -> Any:
    """math must hand out its own functions, which torch tests by identity, unless the caller has proxies."""
    proxy_class, caller = sys.modules["torch.fx.proxy"].Proxy, next(frames.callers(), None)
    values = list(caller.f_locals.values()) if caller else []
    lender = _lender_of([value for value in values if issubclass(type(value), proxy_class)])
    if lender is None:
        return None
    with stand_ins.viewing_as(lender):
        return slot.seen()


def _is_being_traced(module: object) -> bool:
    if type(module).__hash__ is None:
        return False
    traced = (getattr(cover.tracer, "submodule_paths", None) or () for cover in list(_at_work.values()))
    return any(module in modules for modules in traced)


def _lender_of(*arguments: object) -> object:
    proxy = sys.modules["torch.fx._symbolic_trace"]._find_proxy(*arguments)
    cover = None if proxy is None else _at_work.get(id(proxy.tracer))
    return cover and cover.viewer
