"""Builds transformers' compiled flex_attention once, however many threads ask.

Symptom: threads each build their own singleton, or use one whose compiled function is still None.
Cause: WrappedFlexAttention tests and sets its state without a lock.
Upstream: no report known.
Remove: when transformers locks it.
"""

import sys

from torchfix_fx import threads
from torchfix_fx.edits import Edits
from torchfix_fx.guards import lock_calls
from torchfix_fx.patch import Patch, Target

MODULE = "transformers.integrations.flex_attention"


def apply(edits: Edits) -> None:
    lock = threads.new_lock()
    for method in ("__new__", "__init__"):
        lock_calls(edits, sys.modules[MODULE].WrappedFlexAttention, method, lock)


PATCH = Patch(
    "transformers-flex-cache",
    [
        Target(f"{MODULE}:WrappedFlexAttention.__new__", "cls, args, kwargs"),
        Target(f"{MODULE}:WrappedFlexAttention.__init__", "self(, training)?"),
    ],
    apply,
)
