"""Lays a report out for a terminal."""

from __future__ import annotations

import os
import time
from typing import Any

from torchfix_fx.recording.journal import printable
from torchfix_fx.recording.kinds import ERROR, FALLBACK, KINDS, PREVENTED, REMAINS, WAIT, WORK

HEADINGS = {
    ERROR: "errors",
    REMAINS: "races that remain",
    FALLBACK: "eager fall-backs",
    WAIT: "waits",
    PREVENTED: "races prevented",
}
SHOWN = 3  # Different findings of each kind.
STACK_LINES = 12


def summary(report: dict[str, Any]) -> str:
    counts = {kind: count for kind, count in report["counts"].items() if count}
    work = [
        f"{counts[kind]} {kind}{'s' * (counts[kind] > 1)}" for kind in counts if KINDS[kind].group == WORK
    ]
    fixes = "" if report["fixes_on"] else ", with the fixes off"
    seconds = time.time() - report["began"]
    lines = [f"torchfix-fx: {', '.join(work) or 'no trace, compile or export'} in {seconds:.1f} s{fixes}"]
    for group, heading in HEADINGS.items():
        kinds = [kind for kind in counts if KINDS[kind].group == group]
        if kinds:
            lines.append(f"{heading}:")
        for kind in kinds:
            lines += _section(kind, report)
    if len(lines) == 1:
        lines.append("no race, wait or eager fall-back")
    compiles = [each for each in report["findings"] if each["kind"] == "compile"]
    if compiles:
        lines.append(f"longest compile: {_line(max(compiles, key=lambda each: each['seconds']), report)}")
    return "\n".join(map(printable, lines))


def _section(kind: str, report: dict[str, Any]) -> list[str]:
    found = sorted(
        (each for each in report["findings"] if each["kind"] == kind), key=lambda each: -each["seconds"]
    )
    different = {(each["place"], each["other_place"]): each for each in reversed(found)}
    is_prevented = KINDS[kind].group == PREVENTED
    shown = list(reversed(different.values()))[: 1 if is_prevented else SHOWN]
    lines = [f"  {kind}, {report['counts'][kind]} in all"]
    for each in shown:
        lines.append(f"    {_line(each, report)}")
    for each in shown[:1]:
        lines += [f"      {_shorten(line)}" for line in (each["other_stack"] or [])[-STACK_LINES:]]
    return lines if is_prevented else [*lines, f"    -> {KINDS[kind].advice}"]


def _line(found: dict[str, Any], report: dict[str, Any]) -> str:
    return f"at {found['at'] - report['began']:.1f} s, {_shorten(found['message'])}"


def _shorten(text: str) -> str:
    return text.replace(_START_FOLDER, "") if len(_START_FOLDER) > 1 else text


_START_FOLDER = os.path.join(os.getcwd(), "")
