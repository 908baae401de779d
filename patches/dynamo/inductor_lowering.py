"""Lets threads that call Inductor directly take turns at lowering and at generating code.

Symptom: assertions about layouts or devices in one compile, or in every later one, after two overlapped.
Cause: those steps set class attributes, such as FlexibleLayout.allow_indexing, and restore them.
Upstream: no report known.
Remove: when Inductor keeps those attributes per thread.

Both steps are pure Python, so threads gained nothing by overlapping there. Kernels still build in parallel.
"""

import sys

from torchfix_fx.editing import Edits, Target
from torchfix_fx.isolation import lock_order
from torchfix_fx.isolation.locks import Lock

MODULE = "torch._inductor.graph"


def apply(edits: Edits) -> None:
    lowering, take_turns = sys.modules[MODULE].GraphLowering, Lock(lock_order.LOWERING).around()
    edits.surround(lowering.run)(take_turns)
    edits.surround(lowering.codegen)(take_turns)


TARGETS = [
    Target(f"{MODULE}:GraphLowering.run", "self, args"),
    Target(f"{MODULE}:GraphLowering.codegen", "self"),
]
