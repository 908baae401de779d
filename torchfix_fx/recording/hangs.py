"""Tells who holds what and who waits for whom: at a stall, or when sigusr1.py asks."""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from contextlib import suppress

from torchfix_fx import events
from torchfix_fx.editing import faults
from torchfix_fx.isolation import forks, frames, progress, threads
from torchfix_fx.native import allocate_lock
from torchfix_fx.recording import activities, own_threads, places, process
from torchfix_fx.recording.activities import Activity, Wait
from torchfix_fx.recording.journal import printable

MAY_STALL = ("compile", "backward-compile", "wait")


def show(text: str) -> None:
    with suppress(OSError):  # The program may have closed its streams.
        os.write(2, f"{text}\n".encode(errors="backslashreplace"))


def describe(reason: str) -> str:
    holder = threads.compile_lock_holder()
    lines = [
        f"torchfix-fx: {reason}, in {process.label(os.getpid(), process.rank())}",
        f"Dynamo's compile lock is {f'held by {frames.name_of(holder)}' if holder else 'free'}",
    ]
    for thread, stack in frames.stacks().items():
        if frames.module_of(stack[-1]).startswith(("torchfix_fx.recording", "torchfix_fx.editing")):
            continue
        doing = "; ".join(map(_doing, activities.of(thread)))
        lines.append(f"{frames.name_of(thread)} {doing or 'is not tracing, compiling or waiting for either'}")
        lines += [f"    {line}" for line in places.lines_of(stack)]
    return "\n".join(map(printable, lines))


def _doing(activity: Activity) -> str:
    return activity.so_far() + (f", at {activity.place}" if activity.place else "")


def in_the_background(function: Callable[..., None], *arguments: object) -> None:
    own_threads.start(faults.with_fallback(events.WATCHING, function, faults.nothing), *arguments)


def describe_stalls(seconds: float) -> None:
    in_the_background(_watch_for_stalls, seconds)
    forks.after_fork.append(lambda: in_the_background(_watch_for_stalls, seconds))


def _watch_for_stalls(seconds: float) -> None:
    """Describe each stall once."""
    seen: dict[Activity, tuple[object, float]] = {}  # Where each was last seen, and since when.
    shown: set[Activity] = set()
    never_free = allocate_lock()
    while True:
        never_free.acquire(timeout=min(seconds / 4, 1.0))  # Unlike sleep, gevent leaves this alone.
        now, earlier, seen = time.monotonic(), seen, {}
        for activity in activities.everything():
            if activity.kind in MAY_STALL:
                _, stack = progress.worker_for(
                    activity.holder if isinstance(activity, Wait) else activity.thread
                )
                position = (progress.position_in_torch(stack), places.lines_of(stack))
                has_moved = activity not in earlier or earlier[activity][0] != position
                seen[activity] = (position, now) if has_moved else earlier[activity]
        stalled = {activity for activity, (_, since) in seen.items() if now - since >= seconds}
        if stalled - shown:
            show(describe(f"no progress for {seconds:g} s"))
        shown = stalled
