"""Keeps a compile from rewinding torch's random streams under other threads, unless they were seeded.

Symptom: two requests sample the same tokens, when the first ran during another thread's compile.
Cause: a compile saves the streams and restores them, to hide the numbers that it draws itself.
Upstream: no report known.
Remove: when the compiler draws from streams of its own.

Nothing says which thread drew a number. But a program that has never seeded a stream, nor read its state,
can't tell whether the compiler's draws were hidden. For such a stream, the rewind is skipped if another thread
has run meanwhile. Every other stream is treated as on stock torch, unless own-streams is on.

Whether another thread has run is read from its CPU clock. There is no other evidence of who drew, and no program that
leaves the stream alone can tell one answer from the other.
"""

import sys
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from typing import Any

import torch

from torchfix_fx.editing import AroundHook, Edits, Target
from torchfix_fx.isolation import blocks
from torchfix_fx.isolation.blocks import Block
from torchfix_fx.isolation.cpu_clocks import Clocks
from torchfix_fx.patches.dynamo import seed_watch
from torchfix_fx.patches.dynamo.seed_watch import COMPILERS_OWN, is_untouched

DYNAMO, UTILS = "torch._dynamo.convert_frame", "torch._dynamo.utils"


def others_ran() -> bool:
    """Whether another thread has run since this one's compile saved the streams."""
    block = blocks.own(COMPILERS_OWN)
    return bool(block and block.values[COMPILERS_OWN].moved())


def _watch_others() -> AroundHook:
    with Block({COMPILERS_OWN: Clocks()}, reach="nobody"), ExitStack() as others:
        for make in seed_watch.around_compiles:
            others.enter_context(make() or nullcontext())
        yield


def _careful_rewind(device_type: str, streams: Any) -> Callable[..., None]:
    def rewind(state: Any, *device: object) -> None:
        if blocks.own(COMPILERS_OWN) and is_untouched(device_type) and seed_watch.is_on_the_shared_stream():
            with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
                is_unmoved = torch.equal(streams.get_rng_state(*device), state)
            # Even a needless rewind would take back a draw that another thread makes just before it.
            if is_unmoved or others_ran():
                return
        streams.set_rng_state(state, *device)

    return rewind


def apply(edits: Edits) -> None:
    dynamo, utils = sys.modules[DYNAMO], sys.modules[UTILS]
    rewinds = {
        "torch.random.set_rng_state": _careful_rewind("cpu", torch.random),
        "torch.cuda.set_rng_state": _careful_rewind("cuda", torch.cuda),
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
]
