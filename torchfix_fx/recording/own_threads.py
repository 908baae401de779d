"""Starts the threads that watching needs. `threading` doesn't list them, and they take no signals."""

from __future__ import annotations

import signal
from collections.abc import Callable

from torchfix_fx.native import start_thread

# A thread gets these for its own fault, and faulthandler has to see them.
_FAULTS = {signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE, signal.SIGILL, signal.SIGABRT}


def start(function: Callable[..., object], *arguments: object) -> int:
    """A signal goes to any thread that doesn't block it, so ours would defeat the program's own mask."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, ())
    try:
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals() - _FAULTS)
        return start_thread(function, arguments)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
