"""Lets other patches decide what becomes of Dynamo's rewind of Python's `random` module.

Symptom: none by itself. random-streams and background-worker use it.
Cause: Dynamo saves the state of `random` and restores it, which takes back what other threads have drawn meanwhile.
Upstream: not a fault of torch.
Remove: with the last patch that needs it.

Up to torch 2.11 a compile does that, in Python. From 2.12, C++ does it around every call of Dynamo's callback.
"""

import random
import sys
from collections.abc import Callable
from typing import Any

from torchfix_fx.editing import Edits, Target, mentions
from torchfix_fx.native import ThreadLocal

DYNAMO = "torch._dynamo.convert_frame"


class _ThisThread(ThreadLocal):
    never_rewinds = False
    # A hook on the callback sets this as it ends. It is called in place of the rewind that C++ makes next.
    in_place_of_the_next: Callable[[], object] | None = None


this_thread = _ThisThread()


def are_made_by_cpp() -> bool:
    return not mentions(sys.modules[DYNAMO].preserve_global_state, "random.setstate")


def apply(edits: Edits) -> None:
    stock_setstate = random.setstate

    @edits.replace(random, "setstate")
    def setstate(state: tuple[Any, ...]) -> None:
        replacement, this_thread.in_place_of_the_next = this_thread.in_place_of_the_next, None
        if replacement is not None:
            replacement()
        elif not this_thread.never_rewinds:
            stock_setstate(state)


TARGETS = [Target(f"{DYNAMO}:preserve_global_state", "fn")]
