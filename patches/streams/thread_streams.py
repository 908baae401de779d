"""Gives each thread a random stream of its own.

Symptom: threads that train with checkpointed dropout get wrong gradients, and a trial that seeds itself can't be
    reproduced.
Cause: torch has one generator for each device, which all threads draw from, seed and rewind.
Upstream: no report known.
Remove: with own-streams.

The main thread keeps torch's own generators. Another thread's first seed comes from the main thread's seed, and from
its place in the order in which threads were started.
"""

import itertools
import threading
from collections.abc import Iterator
from typing import Any

import torch

from torchfix_fx.editing import AroundHook, Edits, Target
from torchfix_fx.isolation import forks, threads
from torchfix_fx.native import ThreadLocal, mutex
from torchfix_fx.patches.streams import stream
from torchfix_fx.patches.streams.stream import Stream

SEED_STEP = 0x9E3779B9  # It is odd, so no two threads get one seed.
_numbers, _spare_numbers = itertools.count(1), itertools.count(-1, -1)


class _Own(ThreadLocal):
    stream: Stream | None = None


_own = _Own()


def _next_of(numbers: Iterator[int]) -> int:
    with mutex:
        return next(numbers)


def _stream_of_this_thread() -> Stream | None:
    if _own.stream is not None or threads.on_main_thread():
        return _own.stream
    number = getattr(threading._active.get(threading.get_ident()), "_torchfix_fx_number", None)  # type: ignore[attr-defined]
    # Only the main thread leaves its backward passes to autograd's own threads.
    if number is None and torch._C._current_graph_task_id() != -1:
        return None
    seed = torch.default_generator.initial_seed() + (number or _next_of(_spare_numbers)) * SEED_STEP
    # The CPU's generator uses no more bits, and NumPy takes no more.
    _own.stream = stream.seeded(seed % 2**32)
    return _own.stream


def apply(edits: Edits) -> None:
    @edits.surround(threading.Thread.start)
    def number(self: Any) -> AroundHook:
        # Whether a compile starts threads depends on its caches, and mustn't change the program's numbers.
        in_a_compile = torch._guards.CompileContext.try_get() or torch._guards.TracingContext.try_get()
        for_a_compile = any(
            isinstance(each, threads.CompileThread) for each in (self, threading.current_thread())
        )
        self._torchfix_fx_number = _next_of(_spare_numbers if in_a_compile or for_a_compile else _numbers)
        yield

    edits.register(stream.of_this_thread, _stream_of_this_thread)
    edits.register(forks.after_fork, lambda: setattr(_own, "stream", None))  # It is the main thread there.


TARGETS = [
    Target("threading:Thread.start"),
    Target("threading:_active"),
    Target("torch._guards:CompileContext.try_get"),
    Target("torch._guards:TracingContext.try_get"),
]
