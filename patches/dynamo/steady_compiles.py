"""Throws a compile away, and compiles again, if another thread changed the model meanwhile. Opt-in.

Symptom: after `model.eval()` or any other change during another thread's compile, calls give wrong values for good.
Cause: the graph is traced from the old state, and its guards are built from the new.
Upstream: no report known.
Remove: when Dynamo builds each guard from the value that it traced.

checked_compiles.py finds the change. Unlike a compile in the background, this makes no rehearsal: the caller would wait
for a second trace, and see it in torch's counters and logs.
"""

import _thread
import sys
from collections.abc import Callable
from typing import Any

import torch

from torchfix_fx import events
from torchfix_fx.editing import Edits, Target
from torchfix_fx.log import warn_once
from torchfix_fx.native import ThreadLocal
from torchfix_fx.patches.dynamo import checked_compiles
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


def run_eagerly_once() -> Any:
    """An answer for Dynamo's callback: the frame and all that it calls run as they are. The next call asks again."""
    eval_frame, types = torch._C._dynamo.eval_frame, sys.modules["torch._dynamo.types"]
    # From torch 2.12, a call with fullgraph=True raises unless it has counted a compiled frame.
    if set_count := getattr(eval_frame, "set_fullgraph_compiled_frame_count", None):
        count = set_count(-1)
        set_count(count or 1)
    skip_all = types.FrameExecStrategy(types.FrameAction.SKIP, types.FrameAction.SKIP)
    return types.ConvertFrameReturn(skip_all, apply_to_code=False)


def apply(edits: Edits) -> None:
    # With no other thread, nothing can change meanwhile.
    edits.register(checked_compiles.wanted, lambda: until_steady if _thread._count() else None)


TARGETS = [Target("torch._dynamo.types:ConvertFrameReturn"), Target("torch._dynamo.types:FrameExecStrategy")]
