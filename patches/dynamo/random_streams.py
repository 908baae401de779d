"""Keeps a compile from rewinding a seeded stream, or Python's random module, under other threads.

Symptom: a seeded torch.rand, or random.random, hands out the same numbers twice while another thread compiles.
Cause: a compile saves the streams and restores them, to hide the numbers that it draws itself.
Upstream: no report known.
Remove: when the compiler draws from streams of its own.

For torch's streams it brings in own-streams, with which the compiler draws from a copy. That is exact. For Python's,
nothing says which thread drew a number. So that rewind is skipped whenever another thread has used the CPU, and then
numbers that the compiler drew do move the stream.
"""

import random
import sys
from typing import Any

from torchfix_fx.editing import AroundHook, Edits, Target
from torchfix_fx.isolation.cpu_clocks import Clocks
from torchfix_fx.patches.dynamo import python_rewinds, unseeded_streams

DYNAMO = "torch._dynamo.convert_frame"


def _rewind(state: tuple[Any, ...]) -> None:
    if random.getstate() != state and not unseeded_streams.others_ran():
        random.setstate(state)


def _around_the_callback() -> AroundHook:
    # Later than C++ saved it, so past others' draws in between.
    clocks, state, this_thread = Clocks(), random.getstate(), python_rewinds.this_thread

    def rewind() -> None:
        if random.getstate() != state and not clocks.moved():
            random.setstate(state)

    try:
        yield
    finally:
        this_thread.in_place_of_the_next = rewind


def apply(edits: Edits) -> None:
    dynamo = sys.modules[DYNAMO]
    if python_rewinds.are_made_by_cpp():
        python_rewinds.intercept()
        edits.surround(dynamo.CatchErrorsWrapper.__call__)(_around_the_callback)
    else:
        edits.redirect(dynamo.preserve_global_state, {"random.setstate": _rewind})


TARGETS = [
    Target(f"{DYNAMO}:preserve_global_state", "fn"),
    Target(f"{DYNAMO}:CatchErrorsWrapper.__call__", "self, frame, cache_entry, frame_state"),
]
