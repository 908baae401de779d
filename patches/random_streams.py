"""Keeps a compile from rewinding the random streams that other threads are drawing from. Opt-in.

Symptom: torch.rand and random.random hand out the same numbers twice while another thread compiles.
Cause: a compile saves the streams and restores them, to hide the numbers that it draws itself.
Upstream: no report known.
Remove: when the compiler draws from streams of its own.

Nothing says which thread drew a number. So the rewind is skipped whenever another thread has used the CPU,
and then numbers that the compiler drew do move a seeded stream. That is why this is opt-in.
"""

import os
import random
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from torchfix_fx.edits import Edits
from torchfix_fx.functions import mentions
from torchfix_fx.patch import Patch, Target, in_torch

DYNAMO, UTILS = "torch._dynamo.convert_frame", "torch._dynamo.utils"
REWINDS = ("torch.random.set_rng_state", "torch.cuda.set_rng_state")
Clocks = dict[int, object]


class _Saves(threading.local):
    def __init__(self) -> None:
        self.open: list[Clocks] = []
        self.last_callback: Clocks | None = None


_saves = _Saves()


def _cpu_time(native_id: int) -> object:
    if sys.platform == "linux":
        with suppress(OSError):  # The thread has ended.
            # The kernel's clock id for a thread. pthread_getcpuclockid can crash on one that has ended.
            return time.clock_gettime_ns(~native_id << 3 | 6)
    return object()  # Unknown, so it counts as having run.


def _clocks() -> Clocks:
    """The CPU time of the other threads, leaving out Inductor's helpers."""
    pool = getattr(
        getattr(sys.modules.get("torch._inductor.async_compile"), "AsyncCompile", None), "pool", None
    )
    helpers = pool()._threads if pool and pool.cache_info().currsize else ()
    others = [
        thread
        for thread in threading.enumerate()
        if thread not in (threading.current_thread(), *helpers)
        and not isinstance(thread, threading._DummyThread)
        and not getattr(getattr(thread, "_target", None), "__module__", "").startswith("torch._inductor")
    ]
    # After a fork, Python may still report the parent's id for the main thread.
    ids = [os.getpid() if thread is threading.main_thread() else thread.native_id for thread in others]
    return {native_id: _cpu_time(native_id) for native_id in ids if native_id}


def _others_ran_since(clocks: Clocks) -> bool:
    return any(_cpu_time(native_id) != before for native_id, before in clocks.items())


@contextmanager
def _watching() -> Iterator[None]:
    _saves.open.append(_clocks())
    try:
        yield
    finally:
        _saves.open.pop()


def _unless_others_ran(rewind: Callable[..., Any]) -> Callable[..., None]:
    def maybe_rewind(*args: Any) -> None:
        if not (_saves.open and _others_ran_since(_saves.open[-1])):
            rewind(*args)

    return maybe_rewind


def apply(edits: Edits) -> None:
    dynamo, utils = sys.modules[DYNAMO], sys.modules[UTILS]
    stock_decorator, stock_block = dynamo.preserve_global_state, utils.preserve_rng_state
    rewinds: dict[str, object] = {call: _unless_others_ran(in_torch(call)) for call in REWINDS}
    edits.redirect(stock_block, rewinds)
    if mentions(stock_decorator, "random.setstate"):
        rewinds["random.setstate"] = _unless_others_ran(random.setstate)
    else:
        _intercept_rewind_from_cpp(edits, dynamo)
    edits.redirect(stock_decorator, rewinds)

    for name in ("_compile", "trace_frame"):  # What preserve_global_state decorates runs inside these.
        if hasattr(dynamo, name):
            edits.replace(dynamo, name)(_watching()(getattr(dynamo, name)))

    @edits.replace(utils, "preserve_rng_state", everywhere=True)
    @contextmanager
    def preserve_rng_state(*args: Any, **kwargs: Any) -> Iterator[None]:
        with _watching(), stock_block(*args, **kwargs):
            yield


def _intercept_rewind_from_cpp(edits: Edits, dynamo: Any) -> None:
    """From torch 2.12, C++ calls random.setstate right after Dynamo's callback returns."""
    stock_callback, stock_setstate = dynamo.CatchErrorsWrapper.__call__, random.setstate

    @edits.replace(dynamo.CatchErrorsWrapper, "__call__")
    def callback(*args: Any) -> Any:
        clocks = _clocks()
        try:
            return stock_callback(*args)
        finally:
            _saves.last_callback = clocks

    @edits.replace(random, "setstate")
    def setstate(state: Any) -> None:
        clocks, _saves.last_callback = _saves.last_callback, None
        if clocks is None or not _others_ran_since(clocks):
            stock_setstate(state)


PATCH = Patch(
    "random-streams",
    [
        Target(f"{DYNAMO}:preserve_global_state", "fn"),
        Target(f"{DYNAMO}:CatchErrorsWrapper.__call__", "self, frame, cache_entry, frame_state"),
        Target(f"{UTILS}:preserve_rng_state", "(device_type, device_index)?"),
    ],
    apply,
    opt_in=True,
)
