"""Stops a strict export from throwing away the compiled code that other threads are running.

Symptom: every compiled function recompiles, or fails in mid-call, when any thread exports with strict=True.
Cause: strict export begins with torch._dynamo.reset(), though it uses none of Dynamo's caches.
Upstream: no report known.
Remove: when it no longer does.
"""

import sys

from torchfix_fx import threads
from torchfix_fx.edits import Edits
from torchfix_fx.patch import Patch, Target

MODULE = "torch._dynamo.functional_export"


def _reset_if_alone() -> None:
    if not threads.others_exist():
        sys.modules["torch._dynamo"].reset()


def apply(edits: Edits) -> None:
    edits.redirect(sys.modules[MODULE]._dynamo_graph_capture_for_export, {"reset": _reset_if_alone})


PATCH = Patch(
    "export-keeps-caches",
    [Target(f"{MODULE}:_dynamo_graph_capture_for_export", "mod(, constraints, dynamic_shapes)?")],
    apply,
    since="2.10",
)
