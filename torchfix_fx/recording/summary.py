"""Lays the report of a run out for a terminal."""

from __future__ import annotations

import os
import time
from typing import Any

from torchfix_fx.recording import process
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
LISTED = 16  # Processes, or pieces of unfinished work.
STACK_LINES = 12
Json = dict[str, Any]


def summary(report: Json) -> str:
    fixes = "" if report["fixes_on"] else ", with the fixes off"
    seconds = time.time() - report["began"]
    work = _work(report["counts"]) or f"no {'finished ' * bool(report['in_flight'])}trace, compile or export"
    lines = [f"torchfix-fx: {work} in {seconds:.1f} s{fixes}", *_processes(report)]
    found = [*_unfinished(report), *_groups(report)]
    lines += found or [_all_clear(report)]
    compiles = [each for each in report["findings"] if each["kind"] == "compile"]
    if compiles:
        lines.append(f"longest compile: {_line(max(compiles, key=lambda each: each['seconds']), report)}")
    if report["watchers"]:
        lines += _patches_that_mattered(report)
    return "\n".join(map(printable, lines))


def _work(counts: dict[str, int]) -> str:
    work = {kind: count for kind, count in counts.items() if count and KINDS[kind].group == WORK}
    return ", ".join(f"{count} {kind}{'s' * (count > 1)}" for kind, count in work.items())


def _watched(report: Json) -> list[Json]:
    return [each for each in report["processes"] if each["watchers"]]


def _needs_labels(report: Json) -> bool:
    return any(each["pid"] != report["pid"] or each["rank"] is not None for each in _watched(report))


def _processes(report: Json) -> list[str]:
    if not _needs_labels(report):
        return []
    busy = [each for each in _watched(report) if any(each["counts"].values())]
    lines = []
    for each in busy[:LISTED]:
        others = [kind for kind, count in each["counts"].items() if count and KINDS[kind].group != WORK]
        found = [_work(each["counts"]), *(f"{each['counts'][kind]} {kind}" for kind in others)]
        lines.append(f"  {process.label(each['pid'], each['rank'])}: {', '.join(filter(None, found))}")
    if len(busy) > LISTED:
        lines.append(f"  {len(busy) - LISTED} more with findings; --json has them all")
    if quiet := len(_watched(report)) - len(busy):
        lines.append(f"  {_count_of_processes(quiet)} with no finding")
    return lines


def _count_of_processes(count: int) -> str:
    return f"{count} process{'es' * (count > 1)}"


def _all_clear(report: Json) -> str:
    if not (watched := _watched(report)):
        return "nothing was watched: no process imported torch with this package installed"
    return f"no race, wait or eager fall-back of the kinds that are watched, in {_count_of_processes(len(watched))}"


def _unfinished(report: Json) -> list[str]:
    lines = [f"  {_line(each, report)}" for each in report["in_flight"][:LISTED]]
    return ["unfinished at the end:", *lines] if lines else []


def _groups(report: Json) -> list[str]:
    lines = []
    for group, heading in HEADINGS.items():
        kinds = [kind for kind, count in report["counts"].items() if count and KINDS[kind].group == group]
        if kinds:
            lines.append(f"{heading}:")
        for kind in kinds:
            lines += _section(kind, report)
    return lines


def _section(kind: str, report: Json) -> list[str]:
    found = sorted(
        (each for each in report["findings"] if each["kind"] == kind), key=lambda each: -each["seconds"]
    )
    different = {(each["place"], each["other_place"], each["test"]): each for each in reversed(found)}
    is_prevented = KINDS[kind].group == PREVENTED
    shown = list(reversed(different.values()))[: 1 if is_prevented else SHOWN]
    lines = [f"  {kind}, {report['counts'][kind]} in all"]
    for each in shown:
        lines.append(f"    {_line(each, report)}")
    for each in shown[:1]:
        lines += [f"      {_shorten(line)}" for line in (each["other_stack"] or [])[-STACK_LINES:]]
    return lines if is_prevented else [*lines, f"    -> {KINDS[kind].advice}"]


def _patches_that_mattered(report: Json) -> list[str]:
    if not report["fixes_on"]:
        return [
            "With the fixes off, most races can't be seen: those in model loads, settings and exports, for example.",
            "To learn which patches you need, run with the fixes on.",
        ]
    overlaps, off = report["overlaps"], report["patches_off"]
    counted = ", ".join(f"{patch} ({count})" if count else patch for patch, count in overlaps.items())
    lines = [f"off, and so not counted: {', '.join(off)}"] if 0 < len(off) <= SHOWN else []
    lines += [f"{len(off)} patches were off, and so not counted"] if len(off) > SHOWN else []
    if "watch-overlaps" not in report["watchers"]:
        return lines
    # A guard stays on anyway.
    named = ",".join(patch for patch in overlaps if not patch.startswith("guard:"))
    return [
        *lines,
        f"patches that mattered, with their overlaps: {counted}" if overlaps else "no patch mattered",
        "This line is for this run. Another run may need more.",
        f"TORCHFIX_FX_ONLY={named or 'none'}",
    ]


def _line(found: Json, report: Json) -> str:
    where = f"in {process.label(found['pid'], found['rank'])}, " if _needs_labels(report) else ""
    return f"at {found['at'] - report['began']:.1f} s, {where}{_shorten(found['message'])}"


def _shorten(text: str) -> str:
    return text.replace(_START_FOLDER, "") if len(_START_FOLDER) > 1 else text


_START_FOLDER = os.path.join(os.getcwd(), "")
