"""What patches need to know about the calling thread."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable
from typing import Any

from torchfix_fx.hook import RLock, thread_id
from torchfix_fx.isolation import forks

# Tests of whether this thread has state that autograd's device threads would not see.
needs_own_backward: list[Callable[[], bool]] = []


def _find_main() -> None:
    global _main
    has_greenlets = threading.get_ident is not thread_id  # Then threading's ids are not those of threads.
    _main = thread_id() if has_greenlets else threading.main_thread().ident


def on_main_thread() -> bool:
    return thread_id() == _main


def compile_lock() -> Any:
    """Dynamo's lock. Until Dynamo is imported, one that nobody holds."""
    return getattr(sys.modules.get("torch._dynamo.convert_frame"), "compile_lock", None) or RLock()


def is_compiling_here() -> bool:
    return bool(compile_lock()._is_owned())


_main: int | None = None
_find_main()
forks.after_fork.append(_find_main)
