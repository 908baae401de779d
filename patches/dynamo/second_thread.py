"""Notices each thread's first compiled call, so that the patches that alter torch's logic can stay dormant.

Symptom: none on stock torch.
Cause: nothing in torch records which threads use it.
Upstream: not a fault of torch.
Remove: with the last patch that needs it.
"""

import importlib
import sys
from collections.abc import Callable
from typing import Any

from torchfix_fx.editing.declaration import Target
from torchfix_fx.editing.edits import Edits
from torchfix_fx.editing.functions import mentions
from torchfix_fx.hook import ThreadLocal
from torchfix_fx.isolation import company, forks

GUARD, EVAL_FRAME = "torch._dynamo.mutation_guard", "torch._dynamo.eval_frame"

_lock = forks.new_lock()
_listeners: tuple[Callable[[], object], ...] = ()


class _OnFirstCall:
    def __get__(self, visitor: "_Visitor", owner: type) -> object:
        tracker = sys.modules[GUARD].GenerationTracker
        if company.enter():
            vars(visitor)["GenerationTracker"] = tracker  # Later calls find it there, and run no Python.
        return tracker


def _on_every_call(visitor: "_Visitor") -> object:
    company.enter()
    for listener in _listeners:
        listener()
    return sys.modules[GUARD].GenerationTracker


def listen(listener: Callable[[], object]) -> None:
    """Call this at the start of every compiled call. With no listener, that costs nothing."""
    global _listeners
    with _lock:
        _listeners += (listener,)
        _Visitor.GenerationTracker = property(_on_every_call)


def stop_listening(listener: Callable[[], object]) -> None:
    global _listeners
    with _lock:
        _listeners = tuple(each for each in _listeners if each is not listener)
        if not _listeners:
            _Visitor.GenerationTracker = _OnFirstCall()


class _Visitor(ThreadLocal):
    """Every compiled call begins by counting on Dynamo's GenerationTracker. It now fetches that from here."""

    GenerationTracker: object = _OnFirstCall()

    def __reduce__(self) -> tuple[Any, ...]:
        return importlib.import_module, (GUARD,)  # cloudpickle saves a compiled function's code.


def apply(edits: Edits) -> None:
    begin_call = sys.modules[EVAL_FRAME].OptimizeContext.__init__
    if not mentions(begin_call, "GenerationTracker"):  # Before torch 2.16.
        begin_call = sys.modules[GUARD].install_generation_tagging_init
    edits.redirect_to(begin_call, _Visitor(), {"GenerationTracker": "GenerationTracker"})


TARGETS = [
    Target(f"{GUARD}:GenerationTracker.generation"),
    Target(f"{EVAL_FRAME}:OptimizeContext.__init__", "self, callback.*"),
    Target(f"{GUARD}:install_generation_tagging_init", ""),
]
