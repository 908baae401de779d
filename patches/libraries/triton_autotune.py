"""Lets threads call one autotuned Triton kernel at the same time.

Symptom: "'NoneType' object is not a mapping", or a kernel tuned and restored with another thread's tensors.
Cause: the autotuner keeps the arguments of the running call on itself.
Upstream: no report known.
Remove: when it passes them along instead.
"""

import sys
import weakref

from torchfix_fx.editing.declaration import Target
from torchfix_fx.editing.edits import Edits
from torchfix_fx.hook import ThreadLocal

MODULE = "triton.runtime.autotuner"


class _PerThreadAttribute(ThreadLocal):
    def __init__(self, name: str) -> None:
        self.name, self.values = name, weakref.WeakKeyDictionary[object, object]()

    def __get__(self, tuner: object, owner: type | None = None) -> object:
        if tuner is None or tuner not in self.values:
            raise AttributeError(self.name)
        return self.values[tuner]

    def __set__(self, tuner: object, value: object) -> None:
        self.values[tuner] = value


def apply(edits: Edits) -> None:
    for name in ("nargs", "restore_copies"):
        edits.set(sys.modules[MODULE].Autotuner, name, _PerThreadAttribute(name))


TARGETS = [Target(f"{MODULE}:Autotuner.run", "self, args, kwargs")]
