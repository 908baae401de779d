"""Builds transformers' compiled flex_attention once, however many threads ask.

Symptom: threads each build their own singleton, or use one whose compiled function is still None.
Cause: WrappedFlexAttention tests and sets its state without a lock.
Upstream: no report known.
Remove: when transformers builds WrappedFlexAttention under a lock.
"""

import sys

from torchfix_fx.editing import Edits, Target
from torchfix_fx.isolation import lock_order
from torchfix_fx.isolation.locks import Lock

MODULE = "transformers.integrations.flex_attention"
ONLY_LINES_WITH = {"WrappedFlexAttention.__init__": ("_is_flex_compiled",)}


def apply(edits: Edits) -> None:
    wrapper = sys.modules[MODULE].WrappedFlexAttention
    take_turns = Lock(lock_order.CACHE_GETTER, "building transformers' flex_attention").around()
    edits.surround(wrapper.__new__)(take_turns)
    edits.surround(wrapper.__init__)(take_turns)


TARGETS = [
    Target(f"{MODULE}:WrappedFlexAttention.__new__", "cls, args, kwargs"),
    Target(f"{MODULE}:WrappedFlexAttention.__init__", "self(, training)?"),
]
