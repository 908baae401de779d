"""Keeps the garbage collector out of calls that it would corrupt."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from torchfix_fx.hook import RLock

lock = RLock()


@contextmanager
def collector_paused() -> Iterator[None]:
    """Before Python 3.12, a collection can switch threads inside ast.parse or sys._current_frames."""
    with lock:
        pause = sys.version_info < (3, 12) and gc.isenabled()
        try:
            if pause:
                gc.disable()
            yield
        finally:
            if pause:
                gc.enable()
