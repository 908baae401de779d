"""Lays findings out as Chrome trace events, which Perfetto opens: a group for each process, a row for each thread."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from itertools import count
from typing import Any

from torchfix_fx.recording import process

KEPT = 5000  # Of the first, and of the latest, of each kind.
Json = dict[str, Any]


def timeline(began: float, processes: Iterable[tuple[Json, list[Json]]]) -> Json:
    """Each process comes as its report and its findings."""
    arrows = count(1)
    events = [event for report, found in processes for event in _events_of(report, found, began, arrows)]
    return {"traceEvents": events, "displayTimeUnit": "ms"}


def _events_of(report: Json, findings: list[Json], began: float, arrows: Iterator[int]) -> Iterator[Json]:
    pid, findings = report["pid"], sorted(findings, key=lambda each: each["at"])
    rows: dict[tuple[int, str], int] = {}  # A thread's id may serve again after it has ended.

    def place(thread_id: int, thread: str, at: float) -> Json:
        return {
            "pid": pid,
            "tid": rows.setdefault((thread_id, thread), len(rows) + 1),
            "ts": (at - began) * 1e6,
        }

    for found in findings:
        start = place(found["thread_id"], found["thread"], found["at"])
        shape = {"ph": "X", "dur": found["seconds"] * 1e6} if found["seconds"] else {"ph": "i", "s": "t"}
        yield {"name": found["kind"], "cat": found["group"], **shape, **start, "args": found}
        if found["seconds"] and found["subject"]:
            yield {"name": found["subject"], "cat": "subject", **shape, **start, "args": {}}
        if found["other_thread_id"]:
            # Both ends bind to the slice that is open then, so they lie just inside the wait.
            arrow = {"name": "waits for", "cat": "waits-for", "id": next(arrows), "args": {}}
            holder = place(found["other_thread_id"], found["other_thread"], found["at"])
            yield {**arrow, "ph": "s", **start, "ts": start["ts"] + 1}
            yield {**arrow, "ph": "f", "bp": "e", **holder, "ts": start["ts"] + 2}
    for (_, name), row in rows.items():
        yield {"name": "thread_name", "ph": "M", "pid": pid, "tid": row, "args": {"name": name}}
    if rows:
        name = process.label(pid, report["rank"])
        yield {"name": "process_name", "ph": "M", "pid": pid, "tid": 0, "args": {"name": name}}
