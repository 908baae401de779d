"""Lets threads call one autotuned Triton kernel at the same time.

Symptom: "'NoneType' object is not a mapping", or a kernel tuned and restored with another thread's tensors.
Cause: the autotuner keeps the arguments of the running call on itself.
Upstream: no report known.
Remove: when the autotuner passes a call's arguments along, and doesn't store them.
"""

import sys

from torchfix_fx.editing import Edits, Target
from torchfix_fx.isolation.thread_values import ThreadAttribute

MODULE = "triton.runtime.autotuner"
ONLY_LINES_WITH = {"Autotuner.run": ("nargs", "restore_copies")}


def apply(edits: Edits) -> None:
    for name in ("nargs", "restore_copies"):
        edits.set(sys.modules[MODULE].Autotuner, name, ThreadAttribute(name))


TARGETS = [Target(f"{MODULE}:Autotuner.run", "self, args, kwargs")]
