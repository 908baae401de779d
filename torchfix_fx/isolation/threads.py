"""What patches need to know about the calling thread."""

import re
import sys
import threading
from collections.abc import Callable
from typing import Any

from torchfix_fx.isolation import forks
from torchfix_fx.native import RLock, thread_id

# Tests of whether this thread has state that autograd's device threads would not see.
needs_own_backward: list[Callable[[], bool]] = []


class CompileThread(threading.Thread):
    """It runs a compile in the background. It is the package's, and draws from a random stream of its own."""


def has_greenlets() -> bool:
    """Then threading's ids are not those of threads."""
    return threading.get_ident is not thread_id


def _find_main() -> None:
    global _main
    _main = thread_id() if has_greenlets() else threading.main_thread().ident


def on_main_thread() -> bool:
    return thread_id() == _main


def compile_lock() -> Any:
    """Dynamo's lock. Until Dynamo is imported, one that nobody holds."""
    return getattr(sys.modules.get("torch._dynamo.convert_frame"), "compile_lock", None) or RLock()


def compile_lock_holder() -> int:
    """Its thread, or 0."""
    owner = re.search(r"owner=(\d+)", repr(compile_lock()))  # Only its repr tells.
    return int(owner[1]) if owner else 0


_main: int | None = None
_find_main()
forks.after_fork.append(_find_main)
