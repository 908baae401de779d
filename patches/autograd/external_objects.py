"""Gives each thread its own table of the modules, streams and events that a compiled call refers to.

Symptom: a compiled call runs another thread's module, or on its stream, and returns wrong values.
Cause: every call refills one global table, which its graph then reads by index.
Upstream: no report known.
Remove: when the table is per thread upstream.
"""

import sys
from typing import Any

from torchfix_fx.editing.declaration import Target
from torchfix_fx.editing.edits import Edits
from torchfix_fx.patches.autograd import compiled_functions
from torchfix_fx.patches.autograd.compiled_functions import CompiledFunction

MODULE = "torch._dynamo.graph_bytecode_inputs"
TABLE = "index_to_external_object_weakref"
EFFECTS = ["Up to torch 2.13, wraps forward and backward of a compiled training graph that uses the table."]


def apply(edits: Edits) -> None:
    module, wrappers = sys.modules[MODULE], sys.modules[compiled_functions.MODULE]
    values = edits.per_thread(module, **{TABLE: type(getattr(module, TABLE))}, keep_alive=list)

    def restore_for_backward(function: CompiledFunction) -> None:
        if not getattr(values, TABLE):
            return
        stock_forward, stock_backward = function.forward, function.backward

        def forward(ctx: Any, *args: Any) -> Any:
            ctx._torchfix_fx_objects = getattr(values, TABLE).copy()
            return stock_forward(ctx, *args)

        def backward(ctx: Any, *args: Any) -> Any:
            getattr(values, TABLE).update(ctx._torchfix_fx_objects)
            return stock_backward(ctx, *args)

        function.forward, function.backward = staticmethod(forward), staticmethod(backward)

    # The backward may run on another thread. From 2.14 torch carries the table over, imported by name.
    if hasattr(wrappers, TABLE):
        edits.follow(wrappers, values, TABLE)
    else:
        compiled_functions.on_compiled_function(edits, restore_for_backward)


TARGETS = [
    Target(f"{MODULE}:{TABLE}"),
    Target(f"{MODULE}:get_external_object_by_index", "index"),
    Target(f"{MODULE}:store_user_object_weakrefs", "args"),
    compiled_functions.TARGET,
]
