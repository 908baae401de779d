"""Numbers each trace's constants as that trace alone would.

Symptom: a graph has _param_constant5 where it has _param_constant3 without the other thread.
Cause: all tracers share one counter, a class attribute.
Upstream: no report known.
Remove: when each tracer has its own.
"""

import sys
from collections import defaultdict

from torchfix_fx.editing.declaration import Target
from torchfix_fx.editing.edits import Edits
from torchfix_fx.hook import ThreadLocal

MODULE = "torch.fx._symbolic_trace"


class _Counters(ThreadLocal):
    def __init__(self) -> None:
        self.by_prefix: dict[str, int] = defaultdict(int)

    def __get__(self, tracer: object, owner: type | None = None) -> dict[str, int]:
        return self.by_prefix


def apply(edits: Edits) -> None:
    edits.set(sys.modules[MODULE].Tracer, "_qualname_counter", _Counters())


TARGETS = [
    Target(f"{MODULE}:Tracer._qualname_counter"),
    Target(f"{MODULE}:Tracer.get_fresh_qualname", "self, prefix"),
]
