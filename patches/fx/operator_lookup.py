"""Gives an operator one object, however many threads first look it up at once.

Symptom: two objects for one operator, so that a table of decompositions or rules misses it for good.
Cause: torch.ops builds each namespace, operator and overload at first use, and stores it without a lock.
Upstream: no report known.
Remove: when torch.ops stores what it builds under a lock.
"""

import sys

from torchfix_fx.editing import AroundHook, Edits, Return, Target
from torchfix_fx.native import mutex

MODULE = "torch._ops"


def apply(edits: Edits) -> None:
    ops = sys.modules[MODULE]

    def once(owner: object, name: str) -> AroundHook:
        with mutex:  # Only a first use comes here, and it runs no user code.
            if name in vars(owner):
                return Return(vars(owner)[name])
            yield
        return None

    edits.surround(ops._Ops.__getattr__)(lambda self, name: once(self, name))
    edits.surround(ops._OpNamespace.__getattr__)(lambda self, op_name: once(self, op_name))
    edits.surround(ops.OpOverloadPacket.__getattr__)(lambda self, key: once(self, key))


TARGETS = [
    Target(f"{MODULE}:_Ops.__getattr__", "self, name"),
    Target(f"{MODULE}:_OpNamespace.__getattr__", "self, op_name"),
    Target(f"{MODULE}:OpOverloadPacket.__getattr__", "self, key"),
]
