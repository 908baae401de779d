"""Shows patches the autograd.Function that AOTAutograd builds for each compiled training graph."""

import sys
from collections.abc import Callable
from typing import Any, Protocol

from torchfix_fx.editing import AroundHook, Edits, Target

MODULE = "torch._functorch._aot_autograd.runtime_wrappers"
TARGETS = [
    Target(f"{MODULE}:_AOTDispatchAutogradFunctionFactory.build", since="2.16"),  # It defines the class.
    Target(f"{MODULE}:RuntimeWrapper.post_compile", "self, compiled_fn, aot_config, runtime_metadata"),
]
ONLY_LINES_WITH = {"_AOTDispatchAutogradFunctionFactory.build": ["compiled_bw"]}


class CompiledFunction(Protocol):
    compiled_bw: object  # None until the first backward pass has compiled it.
    forward: Callable[..., Any]
    backward: Callable[..., Any]


def on_compiled_function(edits: Edits, action: Callable[[CompiledFunction], None]) -> None:
    """Patches act in the catalogue's order, so a later one's wrappers go around an earlier one's."""

    # The class is local to the function that defines it. This is where its `apply` comes out.
    @edits.surround(sys.modules[MODULE].RuntimeWrapper.post_compile)
    def show(compiled_fn: object) -> AroundHook:
        function: Any = getattr(compiled_fn, "__self__", None)
        if issubclass(type(function), type) and hasattr(function, "compiled_bw"):
            action(function)
        yield
