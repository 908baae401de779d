"""Gives an operator one object, however many threads first look it up at once.

Symptom: two objects for one operator, so that a table of decompositions or rules misses it for good.
Cause: torch.ops builds each namespace, operator and overload at first use, and stores it without a lock.
Upstream: no report known.
Remove: when that is locked.
"""

import sys

from torchfix_fx.editing.declaration import Target
from torchfix_fx.editing.edits import Edits
from torchfix_fx.editing.hooks import Answer, Steps
from torchfix_fx.isolation import forks

MODULE = "torch._ops"


def apply(edits: Edits) -> None:
    ops, lock = sys.modules[MODULE], forks.new_lock()

    def once(owner: object, name: str) -> Steps:
        with lock:  # Only a first use comes here, and it runs no user code.
            if name in vars(owner):
                return Answer(vars(owner)[name])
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
