"""Keeps a compile from rewinding a seeded stream, or Python's random module, under other threads. Opt-in.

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
from typing import Any, NamedTuple

from torchfix_fx.editing import AroundHook, Edits, Target, mentions
from torchfix_fx.isolation.cpu_clocks import Clocks
from torchfix_fx.native import ThreadLocal
from torchfix_fx.patches.dynamo import unseeded_streams

DYNAMO = "torch._dynamo.convert_frame"


class _Start(NamedTuple):
    clocks: Clocks
    state: tuple[Any, ...]


class _Own(ThreadLocal):
    last_callback: _Start | None = None


def _rewind(state: tuple[Any, ...]) -> None:
    if random.getstate() != state and not unseeded_streams.others_ran():
        random.setstate(state)


def apply(edits: Edits) -> None:
    dynamo = sys.modules[DYNAMO]
    if mentions(dynamo.preserve_global_state, "random.setstate"):
        edits.redirect(dynamo.preserve_global_state, {"random.setstate": _rewind})
    else:
        _intercept_rewind_from_cpp(edits, dynamo)


def _intercept_rewind_from_cpp(edits: Edits, dynamo: Any) -> None:
    """From torch 2.12, C++ calls random.setstate right after Dynamo's callback returns."""
    stock_setstate, own = random.setstate, _Own()

    @edits.surround(dynamo.CatchErrorsWrapper.__call__)
    def note_state() -> AroundHook:
        # Later than C++ saved it, so past others' draws in between.
        start = _Start(Clocks(), random.getstate())
        try:
            yield
        finally:
            own.last_callback = start

    @edits.replace(random, "setstate")
    def setstate(state: tuple[Any, ...]) -> None:
        start, own.last_callback = own.last_callback, None
        if start is None:
            stock_setstate(state)
        elif random.getstate() != start.state and not start.clocks.moved():
            stock_setstate(start.state)


TARGETS = [
    Target(f"{DYNAMO}:preserve_global_state", "fn"),
    Target(f"{DYNAMO}:CatchErrorsWrapper.__call__", "self, frame, cache_entry, frame_state"),
]
