"""Lets threads generate the code of one graph at the same time.

Symptom: a NameError, a SyntaxError or wrong values when threads make the first call to a lazily built
    GraphModule together, as they do after sharing a compile.
Cause: Graph.python_code swaps the function that names each node, on the shared nodes themselves. Without
    the GIL, two graphs can also get one file name, and so each other's source.
Upstream: no report known.
Remove: when code generation leaves the nodes alone.
"""

import sys
import weakref

from torchfix_fx.editing import AroundHook, Edits, Target
from torchfix_fx.isolation import lock_order
from torchfix_fx.isolation.locks import Lock
from torchfix_fx.native import mutex

MODULE = "torch.fx.graph"


def apply(edits: Edits) -> None:
    locks = weakref.WeakKeyDictionary[object, Lock]()  # On the graph, a lock would be pickled.

    @edits.surround(sys.modules[MODULE].Graph.python_code)
    def one_at_a_time(self: object) -> AroundHook:
        with locks.setdefault(self, Lock(lock_order.GRAPH_CODE)).hold():
            yield

    @edits.surround(sys.modules[f"{MODULE}_module"]._EvalCacheLoader._get_key)
    def one_key_each() -> AroundHook:
        with mutex:
            yield


TARGETS = [
    Target(f"{MODULE}:Graph.python_code", "self, root_module.*"),
    Target(f"{MODULE}_module:_EvalCacheLoader._get_key", "self"),
]
