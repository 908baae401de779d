"""Keeps the findings: an exact count of each kind, and the details of its first and its latest."""

from __future__ import annotations

import logging
import os
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

from torchfix_fx.editing import faults
from torchfix_fx.isolation import forks
from torchfix_fx.native import mutex
from torchfix_fx.recording import overlaps, process
from torchfix_fx.recording.kinds import KINDS, SERIOUS, WAIT, WORK

VERSION = 1
BACKGROUND = "torchfix_fx.patches.background.background_worker"
REPORTED = 20  # Of the first, and of the latest, of each kind.
SAVED_AT_ONCE = {WORK: 200, WAIT: 200}  # The first so many of each kind. For other groups, REPORTED.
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
    other_thread_id: int | None = None  # Of a wait's holder.
    subject: str | None = None  # The function or the model.
    test: str | None = None


class _Record:
    def __init__(self) -> None:
        self.count, self.seconds = 0, 0.0
        self.first: list[Finding] = []
        self.latest: deque[Finding] = deque(maxlen=kept)


kept = REPORTED  # A timeline needs more.
began: float | None = None
# They give the findings that are still going on.
unfinished: list[Callable[[], list[Finding] | None]] = []
# They give the work and the waits that have not ended.
in_flight: list[Callable[[], list[Finding]]] = []
on_news: list[Callable[[], object]] = []
_records: dict[str, _Record] = {}


def finding(kind: str, message: str, place: str | None, at: float | None = None, **details: Any) -> Finding:
    """One that this thread has made, or met."""
    thread = threading.current_thread()
    details.setdefault("test", current_test())
    return Finding(kind, message, thread.name, thread.ident or 0, place, at or time.time(), **details)


def current_test() -> str | None:
    # The variable ends in a phase, such as "(call)".
    return os.environ.get("PYTEST_CURRENT_TEST", "").rpartition(" ")[0] or None


def announce() -> None:
    for listener in on_news:
        listener()


def add(found: Finding) -> None:
    with mutex:
        record = _records.get(found.kind) or _records.setdefault(found.kind, _Record())
        record.count += 1
        record.seconds += found.seconds
        (record.first if record.count <= kept else record.latest).append(found)
        count, group = record.count, KINDS[found.kind].group
    if count <= SAVED_AT_ONCE.get(group, REPORTED):
        announce()
    level = logging.WARNING if count <= REPORTED and group in SERIOUS else logging.INFO
    if _log.isEnabledFor(level):
        _log.log(level, "torchfix-fx: %s", printable(sentence(found)), extra={"finding": as_json(found)})


def sentence(found: Finding) -> str:
    possibly = "possible: " if KINDS[found.kind].possible else ""
    place = f" ({found.place})" if found.place else ""
    other_place = f" ({found.other_place})" if found.other_place else ""
    test = f", in {found.test}" if found.test else ""
    return f"{possibly}{found.thread}{place} {found.message}{other_place}{test}"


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
    waits = [each for each in _in_flight() if each.kind == "wait"]  # However it ends, the thread has waited.
    return failed + waits + [each for source in unfinished for each in source() or ()]


def _in_flight() -> list[Finding]:
    return [each for source in (*in_flight, _pending_compiles) for each in source()]


def _pending_compiles() -> list[Finding]:
    """Those in the background. They are known without watching."""
    backlog, now = getattr(sys.modules.get(BACKGROUND), "backlog", None), time.time()
    return [
        Finding(
            "pending-compile",
            f"has had a compile of {each.name} pending for {now - each.began:.1f} s",
            *("torchfix-fx", 0, None, each.began, now - each.began),
            subject=each.name,
        )
        for each in (backlog.pending.copy() if backlog else ())
    ]


def has_unfinished() -> bool:
    return bool(_in_flight() or any(source() for source in unfinished))


def state() -> object:
    """It is equal for as long as the report is, apart from the length of what is unfinished."""
    with mutex:
        counts = [record.count for record in _records.values()]
    going_on = [(each.kind, each.at) for each in (*_in_flight(), *_lasting())]
    return counts, going_on, overlaps.counts(), process.coverage(), process.rank()


def findings(limit: int) -> list[Finding]:
    """The first and the latest so many of each kind that have ended."""
    with mutex:
        kept_ones = [[*record.first, *record.latest] for record in _records.values()]
    return [each for every in kept_ones for each in every[:limit] + every[limit:][-limit:]]


def blank_report() -> dict[str, Any]:
    return {
        "version": VERSION,
        "watching": True,
        **process.coverage(),
        "failed_patches": {},
        "pid": os.getpid(),
        "rank": process.rank(),
        "began": began,
        "counts": dict.fromkeys(KINDS, 0),
        "seconds": {},
        "overlaps": {},
        "in_flight": [],
        "pending_compiles": 0,
        "findings": [],
    }


def report() -> dict[str, Any]:
    result = blank_report()
    with mutex:  # A wait that ends meanwhile is then counted once at most.
        lasting, listed = _lasting(), findings(REPORTED)
        result["counts"].update({kind: record.count for kind, record in _records.items()})
        seconds = {kind: record.seconds for kind, record in _records.items()}
    for each in lasting:
        result["counts"][each.kind] += 1
        seconds[each.kind] = seconds.get(each.kind, 0) + each.seconds
    listed = sorted(listed + lasting, key=lambda each: (list(KINDS).index(each.kind), each.at))
    return result | {
        "watching": began is not None,
        "failed_patches": {patch: failure.reason for patch, failure in faults.failures.copy().items()},
        "seconds": {kind: round(total, 6) for kind, total in seconds.items()},
        "overlaps": overlaps.counts(),
        "in_flight": [as_json(each) for each in sorted(_in_flight(), key=lambda each: each.at)],
        "pending_compiles": len(_pending_compiles()),
        "findings": [as_json(each) for each in listed],
    }


overlaps.on_first_overlap.append(announce)
forks.after_fork.append(_records.clear)
