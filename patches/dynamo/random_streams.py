"""Keeps a compile from rewinding the random streams that other threads are drawing from. Opt-in.

Symptom: torch.rand and random.random hand out the same numbers twice while another thread compiles.
Cause: a compile saves the streams and restores them, to hide the numbers that it draws itself.
Upstream: no report known.
Remove: when the compiler draws from streams of its own.

Nothing says which thread drew a number. So the rewind is skipped whenever another thread has used the CPU,
and then numbers that the compiler drew do move a seeded stream. That is why this is opt-in.
"""

from __future__ import annotations

import random
import sys
from collections.abc import Callable
from typing import Any

import torch

from torchfix_fx.editing.declaration import Target
from torchfix_fx.editing.edits import Edits
from torchfix_fx.editing.functions import mentions
from torchfix_fx.editing.hooks import Steps
from torchfix_fx.hook import ThreadLocal
from torchfix_fx.patches.dynamo.cpu_clocks import Clocks

DYNAMO, UTILS = "torch._dynamo.convert_frame", "torch._dynamo.utils"


class _Saves(ThreadLocal):
    def __init__(self) -> None:
        self.open: list[Clocks] = []
        self.last_callback: tuple[Clocks, object] | None = None


_saves = _Saves()


def _watch_others() -> Steps:
    _saves.open.append(Clocks())
    try:
        yield
    finally:
        _saves.open.pop()


def _same(one: Any, other: Any) -> bool:
    if not isinstance(one, torch.Tensor):
        return bool(one == other)
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
        return bool(torch.equal(one, other))


def _careful(get_state: Callable[..., object], set_state: Callable[..., object]) -> Callable[..., None]:
    def rewind(state: object, *device: object) -> None:
        # Even a needless rewind would take back a draw that another thread makes just before it.
        if not _same(get_state(*device), state) and not (_saves.open and _saves.open[-1].have_moved()):
            set_state(state, *device)

    return rewind


def apply(edits: Edits) -> None:
    dynamo, utils = sys.modules[DYNAMO], sys.modules[UTILS]
    rewinds = {
        "torch.random.set_rng_state": _careful(torch.random.get_rng_state, torch.random.set_rng_state),
        "torch.cuda.set_rng_state": _careful(torch.cuda.get_rng_state, torch.cuda.set_rng_state),
    }
    edits.redirect(utils.preserve_rng_state, rewinds)
    edits.surround(utils.preserve_rng_state)(_watch_others)
    if mentions(dynamo.preserve_global_state, "random.setstate"):
        rewinds = {**rewinds, "random.setstate": _careful(random.getstate, random.setstate)}
    else:
        _intercept_rewind_from_cpp(edits, dynamo)
    edits.redirect(dynamo.preserve_global_state, rewinds)
    edits.surround(dynamo.ConvertFrameAssert.__call__)(_watch_others)
    if hasattr(dynamo, "fullgraph_capture"):
        edits.surround(dynamo.fullgraph_capture)(_watch_others)


def _intercept_rewind_from_cpp(edits: Edits, dynamo: Any) -> None:
    """From torch 2.12, C++ calls random.setstate right after Dynamo's callback returns."""
    stock_setstate = random.setstate

    @edits.surround(dynamo.CatchErrorsWrapper.__call__)
    def note_state() -> Steps:
        start = (Clocks(), random.getstate())  # Later than C++ saved it, so past others' draws in between.
        try:
            yield
        finally:
            _saves.last_callback = start

    @edits.replace(random, "setstate")
    def setstate(state: Any) -> None:
        if _saves.last_callback is not None:
            (clocks, state), _saves.last_callback = _saves.last_callback, None
            if random.getstate() == state or clocks.have_moved():
                return
        stock_setstate(state)


TARGETS = [
    Target(f"{DYNAMO}:preserve_global_state", "fn"),
    Target(f"{DYNAMO}:CatchErrorsWrapper.__call__", "self, frame, cache_entry, frame_state"),
    Target(f"{UTILS}:preserve_rng_state", "(device_type, device_index)?"),
]
