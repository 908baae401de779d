"""Keeps a compile from rewinding torch's random streams under other threads, unless they were seeded.

Symptom: two requests sample the same tokens, when the first ran during another thread's compile.
Cause: a compile saves the streams and restores them, to hide the numbers that it draws itself.
Upstream: no report known.
Remove: when the compiler draws from streams of its own.

Nothing says which thread drew a number. But a program that has never seeded a stream, nor read its state,
can't tell whether the compiler's draws were hidden. For such a stream, the rewind is skipped if another thread
has run meanwhile. Every other stream is treated as on stock torch, unless random-streams is on.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import torch

from torchfix_fx.editing.declaration import Target
from torchfix_fx.editing.edits import Edits
from torchfix_fx.editing.hooks import Steps
from torchfix_fx.hook import ThreadLocal
from torchfix_fx.isolation.cpu_clocks import Clocks
from torchfix_fx.patches.dynamo import seed_watch

DYNAMO, UTILS = "torch._dynamo.convert_frame", "torch._dynamo.utils"


class _Saves(ThreadLocal):
    def __init__(self) -> None:
        self.open: list[Clocks] = []


_saves = _Saves()
_states_read: set[str] = set()  # The device types whose state the program has asked for.
# Tests of whether a device type's stream may go without its rewind.
may_move: list[Callable[[str], bool]] = []


def others_ran() -> bool:
    """Whether another thread has run since this one's compile saved the streams."""
    return bool(_saves.open and _saves.open[-1].moved())


def _watch_others() -> Steps:
    _saves.open.append(Clocks())
    try:
        yield
    finally:
        _saves.open.pop()


def _nobody_can_tell(device_type: str) -> bool:
    return device_type not in _states_read and seed_watch.is_unseeded(device_type)


def _careful_rewind(edits: Edits, device_type: str, streams: Any) -> Callable[..., None]:
    @edits.surround(streams.get_rng_state)
    def note_read() -> Steps:
        if not _saves.open:
            _states_read.add(device_type)
        yield

    def rewind(state: Any, *device: object) -> None:
        if _saves.open and any(test(device_type) for test in may_move):
            with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
                is_unmoved = torch.equal(streams.get_rng_state(*device), state)
            # Even a needless rewind would take back a draw that another thread makes just before it.
            if is_unmoved or others_ran():
                return
        streams.set_rng_state(state, *device)

    return rewind


def apply(edits: Edits) -> None:
    dynamo, utils = sys.modules[DYNAMO], sys.modules[UTILS]
    edits.register(may_move, _nobody_can_tell)
    rewinds = {
        "torch.random.set_rng_state": _careful_rewind(edits, "cpu", torch.random),
        "torch.cuda.set_rng_state": _careful_rewind(edits, "cuda", torch.cuda),
    }
    edits.redirect(utils.preserve_rng_state, rewinds)
    edits.redirect(dynamo.preserve_global_state, rewinds)
    for saver in (utils.preserve_rng_state, dynamo.ConvertFrameAssert.__call__):
        edits.surround(saver)(_watch_others)
    if hasattr(dynamo, "fullgraph_capture"):
        edits.surround(dynamo.fullgraph_capture)(_watch_others)


TARGETS = [
    Target(f"{DYNAMO}:preserve_global_state", "fn"),
    Target(f"{DYNAMO}:ConvertFrameAssert.__call__", "self, frame, cache_entry, hooks, frame_state, skip"),
    Target(f"{UTILS}:preserve_rng_state", "(device_type, device_index)?"),
    Target("torch.random:get_rng_state", ""),
    Target("torch.cuda:get_rng_state", "device"),
]
