"""Keeps compiles apart from strict export's run of Dynamo.

Symptom: a strict export fails beside a compile, or makes the compile fail.
Cause: strict export runs Dynamo, which is not thread-safe, without its lock.
Upstream: no report known.
Remove: when strict export takes Dynamo's compile lock.

Nobody can give up on torch's own lock, and code that an export runs may wait for a thread that compiles. So this uses a
lock of the package's, which compiles and resets share before they take torch's.
"""

import sys

from torchfix_fx.editing import Edits, Target
from torchfix_fx.isolation.compiling_threads import COMPILES, dynamo_lock

DYNAMO = "torch._dynamo.convert_frame"


def apply(edits: Edits) -> None:
    convert, dynamo = sys.modules[DYNAMO], sys.modules["torch._dynamo"]
    alone, shared = dynamo_lock.around(), dynamo_lock.around(share=COMPILES)
    edits.surround(convert.fullgraph_capture)(alone)
    edits.surround(convert.CheckFunctionManager.__init__)(alone)  # Guards share one scope.
    edits.surround(convert.CatchErrorsWrapper.__call__, part="compile_lock")(shared)
    edits.surround(dynamo.reset)(shared)
    edits.surround(dynamo.reset_code_caches)(shared)


TARGETS = [
    Target(f"{DYNAMO}:CatchErrorsWrapper.__call__"),
    Target("torch._dynamo:reset_code_caches"),
    Target(f"{DYNAMO}:CheckFunctionManager.__init__", "self, f_code, output_graph.*"),
    Target(f"{DYNAMO}:fullgraph_capture", "(frame|mod, args, kwargs).*"),
]
