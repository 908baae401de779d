"""Keeps the findings: an exact count of each kind, and the details of its first and its latest."""

from __future__ import annotations

import logging
import os
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

from torchfix_fx.editing import faults
from torchfix_fx.isolation import forks
from torchfix_fx.native import mutex
from torchfix_fx.recording.kinds import KINDS, SERIOUS

VERSION = 1
REPORTED = 20  # Of the first, and of the latest, of each kind.
_log = logging.getLogger("torchfix_fx")


class Finding(NamedTuple):
    kind: str
    message: str
    thread: str
    thread_id: int
    place: str | None
    at: float  # Seconds since the epoch.
    seconds: float = 0.0
    other_thread: str | None = None
    other_place: str | None = None
    other_stack: list[str] | None = None


class _Record:
    def __init__(self) -> None:
        self.count, self.seconds = 0, 0.0
        self.first: list[Finding] = []
        self.latest: deque[Finding] = deque(maxlen=kept)


kept = REPORTED  # A timeline needs more.
began: float | None = None
fixes_on = True
# They give the findings that are still going on.
unfinished: list[Callable[[], list[Finding] | None]] = []
_records: dict[str, _Record] = {}


def finding(kind: str, message: str, place: str | None, at: float | None = None, **details: Any) -> Finding:
    """One that this thread has made, or met."""
    thread = threading.current_thread()
    return Finding(kind, message, thread.name, thread.ident or 0, place, at or time.time(), **details)


def add(found: Finding) -> None:
    with mutex:
        record = _records.get(found.kind) or _records.setdefault(found.kind, _Record())
        record.count += 1
        record.seconds += found.seconds
        (record.first if record.count <= kept else record.latest).append(found)
        is_early = record.count <= REPORTED
    level = logging.WARNING if is_early and KINDS[found.kind].group in SERIOUS else logging.INFO
    if _log.isEnabledFor(level):
        _log.log(level, "torchfix-fx: %s", printable(sentence(found)), extra={"finding": as_json(found)})


def sentence(found: Finding) -> str:
    possibly = "possible: " if KINDS[found.kind].possible else ""
    place = f" ({found.place})" if found.place else ""
    other_place = f" ({found.other_place})" if found.other_place else ""
    return f"{possibly}{found.thread}{place} {found.message}{other_place}"


def printable(text: str) -> str:
    """Names come from the program, and must not move a terminal's cursor or begin a line of a log."""
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in text)


def as_json(found: Finding) -> dict[str, Any]:
    kind = KINDS[found.kind]
    facts = {**found._asdict(), "message": sentence(found)}
    return {**facts, "group": kind.group, "possible": kind.possible, "advice": kind.advice}


def _lasting() -> list[Finding]:
    failed = [
        Finding(
            "patch-failed", f"had a fault in {patch}: {failure.reason}", "torchfix-fx", 0, None, failure.at
        )
        for patch, failure in faults.failures.copy().items()
    ]
    return failed + [each for source in unfinished for each in source() or ()]


def findings(limit: int) -> list[Finding]:
    """The first and the latest so many of each kind, most important first."""
    with mutex:
        found = []
        for record in _records.values():
            every = [*record.first, *record.latest]
            found += every[:limit] + every[limit:][-limit:]
    found += _lasting()
    return sorted(found, key=lambda each: (list(KINDS).index(each.kind), each.at))


def report() -> dict[str, Any]:
    with mutex:
        listed = findings(REPORTED)
        counts = {kind: _records[kind].count if kind in _records else 0 for kind in KINDS}
        seconds = {kind: round(record.seconds, 6) for kind, record in _records.items()}
    for each in _lasting():
        counts[each.kind] += 1
    return {
        "version": VERSION,
        "watching": began is not None,
        "fixes_on": fixes_on,
        "failed_patches": {patch: failure.reason for patch, failure in faults.failures.copy().items()},
        "pid": os.getpid(),
        "began": began,
        "counts": counts,
        "seconds": seconds,
        "findings": [as_json(each) for each in listed],
    }


forks.after_fork.append(_records.clear)
