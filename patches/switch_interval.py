"""Hands the GIL to other threads sooner while a compile runs beside them.

Symptom: other threads crawl during a compile, though nothing blocks them.
Cause: each torch call releases the GIL, and then waits a whole switch interval to get it back.
Upstream: Python's own behaviour.
Remove: with the GIL.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

from torchfix_fx import aot, switches, threads
from torchfix_fx.edits import Edits
from torchfix_fx.patch import Patch, Target

DYNAMO = "torch._dynamo.convert_frame"
SECONDS = 0.0002


@contextmanager
def _short_interval() -> Iterator[None]:
    before = sys.getswitchinterval()
    sys.setswitchinterval(min(before, SECONDS) + 1e-7)  # Python rounds down to whole microseconds.
    ours = sys.getswitchinterval()
    try:
        yield
    finally:
        if sys.getswitchinterval() == ours:  # Otherwise the program has chosen its own meanwhile.
            sys.setswitchinterval(before + 1e-7)


def apply(edits: Edits) -> None:
    short_interval = switches.nested(edits, _short_interval)

    def during(module: Any, name: str) -> None:
        stock_block = getattr(module, name)

        @edits.replace(module, name)
        @contextmanager
        def block(*args: Any, **kwargs: Any) -> Iterator[Any]:
            with (
                short_interval() if threads.others_exist() else nullcontext(),
                stock_block(*args, **kwargs) as value,
            ):
                yield value

    during(sys.modules[DYNAMO], "compile_context")
    during(sys.modules[aot.TARGET.module], "compile_context")


PATCH = Patch(
    "switch-interval",
    [
        Target(f"{DYNAMO}:compile_context", "context"),
        Target(f"{aot.TARGET.module}:compile_context", "context"),
    ],
    apply,
)
