"""Makes the flags that Dynamo sets around a compiled call per thread.

Symptom: an error_on_graph_break block on one thread forbids graph breaks on another.
Cause: that flag, "inside a compiled module" and the CUDA graph override are globals.
Upstream: no report known.
Remove: when they are per thread upstream.
"""

import sys

from torchfix_fx.editing.declaration import Target
from torchfix_fx.editing.edits import Edits


def apply(edits: Edits) -> None:
    utils, eval_frame = sys.modules["torch._dynamo.utils"], sys.modules["torch._dynamo.eval_frame"]
    override = {"_cudagraph_override": lambda: None} if hasattr(utils, "_cudagraph_override") else {}
    edits.per_thread(utils, _error_on_graph_break=bool, **override)
    if hasattr(eval_frame, "_in_optimized_module"):
        edits.per_thread(eval_frame, _in_optimized_module=bool)


TARGETS = [
    Target("torch._dynamo.utils:_get_error_on_graph_break", ""),
    Target("torch._dynamo.utils:_set_error_on_graph_break", "value"),
    Target("torch._dynamo.eval_frame:OptimizedModule"),
    Target("torch._dynamo.eval_frame:_is_in_optimized_module", "", since="2.10"),
]
