"""Numbers each trace's constants as that trace alone would.

Symptom: a graph has _param_constant5 where it has _param_constant3 without the other thread.
Cause: all tracers share one counter, a class attribute.
Upstream: no report known.
Remove: when each tracer has a counter of its own.
"""

import sys
from collections import defaultdict

from torchfix_fx.editing import Edits, Target
from torchfix_fx.isolation.thread_values import ThreadAttribute

MODULE = "torch.fx._symbolic_trace"


def apply(edits: Edits) -> None:
    counters = ThreadAttribute("_qualname_counter", idle=lambda: defaultdict(int))
    edits.set(sys.modules[MODULE].Tracer, "_qualname_counter", counters)


TARGETS = [
    Target(f"{MODULE}:Tracer._qualname_counter"),
    Target(f"{MODULE}:Tracer.get_fresh_qualname", "self, prefix"),
]
