"""Stops a strict export from throwing away the compiled code that other threads are running.

Symptom: every compiled function recompiles, or fails in mid-call, when any thread exports with strict=True.
Cause: strict export begins with torch._dynamo.reset(), though it uses none of Dynamo's caches.
Upstream: no report known.
Remove: when it no longer does.

Once a second thread is at work the compiled code stays, and only the recompile limits start afresh.
"""

import sys

from torchfix_fx.editing.declaration import Target
from torchfix_fx.editing.edits import Edits
from torchfix_fx.isolation import company
from torchfix_fx.patches.dynamo import cache_entries

MODULE = "torch._dynamo.functional_export"


def _reset_if_alone() -> None:
    dynamo = sys.modules["torch._dynamo"]
    with company.while_alone() as alone:
        if alone:
            dynamo.reset()
            return
    for reference in list(dynamo.convert_frame.input_codes.seen):
        if code := reference():
            cache_entries.renew_budget(code)


def apply(edits: Edits) -> None:
    edits.redirect(sys.modules[MODULE]._dynamo_graph_capture_for_export, {"reset": _reset_if_alone})


TARGETS = [Target(f"{MODULE}:_dynamo_graph_capture_for_export", "mod(, constraints, dynamic_shapes)?")]
