"""Starts watching, and writes the results when the process ends, however it does."""

from __future__ import annotations

import atexit
import json
import logging
import os
import signal
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from types import FrameType
from typing import NoReturn

from torchfix_fx import environment, events, hook
from torchfix_fx.editing import faults
from torchfix_fx.isolation import threads
from torchfix_fx.log import warn_once
from torchfix_fx.recording import activities, hangs, journal, outputs, summary, timeline

_outputs: list[Callable[[], None]] = []


def start_in_process() -> None:
    """torchfix_fx.watch()"""
    if not environment.switched_off() or journal.began is not None:
        _listen()
        hook.start()


def start_from_setting() -> None:
    """TORCHFIX_FX_REPORT. The engine calls this as it starts."""
    path = Path(os.environ["TORCHFIX_FX_REPORT"].strip().strip("\"'")).expanduser().absolute()
    _listen()
    _at_exit(lambda: _write(_file_of_this_process(path), journal.report()))


def start_from_command(request: str) -> None:
    """`torchfix-fx run`. The hook calls this as Python starts."""
    options, pid = json.loads(request), os.getpid()

    def finish() -> None:
        if os.getpid() != pid:  # A forked child.
            return
        report = journal.report()
        if options["json"]:
            _write(Path(options["json"]), report)
        if options["trace"]:
            _write(Path(options["trace"]), timeline.timeline())
        _show(summary.summary(report))

    if options["trace"]:
        journal.kept = timeline.KEPT
    # The summary has them. They still reach the program's own handlers.
    logging.getLogger("torchfix_fx").addHandler(_OwnWarnings())
    _listen()
    _at_exit(finish)
    if options["stall"]:
        arguments = (options["stall"], _show)
        threading.Thread(
            target=hangs.watch_for_stalls, args=arguments, name="torchfix-fx stalls", daemon=True
        ).start()
    hook.start()


class _OwnWarnings(logging.Handler):
    """Prints the package's warnings as Python would with no handler, but not the findings."""

    def emit(self, record: logging.LogRecord) -> None:
        if not hasattr(record, "finding") and not logging.root.handlers:
            _show(record.getMessage())


def _listen() -> None:
    if journal.began is None:
        journal.began, journal.fixes_on = time.time(), not environment.switched_off()
        events.listeners.append(faults.with_fallback(events.WATCHING, activities.hear, faults.nothing))


def _file_of_this_process(path: Path) -> Path:
    if "{pid}" in path.name:
        return path.with_name(path.name.replace("{pid}", str(os.getpid())))
    if path.is_dir():
        return path / f"torchfix-fx.{os.getpid()}.json"
    return path.with_name(f"{path.stem}.{os.getpid()}{path.suffix}")


def _write(path: Path, content: object) -> None:
    try:
        if outputs.may_overwrite(path):
            path.write_text(json.dumps(content, indent=1))
        else:
            warn_once(f"did not write the report, because {path} now holds something else.")
    except OSError as error:
        warn_once(f"could not write the report: {error}")


def _show(text: str) -> None:
    with suppress(OSError):  # The program may have closed its streams.
        os.write(2, f"{text}\n".encode(errors="backslashreplace"))


def _at_exit(output: Callable[[], None]) -> None:
    if not _outputs:
        atexit.register(_finish)
        stock_exit = os._exit

        def exit_now(status: int) -> NoReturn:
            try:
                _finish()
            finally:
                stock_exit(status)

        os._exit = exit_now
        _take_signals()
    _outputs.append(output)


def _finish() -> None:
    while _outputs:
        with faults.Contained(events.WATCHING):
            _outputs.pop()()


def _take_signals() -> None:
    """Only those that would end the process. A handler that the program sets later replaces ours."""

    def terminate(number: int, frame: FrameType | None) -> None:
        _finish()
        signal.signal(number, signal.SIG_DFL)
        os.kill(os.getpid(), number)

    def dump(number: int, frame: FrameType | None) -> None:
        _show(hangs.describe("SIGUSR1"))

    for number, handler in ((signal.SIGTERM, terminate), (signal.SIGUSR1, dump)):
        if threads.on_main_thread() and signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, handler)
