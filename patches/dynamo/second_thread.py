"""Notices when a second thread makes a compiled call. Until then, patches that alter torch's logic do nothing.

Symptom: none on stock torch. Without this, those patches would also act in a program with one thread.
Cause: nothing in torch records which threads use it.
Upstream: not a fault of torch.
Remove: with the last patch that needs it.
"""

import sys
from collections.abc import Callable

from torchfix_fx.editing import Contained, Edits, Target, mentions
from torchfix_fx.isolation import compiling_threads
from torchfix_fx.native import ThreadLocal, mutex

GUARD, EVAL_FRAME = "torch._dynamo.mutation_guard", "torch._dynamo.eval_frame"

_listeners: tuple[Callable[[], object], ...] = ()
_name = "Module"  # A global that each compiled call reads as it begins, and that nothing else there reads.


class _OnFirstCall:
    def __get__(self, visitor: "_Visitor", owner: type) -> object:
        value = getattr(sys.modules[GUARD], _name)
        with Contained("second-thread"):
            if compiling_threads.enter():
                vars(visitor)[_name] = value  # Later calls find it there, and run no Python.
        return value


def _on_every_call(visitor: "_Visitor") -> object:
    with Contained("second-thread"):
        compiling_threads.enter()
        for listener in _listeners:
            listener()
    return getattr(sys.modules[GUARD], _name)


def listen(listener: Callable[[], object]) -> None:
    """Call this at the start of every compiled call. With no listener, that costs nothing."""
    global _listeners
    with mutex:
        _listeners += (listener,)
        setattr(_Visitor, _name, property(_on_every_call))


def stop_listening(listener: Callable[[], object]) -> None:
    global _listeners
    with mutex:
        _listeners = tuple(each for each in _listeners if each is not listener)
        if not _listeners:
            setattr(_Visitor, _name, _OnFirstCall())


class _Visitor(ThreadLocal):
    """Compiled calls now fetch that global from here."""


def apply(edits: Edits) -> None:
    global _name
    begin_call = sys.modules[EVAL_FRAME].OptimizeContext.__init__
    if mentions(begin_call, "GenerationTracker"):  # From torch 2.16.
        _name = "GenerationTracker"
    else:
        begin_call = sys.modules[GUARD].install_generation_tagging_init
    setattr(_Visitor, _name, property(_on_every_call) if _listeners else _OnFirstCall())
    edits.redirect_to(begin_call, _Visitor(), {_name: _name})


TARGETS = [
    Target(f"{GUARD}:GenerationTracker.generation"),
    Target(f"{EVAL_FRAME}:OptimizeContext.__init__", "self, callback.*"),
    Target(f"{GUARD}:install_generation_tagging_init", ""),
]
