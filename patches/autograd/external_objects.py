"""Gives each thread its own table of the modules, streams and events that a compiled call refers to.

Symptom: a compiled call runs another thread's module, or on its stream, and returns wrong values.
Cause: a graph gets these objects from one global table, by index. Every compiled call refills that table before its
    graph runs.
Upstream: no report known.
Remove: when the table is per thread upstream.

A thread or a job gets a copy of the table of whoever starts it, since a backend may run its graph there.
"""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

from torchfix_fx.editing import AroundHook, Edits, HookRun, Target, context
from torchfix_fx.isolation import blocks
from torchfix_fx.isolation.thread_values import empty, per_thread
from torchfix_fx.patches.autograd import compiled_functions
from torchfix_fx.patches.autograd.compiled_functions import CompiledFunction

MODULE = "torch._dynamo.graph_bytecode_inputs"
TABLE = "index_to_external_object_weakref"
EFFECTS = ["Up to torch 2.13, wraps forward and backward of a compiled training graph that uses the table."]


def apply(edits: Edits) -> None:
    holder, wrappers = per_thread(edits, TARGETS)[MODULE], sys.modules[compiled_functions.MODULE]

    @context
    def using(table: Any) -> AroundHook:
        own_table = getattr(holder.values, TABLE)
        try:
            setattr(holder.values, TABLE, table.copy())
            yield
        finally:
            setattr(holder.values, TABLE, own_table)

    def for_helper() -> Callable[[], HookRun] | None:
        return partial(using, table.copy()) if (table := getattr(holder.values, TABLE)) else None

    edits.register(blocks.also_handed_over, for_helper)

    def restore_for_backward(function: CompiledFunction) -> None:
        if not getattr(holder.values, TABLE):
            return
        stock_forward, stock_backward = function.forward, function.backward

        def forward(ctx: Any, *args: Any) -> Any:
            ctx._torchfix_fx_objects = getattr(holder.values, TABLE).copy()
            return stock_forward(ctx, *args)

        def backward(ctx: Any, *args: Any) -> Any:
            getattr(holder.values, TABLE).update(ctx._torchfix_fx_objects)
            return stock_backward(ctx, *args)

        function.forward, function.backward = staticmethod(forward), staticmethod(backward)

    # The backward may run on another thread. From 2.14 torch carries the table over, imported by name.
    if hasattr(wrappers, TABLE):
        edits.relocate(wrappers, holder, TABLE)
    else:
        compiled_functions.on_compiled_function(edits, restore_for_backward)


TARGETS = [
    Target(f"{MODULE}:{TABLE}", idle=empty),
    Target(f"{MODULE}:keep_alive", idle=empty),
    Target(f"{MODULE}:get_external_object_by_index", "index"),
    Target(f"{MODULE}:store_user_object_weakrefs", "args"),
    *compiled_functions.TARGETS,
]
ONLY_LINES_WITH = compiled_functions.ONLY_LINES_WITH
