"""Prints who waits for whom on SIGUSR1, if the program has no handler for it.

The handler is faulthandler's, which is in C: `signal.getsignal` doesn't show it, and the program's own replaces it. It
writes to a pipe, which wakes a thread of ours, also while the main thread waits in C++.
"""

from __future__ import annotations

import ctypes
import faulthandler
import fcntl
import functools
import os
import signal
from contextlib import suppress
from os import read  # gevent may replace it later.
from typing import Any

from torchfix_fx.isolation import forks
from torchfix_fx.recording import hangs

# A daemon closes all descriptors, and the lowest numbers then serve for its own files.
LOWEST_DESCRIPTOR = 200
_Handler = ctypes.c_void_p
_get_handler: Any = ctypes.PYFUNCTYPE(_Handler, ctypes.c_int)(("PyOS_getsig", ctypes.pythonapi))
_set_handler: Any = ctypes.PYFUNCTYPE(_Handler, ctypes.c_int, _Handler)(("PyOS_setsig", ctypes.pythonapi))


def listen() -> None:
    if _get_handler(signal.SIGUSR1) is not None:
        return
    listener, stock_register = _Listener(), faulthandler.register
    forks.after_fork.append(listener.renew)

    @functools.wraps(stock_register)
    def register(signum: int, *args: Any, **kwargs: Any) -> None:
        # faulthandler would think that its handler is still in place, and leave the signal as it is.
        if signum == signal.SIGUSR1:
            listener.stop()
        stock_register(signum, *args, **kwargs)

    faulthandler.register = register


def _new_pipe() -> list[int]:
    low = os.pipe()
    high = [fcntl.fcntl(end, fcntl.F_DUPFD_CLOEXEC, LOWEST_DESCRIPTOR) for end in low]
    for end in low:
        os.close(end)
    return high


class _Listener:
    def __init__(self) -> None:
        read_end, self.write_end = _new_pipe()
        faulthandler.register(signal.SIGUSR1, self.write_end, all_threads=False)
        self.handler = _get_handler(signal.SIGUSR1)
        self._read_from(read_end)

    def stop(self) -> None:
        if self.handler is not None:
            ours, current, self.handler = self.handler, _get_handler(signal.SIGUSR1), None
            faulthandler.unregister(signal.SIGUSR1)
            if current != ours:  # The program has set its own since, and that call has undone it.
                _set_handler(signal.SIGUSR1, current)

    def renew(self) -> None:
        """A forked child needs a pipe of its own, under the number that faulthandler knows."""
        if self._is_open():
            os.close(self.read_end)
            read_end, write_end = _new_pipe()
            os.dup2(write_end, self.write_end, inheritable=False)
            os.close(write_end)
            self._read_from(read_end)

    def _read_from(self, read_end: int) -> None:
        self.read_end, self.identity = read_end, os.fstat(read_end)
        os.set_blocking(self.write_end, False)
        hangs.in_the_background(self._answer)

    def _is_open(self) -> bool:
        with suppress(OSError):
            ends = (self.read_end, self.write_end)
            return all(os.path.samestat(os.fstat(end), self.identity) for end in ends)
        return False

    def _answer(self) -> None:
        with suppress(OSError):
            while self._is_open():
                # The stack comes in pieces, and this is the first.
                if b"Stack (" in read(self.read_end, 2**16):
                    hangs.show(hangs.describe("SIGUSR1"))
        self.stop()
