"""Builds transformers' compiled flex_attention once, however many threads ask.

Symptom: threads each build their own singleton, or use one whose compiled function is still None.
Cause: WrappedFlexAttention tests and sets its state without a lock.
Upstream: no report known.
Remove: when transformers locks it.
"""

import sys

from torchfix_fx.editing.declaration import Target
from torchfix_fx.editing.edits import Edits
from torchfix_fx.isolation import waits

MODULE = "transformers.integrations.flex_attention"


def apply(edits: Edits) -> None:
    wrapper = sys.modules[MODULE].WrappedFlexAttention
    take_turns = waits.taking_turns("building transformers' flex_attention")
    edits.surround(wrapper.__new__)(take_turns)
    edits.surround(wrapper.__init__)(take_turns)


TARGETS = [
    Target(f"{MODULE}:WrappedFlexAttention.__new__", "cls, args, kwargs"),
    Target(f"{MODULE}:WrappedFlexAttention.__init__", "self(, training)?"),
]
