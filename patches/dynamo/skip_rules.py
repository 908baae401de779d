"""Keeps Dynamo's skip rules in force on other threads while one compile sets them aside.

Symptom: torch's own frames, such as those of nn.Module.__call__, are compiled, and the model is compiled twice.
Cause: a compile sets a global to inline everything, and other threads read it before they take the lock.
Upstream: no report known.
Remove: when that flag is per thread upstream.
"""

import sys

from torchfix_fx.editing.declaration import Target
from torchfix_fx.editing.edits import Edits

MODULE = "torch._dynamo.trace_rules"


def apply(edits: Edits) -> None:
    edits.per_thread(sys.modules[MODULE], _force_inline_flag=bool)


TARGETS = [Target(f"{MODULE}:_force_inline_flag"), Target(f"{MODULE}:_force_inline", "")]
