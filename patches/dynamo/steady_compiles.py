"""Throws a compile away, and compiles again, if another thread changed the model meanwhile.

Symptom: after `model.eval()` or any other change during another thread's compile, calls give wrong values for good.
Cause: the graph is traced from the old state, and its guards are built from the new.
Upstream: no report known.
Remove: when Dynamo builds each guard from the value that it traced.

checked_compiles.py finds the change. Unlike a compile in the background, this makes no rehearsal: the caller would wait
for a second trace, and see it in torch's counters and logs.
"""

import _thread
from collections.abc import Callable
from typing import Any

from torchfix_fx import events
from torchfix_fx.editing import Edits, Target
from torchfix_fx.log import warn_once
from torchfix_fx.native import ThreadLocal
from torchfix_fx.patches.dynamo import checked_compiles
from torchfix_fx.patches.dynamo.cache_entries import run_eagerly_once
from torchfix_fx.patches.dynamo.checked_compiles import Check

ATTEMPTS = 3


class _UntilSteady(Check, ThreadLocal):
    attempt = 1

    def after_a_change(self, what: str, compile_again: Callable[[], Any]) -> Any:
        events.emit("compile-discarded", reason=f"{what} changed meanwhile")
        if self.attempt == ATTEMPTS:
            warn_once(f"a call ran uncompiled, because {what} kept changing during its compile.")
            return run_eagerly_once()
        try:
            self.attempt += 1
            return compile_again()
        finally:
            self.attempt -= 1


until_steady = _UntilSteady()


def apply(edits: Edits) -> None:
    # With no other thread, nothing can change meanwhile.
    edits.register(checked_compiles.wanted, lambda: until_steady if _thread._count() else None)


TARGETS = [Target("torch._dynamo.types:ConvertFrameReturn"), Target("torch._dynamo.types:FrameExecStrategy")]
