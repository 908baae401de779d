"""Tells who holds what and who waits for whom."""

from __future__ import annotations

import time
from collections.abc import Callable

from torchfix_fx.isolation import frames, progress, threads
from torchfix_fx.recording import activities, places
from torchfix_fx.recording.activities import Activity, Wait
from torchfix_fx.recording.journal import printable

MAY_STALL = ("compile", "backward-compile", "wait")


def describe(reason: str) -> str:
    lines, holder = [f"torchfix-fx: {reason}"], threads.compile_lock_holder()
    lines.append(f"Dynamo's compile lock is {f'held by {frames.name_of(holder)}' if holder else 'free'}")
    for thread, stack in frames.stacks().items():
        if (name := frames.name_of(thread)).startswith("torchfix-fx"):
            continue
        doing = (
            "; ".join(map(_doing, activities.of(thread))) or "is not tracing, compiling or waiting for either"
        )
        lines.append(f"{name} {doing}")
        lines += [f"    {line}" for line in places.lines_of(stack)]
    return "\n".join(map(printable, lines))


def _doing(activity: Activity) -> str:
    since = f"for {time.time() - activity.began:.1f} s" + (f", at {activity.place}" if activity.place else "")
    if isinstance(activity, Wait):
        return f"waits for {activity.holder_name}, which is in {activity.description}, {since}"
    return f"has been {activity.description} {since}"


def watch_for_stalls(seconds: float, show: Callable[[str], None]) -> None:
    """Describe each stall once. This never returns."""
    seen: dict[Activity, tuple[object, float]] = {}  # Where each was last seen, and since when.
    shown: set[Activity] = set()
    while True:
        time.sleep(min(seconds / 4, 1.0))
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
