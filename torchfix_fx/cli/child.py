"""Runs a program as a child that behaves as if it had been started in this process's place.

Guarantees: the child shares the process group, the terminal and the open files. It gets each signal once, stops and
    goes on with this process, and on Linux is killed with it.
Not handled: SIGSTOP, when it is sent to this process alone.
"""

from __future__ import annotations

import ctypes
import os
import queue
import resource
import signal
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress

_STOPS = {signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU}
_OUR_OWN = ("KILL", "STOP", "SEGV", "BUS", "FPE", "ILL", "PIPE", "XFSZ")
_HANDLED = signal.valid_signals() - {signal.Signals[f"SIG{name}"] for name in _OUR_OWN}
_PR_SET_PDEATHSIG = 1
# A signal doesn't tell whether the whole group got it, as with Ctrl-C. This process of the group, which has all
# signals blocked, does. It pauses for a sender that goes through the processes one by one, as systemd does.
# It forgets a signal that nobody asks about, which was then sent to it and not to the group.
_WITNESS = """import select, signal, sys, time
old = set()
while True:
    if not select.select([0], [], [], 0.25)[0]:
        for number in old & signal.sigpending():
            signal.sigwait([number])
        old = signal.sigpending()
        continue
    number, old = int(sys.stdin.readline() or sys.exit()), set()
    time.sleep(0.02)
    print(number in signal.sigpending() and signal.sigwait([number]) == number, flush=True)"""


class Child:
    def __init__(self, command: list[str], variables: dict[str, str]) -> None:
        self.signals = queue.SimpleQueue[int]()
        self.stop_signal: int | None = None  # Until a SIGCONT follows it.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, _HANDLED)
        try:
            self.process = subprocess.Popen(
                command, env=variables, close_fds=False, preexec_fn=lambda: _prepare_child(mask)
            )
            # With the program's arguments, `pkill -f` finds it whenever it finds the program.
            witness = [sys.executable, "-I", "-S", "-c", _WITNESS, *command]
            self.witness = subprocess.Popen(witness, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)
            for number in _HANDLED:
                signal.signal(number, self._receive)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask - {signal.SIGCHLD})

    def wait(self, meanwhile: Callable[[], None], every: float) -> int:
        """Returns the exit status, or minus the signal that ended it."""
        is_stopped = False
        while True:
            pid, status = os.waitpid(self.process.pid, os.WNOHANG | os.WUNTRACED | os.WCONTINUED)
            if pid and (os.WIFEXITED(status) or os.WIFSIGNALED(status)):
                break
            is_stopped = os.WIFSTOPPED(status) if pid else is_stopped
            if is_stopped and self.stop_signal is not None:
                number, self.stop_signal = self.stop_signal, None
                _take_default_action(number)
            try:
                self._forward(self.signals.get(timeout=every))
            except queue.Empty:
                meanwhile()
        self.process.returncode = os.waitstatus_to_exitcode(status)
        self.witness.communicate()
        signal.signal(signal.SIGTTOU, signal.SIG_IGN)  # A job in the background may still print.
        return self.process.returncode

    def _receive(self, number: int, frame: object) -> None:
        if number in _STOPS or number == signal.SIGCONT:
            self.stop_signal = number if number in _STOPS else None
        self.signals.put(number)

    def _forward(self, number: int) -> None:
        if number == signal.SIGCHLD:
            return
        if self._reached_the_group(number) and os.getpgid(self.process.pid) == os.getpgrp():
            return
        if number != signal.SIGCONT or self.stop_signal is None:  # A later stop cancels it.
            os.kill(self.process.pid, number)

    def _reached_the_group(self, number: int) -> bool:
        assert self.witness.stdin and self.witness.stdout
        with suppress(BrokenPipeError):
            self.witness.stdin.write(b"%d\n" % number)
        return self.witness.stdout.readline() == b"True\n"


def close_inherited_files() -> None:
    """The program may close a pipe to say that it is ready, and this process mustn't keep that open."""
    for descriptor in map(int, os.listdir("/dev/fd")):
        with suppress(OSError):  # The listing's own is gone.
            if descriptor > 2 and os.get_inheritable(descriptor):
                os.close(descriptor)


def _prepare_child(mask: set[int | signal.Signals]) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _take_default_action(number: int) -> None:
    handler = signal.signal(number, signal.SIG_DFL) if number in _HANDLED | {signal.SIGPIPE} else None
    signal.raise_signal(number)
    if handler is not None:
        signal.signal(number, handler)


def end_by_signal(number: int) -> None:
    """End this process as the child ended, without a core dump that would replace the child's."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    _take_default_action(number)
