"""Without the GIL, keeps Dynamo's frame evaluator installed while threads' compiled calls overlap.

Symptom: on free-threaded Python, a warm call now and then runs eagerly, and two threads make fewer calls than one.
Cause: Dynamo's C code counts the threads that need its frame evaluator, with no lock, and removes the evaluator
    when the count is zero. Python also stops every thread each time that an evaluator is installed or removed.
Upstream: no report known.
Remove: when the count is atomic, and a call no longer removes the evaluator.

The count has no Python interface, so this writes to it through ctypes, once a trial has shown where it is.
"""

from __future__ import annotations

import ctypes
import sys
import threading
import weakref
from contextlib import suppress
from typing import Any

import torch

from torchfix_fx.editing import AroundHook, Edits, Target
from torchfix_fx.errors import StandDown
from torchfix_fx.isolation import forks
from torchfix_fx.native import mutex, thread_id

MODULE = "torch._dynamo.eval_frame"
OUT_OF_REACH = 2**30  # Lost updates can't bring this down to zero.
LINGER_SECONDS = 0.1  # Between busy threads' calls, removing the evaluator costs more than it saves.
EFFECTS = [
    "Without the GIL, writes to Dynamo's count of working threads, in C, while compiled calls overlap.",
    "After such calls, starts a thread that puts the count right 0.1 s later.",
]
c_api = torch._C._dynamo.eval_frame


class _Call:
    """A compiled call that is under way. torch calls it at the end."""

    def __init__(self, keeper: _Keeper) -> None:
        self.keeper, self.thread = keeper, thread_id()

    def __call__(self) -> None:
        self.keeper.end(self)


class _Keeper:
    """torch calls it as each compiled call begins."""

    def __init__(self) -> None:
        self.count, self.is_keeping = _find_count(), False
        self.calls = weakref.WeakSet[_Call]()  # An interrupt can keep torch from ending one.
        self.timer: threading.Timer | None = None

    def __call__(self) -> _Call:
        call = _Call(self)
        with mutex:
            if self.calls and (self.is_keeping or any(each.thread != call.thread for each in self.calls)):
                self.count.value, self.is_keeping = OUT_OF_REACH, True
            self.calls.add(call)
        return call

    def end(self, call: _Call) -> None:
        with mutex:
            self.calls.discard(call)
            if not self.is_keeping or self.calls or self.timer is not None:
                return
            timer = self.timer = threading.Timer(LINGER_SECONDS, self.let_go)
        timer.name, timer.daemon = "torchfix-fx-evaluator", True
        with suppress(RuntimeError):  # The interpreter is shutting down.
            timer.start()

    def let_go(self) -> None:
        """The evaluator slows every Python call, so it goes once no compiled call is under way."""
        with mutex:
            self.timer = None
            if self.is_keeping and not self.calls:
                self.count.value, self.is_keeping = 0, False
                c_api.set_eval_frame(c_api.set_eval_frame(False))  # From one to zero, which removes it.

    def forget_lost_threads(self) -> None:
        self.calls = weakref.WeakSet(call for call in self.calls if call.thread == thread_id())
        self.let_go()


def _find_count() -> ctypes.c_int:
    """It is all the state that the C module has."""
    state_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object)(("PyModule_GetState", ctypes.pythonapi))
    if address := state_of(c_api):
        count = ctypes.c_int.from_address(address)
        callback = c_api.set_eval_frame(None)
        idle = count.value
        c_api.set_eval_frame(False)
        working = count.value
        c_api.set_eval_frame(callback)
        if (idle, working) == (0, 1):
            return count
    raise StandDown("Dynamo's count of working threads is not where it was, or is in use")


def apply(edits: Edits) -> None:
    keeper = _Keeper()
    edits.register(forks.after_fork, keeper.forget_lost_threads)

    @edits.surround(sys.modules[MODULE]._TorchDynamoContext.__init__)
    def follow_calls(self: Any) -> AroundHook:
        yield
        self.enter_exit_hooks.append(keeper)


TARGETS = [
    Target(f"{MODULE}:_TorchDynamoContext.__init__", "self, callback.*"),
    Target("torch:_C._dynamo.eval_frame.set_eval_frame"),
]
