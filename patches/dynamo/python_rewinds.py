"""Lets other patches decide what becomes of Dynamo's rewind of Python's `random` module.

Symptom: none on stock torch. Without this, a call that another patch answers would rewind the stream.
Cause: Dynamo saves the state of `random` and restores it, which takes back what other threads have drawn meanwhile.
Upstream: not a fault of torch.
Remove: with the last patch that needs it.

Up to torch 2.11 a compile does that, in Python. From 2.12, C++ does it around every call of Dynamo's callback, and so
also where a patch has a call reach the callback that wouldn't on stock torch. `random.setstate` is replaced only once
a patch first needs that.
"""

import functools
import random
import sys
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

from torchfix_fx.editing import Edits, Target, mentions
from torchfix_fx.native import ThreadLocal, mutex

DYNAMO = "torch._dynamo.convert_frame"
Answer = TypeVar("Answer")
EFFECTS = [
    "Wraps random.setstate, once a call that stock torch would not hand to Dynamo has been answered there."
]


class _ThisThread(ThreadLocal):
    never_rewinds = False
    # A hook on the callback sets this as it ends. It is called in place of the rewind that C++ makes next.
    in_place_of_the_next: Callable[[], object] | None = None
    # C++ holds the callback's answer while it rewinds. If an interrupt or a mock has kept that call from coming
    # here, the answer is gone, and the program's own next call is not mistaken for it.
    answer: Callable[[], object] | None = None


this_thread = _ThisThread()
_replacers: list[Callable[[], None]] = []


@functools.cache
def are_made_by_cpp() -> bool:
    return not mentions(sys.modules[DYNAMO].preserve_global_state, "random.setstate")


def intercept() -> None:
    """Replace `random.setstate`, unless that has been done."""
    with mutex:
        for replace_once in _replacers:
            replace_once()


def skip_the_next(answer: Answer) -> Answer:
    """For Dynamo's callback, as it returns this answer without having traced anything."""
    if are_made_by_cpp():
        intercept()
        this_thread.answer = weakref.ref(answer)
    return answer


def apply(edits: Edits) -> None:
    @functools.cache
    def replace_once() -> None:
        stock_setstate = random.setstate

        @edits.replace(random, "setstate")
        def setstate(state: tuple[Any, ...]) -> None:
            replacement, this_thread.in_place_of_the_next = this_thread.in_place_of_the_next, None
            answer, this_thread.answer = this_thread.answer, None
            if answer is not None and answer() is not None:
                return
            if replacement is not None:
                replacement()
            elif not this_thread.never_rewinds:
                stock_setstate(state)

        setstate.__qualname__ = "setstate"  # So that pickle finds it in `random`.

    are_made_by_cpp()  # Now, before random-streams edits the function that tells.
    edits.register(_replacers, replace_once)


TARGETS = [Target(f"{DYNAMO}:preserve_global_state", "fn")]
