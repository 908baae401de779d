"""Writes the findings as Chrome trace events, which Perfetto opens."""

from __future__ import annotations

import os
from typing import Any

from torchfix_fx.recording import journal

KEPT = 5000  # Of the first, and of the latest, of each kind.


def timeline() -> dict[str, Any]:
    rows: dict[tuple[int, str], int] = {}  # A thread's id may serve again after it has ended.
    events = []
    for found in sorted(journal.findings(KEPT), key=lambda each: each.at):
        row = rows.setdefault((found.thread_id, found.thread), len(rows) + 1)
        details = journal.as_json(found)
        shape = {"ph": "X", "dur": found.seconds * 1e6} if found.seconds else {"ph": "i", "s": "t"}
        when = {"ts": (found.at - (journal.began or 0)) * 1e6, "pid": os.getpid(), "tid": row}
        events.append({"name": found.kind, "cat": details["group"], **shape, **when, "args": details})
    names = [
        {"name": "thread_name", "ph": "M", "pid": os.getpid(), "tid": row, "args": {"name": name}}
        for (_, name), row in rows.items()
    ]
    return {"traceEvents": [*names, *events], "displayTimeUnit": "ms"}
