"""Lets threads unpickle GraphModules at the same time.

Symptom: a loaded GraphModule runs the code of the one that another thread was loading.
Cause: unpickling stores the saved forward on one shared class, and then traces it from there.
Upstream: no report known.
Remove: when each load has a class of its own.
"""

import sys

from torchfix_fx.editing import Edits, Target
from torchfix_fx.native import ThreadLocal

MODULE = "torch.fx.graph_module"


def apply(edits: Edits) -> None:
    module = sys.modules[MODULE]
    shared = module._CodeOnlyModule

    class Own(ThreadLocal):
        def __init__(self) -> None:
            self.subclass = type(shared.__name__, (shared,), {"__module__": MODULE})

    edits.redirect_to(module._deserialize_graph_module, Own(), {"_CodeOnlyModule": "subclass"})


TARGETS = [
    Target(f"{MODULE}:_CodeOnlyModule"),
    Target(f"{MODULE}:_deserialize_graph_module", "forward, body, graph_module_cls"),
]
