"""Makes the flags that Dynamo sets around a compiled call per thread.

Symptom: an error_on_graph_break block on one thread forbids graph breaks on another.
Cause: that flag, "inside a compiled module" and the CUDA graph override are globals.
Upstream: no report known.
Remove: when Dynamo keeps these three flags per thread.

The user's own error_on_graph_break block reaches its helpers.
"""

import sys
from typing import Any

from torchfix_fx.editing import AroundHook, Edits, Target
from torchfix_fx.isolation import blocks
from torchfix_fx.isolation.thread_values import Inherited, false, none, per_thread

UTILS, EVAL_FRAME = "torch._dynamo.utils", "torch._dynamo.eval_frame"
DECORATORS, CONVERT = "torch._dynamo.decorators", "torch._dynamo.convert_frame"


def apply(edits: Edits) -> None:
    holder = per_thread(edits, TARGETS)[UTILS]
    flag = Inherited(holder, "_error_on_graph_break")
    manager = sys.modules[DECORATORS].ErrorOnGraphBreakDecoratorContextManager

    @edits.surround(manager.__enter__)
    def begin(self: Any) -> AroundHook:
        block = flag.block(lambda: self.error_on_graph_break)
        block.values[self] = holder.values
        block.begin()
        yield

    @edits.surround(manager.__exit__)
    def end(self: object) -> AroundHook:
        if (block := blocks.to_end(self)) is not None:
            own_values = holder.values
            try:
                with flag.block(bool, reaches_helpers=False):  # A helper inherits nothing meanwhile.
                    holder.values = block.values[self]  # Restore the flag of the thread that began it.
                    yield
            finally:
                holder.values = own_values
                block.end()

    @edits.surround(sys.modules[CONVERT].ConvertFrameAssert.__call__)
    def keep_for_the_compile() -> AroundHook:  # A compile saves and restores the flag too.
        with flag.block(bool, reaches_helpers=False):
            yield


TARGETS = [
    Target(f"{UTILS}:_error_on_graph_break", idle=false),
    Target(f"{UTILS}:_cudagraph_override", since="2.14", idle=none),
    Target(f"{EVAL_FRAME}:_in_optimized_module", since="2.10", idle=false),
    Target(f"{UTILS}:_get_error_on_graph_break", ""),
    Target(f"{UTILS}:_set_error_on_graph_break", "value"),
    Target(f"{DECORATORS}:ErrorOnGraphBreakDecoratorContextManager.__exit__", "self, .*"),
    Target(f"{CONVERT}:ConvertFrameAssert.__call__"),
    Target(f"{EVAL_FRAME}:_is_in_optimized_module", "", since="2.10"),
]
