"""Lets threads run torch.export.save at the same time.

Symptom: "Refusing to stomp on existing FakeTensor reducer".
Cause: each save registers a pickle reducer for the whole process, and removes it afterwards.
Upstream: no report known.
Remove: when the save uses a pickler of its own.
"""

import copyreg
import sys
from collections import Counter
from typing import Any

from torchfix_fx.editing import Edits, Target
from torchfix_fx.native import mutex

MODULE = "torch._export.serde.serialize"


class _SharedReducers:
    """Takes the place of copyreg's table. A reducer stays until the last save that needs it ends."""

    def __init__(self) -> None:
        self.users = Counter[type]()

    def register(self, kind: type, reducer: Any) -> None:
        with mutex:
            self.users[kind] += 1
            copyreg.pickle(kind, reducer)

    def __contains__(self, kind: type) -> bool:
        with mutex:
            return kind in copyreg.dispatch_table and not self.users[kind]

    def __delitem__(self, kind: type) -> None:
        with mutex:
            self.users[kind] -= 1
            if not self.users[kind]:
                del copyreg.dispatch_table[kind]


def apply(edits: Edits) -> None:
    reducers = _SharedReducers()
    names = {"copyreg.dispatch_table": reducers, "copyreg.pickle": reducers.register}
    edits.redirect(sys.modules[MODULE].serialize_torch_artifact, names)


TARGETS = [Target(f"{MODULE}:serialize_torch_artifact", "artifact(, pickle_protocol)?")]
