"""Keeps the garbage collector out of calls that it would corrupt."""

import gc
import sys

from torchfix_fx.editing.hooks import AroundHook, context
from torchfix_fx.native import RLock

lock = RLock()  # Not the mutex, whose holder is one of the threads that a stall's report has to show.
_OUT_OF_REACH = 2**31 - 7  # A threshold that no program sets, so one that it sets meanwhile is seen and kept.
_thresholds: list[int] = []  # What each open pause has found, outermost first.


@context
def collector_paused() -> AroundHook:
    """Before Python 3.12, a collection can switch threads inside ast.parse, sys._current_frames or f_back.

    Whether the collector is enabled is the program's business, so only its threshold is touched.
    """
    if sys.version_info >= (3, 12):
        return
    with lock:
        _thresholds.append(gc.get_threshold()[0])
        try:
            gc.set_threshold(_OUT_OF_REACH)
            yield
        finally:
            _end_pause()


def _end_pause() -> None:
    if gc.get_threshold()[0] == _OUT_OF_REACH:
        gc.set_threshold(_thresholds[-1])
    _thresholds.pop()


def end_lost_pauses() -> None:
    """In a forked child, which lacks the thread that had paused the collector."""
    while _thresholds and not lock._is_owned():  # type: ignore[attr-defined]
        _end_pause()
