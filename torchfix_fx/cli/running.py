"""`torchfix-fx run`: starts a program, gathers the reports of its processes, and prints the summary."""

from __future__ import annotations

import argparse
import importlib.util
import json
import os
import secrets
import shutil
import sys
import sysconfig
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from torchfix_fx import environment, events
from torchfix_fx.cli.child import Child, close_inherited_files, end_by_signal
from torchfix_fx.cli.showing import hook_fires
from torchfix_fx.editing import faults
from torchfix_fx.recording import destinations, journal, process
from torchfix_fx.recording.destinations import PID, Destination, Unusable
from torchfix_fx.recording.gathering import Gatherer, Report, merged
from torchfix_fx.recording.hangs import show
from torchfix_fx.recording.summary import summary
from torchfix_fx.recording.timeline import timeline

GATHER_SECONDS = 0.25


class CannotStart(Exception):
    pass


class _Output:
    """What `--json` or `--trace` names: one file for the run, or with {pid} one for each process."""

    def __init__(self, option: str, text: str) -> None:
        self.option, self.has_failed = option, False
        self.path = destinations.path_of("/dev/stdout" if text == "-" else text)
        try:
            if not text or text.endswith(os.sep):
                raise Unusable(f"can't write {text!r}: name a file")
            self.whole = Destination(self.path)
            # A launcher has started one `run` for each rank.
            if (rank := process.rank()) and PID not in self.path.name and not self.whole.is_stream:
                self.whole = Destination(destinations.with_tag(self.path, f"rank{rank}"))
        except Unusable as reason:
            raise CannotStart(f"{option}: {reason}") from None

    def write(
        self, whole: Callable[[], object], part: Callable[[Report], object], reports: list[Report]
    ) -> None:
        try:
            if PID not in self.path.name:
                return self.whole.write(whole())
            for report in reports:
                Destination(destinations.for_process(self.path, report["pid"])).write(part(report))
        except (OSError, Unusable) as error:
            if not self.has_failed:
                what = "report" if self.option == "--json" else "timeline"
                show(f"torchfix-fx: {self.option}: did not write the {what}: {error}")
            self.has_failed = True


def run(options: argparse.Namespace) -> int:
    command = _command(options)
    report_file = None if options.json is None else _Output("--json", options.json)
    trace_file = None if options.trace is None else _Output("--trace", options.trace)
    if report_file and trace_file and report_file.whole.path == trace_file.whole.path:
        raise CannotStart("--json and --trace name the same file")
    if not hook_fires(TORCHFIX_FX_DISABLE="0"):
        raise CannotStart(
            "the start-up hook doesn't fire. Reinstall the package, or call torchfix_fx.watch() in the program"
        )
    if options.stock:
        os.environ["TORCHFIX_FX_DISABLE"] = "1"
    with tempfile.TemporaryDirectory(prefix="torchfix-fx-", ignore_cleanup_errors=True) as folder:
        status, report = _watch(
            command, Path(folder, secrets.token_hex()), options.stall, report_file, trace_file
        )
    show(summary(report))
    if failing := [kind for kind in report["counts"] if report["counts"][kind] and kind in options.fail_on]:
        show(f"torchfix-fx: --fail-on: found {', '.join(failing)}")
    if status < 0:
        end_by_signal(-status)
        return 128 - status  # The first process of a container can't end itself by a signal.
    return status or int(bool(failing))


def _watch(
    command: list[str],
    folder: Path,
    stall: float | None,
    report_file: _Output | None,
    trace_file: _Output | None,
) -> tuple[int, Report]:
    request = json.dumps({"folder": str(folder), "stall": stall, "trace": trace_file is not None})
    gatherer, began = Gatherer(folder), time.time()
    try:
        child = Child(command, {**os.environ, environment.RUN_REQUEST: f"{os.getpid()} {request}"})
    except OSError as error:
        raise CannotStart(f"can't run {command[0]}: {error.strerror}") from None
    if not any(each and each.whole.is_stream for each in (report_file, trace_file)):
        close_inherited_files()
    program = {**journal.blank_report(), "pid": child.process.pid, "began": began}

    def reports() -> list[Report]:
        return list(gatherer.reports.values())

    def whole() -> Report:
        return merged(program, reports())

    def gather() -> None:
        # An exception would end this process, and the program with it.
        with faults.Contained(events.WATCHING):
            if (news := gatherer.collect()) and report_file and not report_file.whole.is_stream:
                report_file.write(whole, dict, news)

    def timeline_of(*some: Report) -> object:
        return timeline(began, [(each, gatherer.timeline_of(each)) for each in some])

    status = child.wait(gather, GATHER_SECONDS)
    gatherer.collect()
    if report_file:
        report_file.write(whole, dict, reports() or [program])
    if trace_file:
        trace_file.write(lambda: timeline_of(*reports()), timeline_of, reports() or [program])
    return status, whole()


def _command(options: argparse.Namespace) -> list[str]:
    is_module = options.module is not None
    program = [*options.module, *options.script] if is_module else options.script
    program = program[1:] if program[:1] == ["--"] else program
    if not program:
        raise CannotStart("name a script, a command, or -m and a module")
    if is_module:
        if not _module_exists(program[0]):
            raise CannotStart(f"there is no module {program[0]!r}")
        return [sys.executable, "-m", *program]
    if _is_python_script(Path(program[0])):
        return [sys.executable, "--", *program]
    # This environment's commands come first: they are the ones that have the package.
    folders = [sysconfig.get_path("scripts"), *os.get_exec_path(), os.getcwd()]
    found = shutil.which(program[0], path=os.pathsep.join(folders))
    if found is None:
        raise CannotStart(f"there is no script or command {program[0]!r}")
    return [found, *program[1:]]


def _is_python_script(path: Path) -> bool:
    if os.path.isdir(path):
        return any(path.glob("__main__.py*"))
    if os.path.isfile(path) and os.access(path, os.X_OK) and path.suffix != ".py":
        with suppress(OSError), path.open("rb") as file:
            first_line = file.readline(256)
            is_for_another = first_line.startswith(b"#!") and b"python" not in first_line
            is_binary = b"\0" in first_line and path.suffix not in (".pyc", ".pyz", ".zip")
            return not (is_for_another or is_binary)
    return os.path.exists(path)


def _module_exists(name: str) -> bool:
    """Only its top package is looked for, since finding the rest would run that."""
    top = name.partition(".")[0]
    sys.path.insert(0, os.getcwd())
    try:
        return top.isidentifier() and importlib.util.find_spec(top) is not None
    finally:
        del sys.path[0]
