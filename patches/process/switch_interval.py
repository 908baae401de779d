"""Hands the GIL to other threads sooner while a compile runs beside them.

Symptom: other threads crawl during a compile, though nothing blocks them.
Cause: each torch call releases the GIL, and then waits a whole switch interval to get it back.
Upstream: Python's own behaviour.
Remove: when no supported Python has a GIL.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

from torchfix_fx.editing import AroundHook, Edits, Target
from torchfix_fx.isolation import compiling_threads, gil, switches

MODULE = "torch._guards"
SECONDS = 0.0002
EFFECTS = ["Lowers Python's switch interval to 0.2 ms during a compile, once a second thread is at work."]


@contextmanager
def _short_interval(seconds: float = SECONDS) -> Iterator[None]:
    before = sys.getswitchinterval()
    sys.setswitchinterval(min(before, seconds) + 1e-7)  # Python rounds down to whole microseconds.
    ours = sys.getswitchinterval()
    try:
        yield
    finally:
        if sys.getswitchinterval() == ours:  # Otherwise the program has chosen its own meanwhile.
            sys.setswitchinterval(before + 1e-7)


shortened = switches.nested(_short_interval)


def apply(edits: Edits) -> None:
    # Both Dynamo's compiles and those of backward graphs run in this block.
    @edits.surround(sys.modules[MODULE].compile_context)
    def share_the_gil() -> AroundHook:
        if compiling_threads.more_than_one and gil.is_on():
            with shortened():
                yield


TARGETS = [Target(f"{MODULE}:compile_context", "context")]
