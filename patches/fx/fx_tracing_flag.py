"""Makes FX's "a trace is running" flag per thread.

Symptom: "Detected that you are using FX to symbolically trace a dynamo-optimized function", or a
    compiled function that silently runs eagerly, while another thread traces or compiles.
Cause: every trace sets one global, and every compiled call reads it.
Upstream: fixed in torch 2.14.
Remove: with support for torch 2.13.
"""

import sys

from torchfix_fx.editing.declaration import Target
from torchfix_fx.editing.edits import Edits
from torchfix_fx.isolation import flags

MODULE = "torch.fx._symbolic_trace"


def apply(edits: Edits) -> None:
    flags.per_thread(edits, sys.modules[MODULE], "_is_fx_tracing_flag")


TARGETS = [
    Target(f"{MODULE}:_is_fx_tracing_flag"),
    Target(f"{MODULE}:is_fx_tracing", ""),
    Target(f"{MODULE}:is_fx_symbolic_tracing", "", since="2.9"),
    Target(f"{MODULE}:Tracer.trace", "self, root, concrete_args"),
]
