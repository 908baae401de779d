"""Keeps compiles apart from strict export's run of Dynamo.

Symptom: a strict export fails beside a compile, or makes the compile fail.
Cause: strict export runs Dynamo, which is not thread-safe, without its lock.
Upstream: no report known.
Remove: when torch takes the lock there.
"""

import sys

from torchfix_fx.editing.declaration import Target
from torchfix_fx.editing.edits import Edits
from torchfix_fx.editing.hooks import Steps
from torchfix_fx.isolation import waits

DYNAMO = "torch._dynamo.convert_frame"


def _under_compile_lock() -> Steps:
    with waits.turn(waits.CompileLock(), "a compile"):
        yield


def apply(edits: Edits) -> None:
    dynamo = sys.modules[DYNAMO]
    edits.surround(dynamo.fullgraph_capture)(_under_compile_lock)
    edits.surround(dynamo.CheckFunctionManager.__init__)(_under_compile_lock)  # Guards share one scope.


TARGETS = [
    Target(f"{DYNAMO}:compile_lock"),
    Target(f"{DYNAMO}:CheckFunctionManager.__init__", "self, f_code, output_graph.*"),
    Target(f"{DYNAMO}:fullgraph_capture", "(frame|mod, args, kwargs).*"),
]
