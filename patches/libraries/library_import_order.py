"""Lets threads start importing transformers, diffusers, accelerate, peft, Triton and torchrec from any end.

Symptom: a _DeadlockError, a KeyError, or an ImportError about a partially initialized module.
Cause: the modules of each library import each other, as Dynamo's do.
Upstream: no report known.
Remove: when the modules of these libraries no longer import each other in cycles.

It adds these libraries to the packages that import-order runs on one thread at a time.
"""

from functools import partial

from torchfix_fx.editing import Edits, Target
from torchfix_fx.editing.edits import SET
from torchfix_fx.patches.process import import_order

LIBRARIES = ("transformers.", "diffusers.", "accelerate.", "peft.", "triton.", "torchrec.")
EFFECTS = [
    "Makes a thread wait to import from these libraries while another imports from them or from Dynamo."
]


def apply(edits: Edits) -> None:
    edits.note("", SET, partial(setattr, import_order, "PACKAGES", import_order.PACKAGES))
    import_order.PACKAGES += LIBRARIES


TARGETS = [Target(f"{import_order.__name__}:PACKAGES")]
