"""The three ways to start watching: torchfix_fx.watch(), TORCHFIX_FX_REPORT and `torchfix-fx run`."""

from __future__ import annotations

import json
import logging
import os
import time
from json import dumps
from os import replace
from pathlib import Path
from typing import Any

from torchfix_fx import environment, events, hook, settings
from torchfix_fx.editing import faults
from torchfix_fx.log import warn_once
from torchfix_fx.recording import activities, destinations, hangs, journal, saver, sigusr1, timeline
from torchfix_fx.recording.destinations import PID, Destination, Unusable

SETTING = "TORCHFIX_FX_REPORT"
_is_under_run = False


def start_in_process() -> None:
    """torchfix_fx.watch()"""
    if not environment.switched_off() or journal.began is not None:
        _listen()
        hook.start()


def start_from_environment() -> None:
    """The engine calls this as it starts."""
    if environment.is_under_run():
        start_under_run()
    text = os.environ.get(SETTING, "").strip().strip("\"'")
    if text and not settings.means_no(text) and not environment.switched_off():
        _listen()
        try:
            saver.add(_ReportFiles(text).write)
        except Unusable as reason:
            warn_once(f"{SETTING}={text}: {reason}. The fixes are on, and no report will be written.")
        sigusr1.listen()


def start_under_run() -> None:
    """In the program that `run` has started, as Python starts. In its children, once they have imported torch."""
    global _is_under_run
    request = json.loads(os.environ[environment.RUN_REQUEST].partition(" ")[2])
    if _is_under_run or not os.path.isdir(request["folder"]):  # This process may have outlived the run.
        return
    _is_under_run = True
    if request["trace"]:
        journal.kept = timeline.KEPT
    logging.getLogger("torchfix_fx").addHandler(_OwnWarnings())
    _listen()
    saver.add(_FilesForRun(Path(request["folder"]), request["trace"]).write)
    sigusr1.listen()
    if request["stall"]:
        hangs.describe_stalls(request["stall"])


def _listen() -> None:
    if journal.began is None:
        journal.began = time.time()
        events.listeners.append(faults.with_fallback(events.WATCHING, activities.hear, faults.nothing))


class _OwnWarnings(logging.Handler):
    """Prints the package's warnings as Python would with no handler. The findings are left to the summary."""

    def emit(self, record: logging.LogRecord) -> None:
        if not hasattr(record, "finding") and not logging.root.handlers:
            hangs.show(record.getMessage())


class _ReportFiles:
    """TORCHFIX_FX_REPORT names a file for each process, forked ones too."""

    def __init__(self, text: str) -> None:
        if text == "-" or environment.means_yes(text):
            raise Unusable("it takes a file or a folder")
        path = destinations.path_of(text)
        if text.endswith(os.sep) or os.path.isdir(path):
            path /= f"torchfix-fx.{PID}.json"
        self.pattern = path if PID in path.name else destinations.with_tag(path, PID)
        self.by_pid = {os.getpid(): Destination(destinations.for_process(self.pattern, os.getpid()))}

    def write(self, report: dict[str, Any], is_ending: bool) -> None:
        pid = report["pid"]
        try:
            if pid not in self.by_pid:
                self.by_pid = {pid: Destination(destinations.for_process(self.pattern, pid))}
            self.by_pid[pid].write(report)
        except (OSError, Unusable) as error:
            warn_once(f"{SETTING}: did not write the report: {error}")


class _FilesForRun:
    """What a process leaves for `run` to gather. gathering.py reads it."""

    TIMELINE_SHARE = 0.02  # Of the time. A timeline can be long.

    def __init__(self, folder: Path, with_timeline: bool) -> None:
        self.folder, self.with_timeline, self.timeline_due = folder, with_timeline, 0.0

    def write(self, report: dict[str, Any], is_ending: bool) -> object:
        name, began = f"{report['pid']}-{report['began']}", time.monotonic()  # A pid may serve twice.
        try:
            self._replace(f"{name}.report", report)
            if self.with_timeline and (is_ending or began >= self.timeline_due):
                self._replace(f"{name}.timeline", journal.findings(timeline.KEPT))
                self.timeline_due = began + (time.monotonic() - began) / self.TIMELINE_SHARE
        except FileNotFoundError:  # The run has ended, or is about to make its folder again.
            return saver.TRY_AGAIN
        return None

    def _replace(self, name: str, content: object) -> None:
        """It uses functions that were imported by name, since a test may have mocked those of `os` and `pathlib`."""
        draft = f"{self.folder}/{name}.draft"
        with open(draft, "w") as file:
            file.write(dumps(content))
        replace(draft, f"{self.folder}/{name}")
