"""Shows patches the autograd.Function that AOTAutograd builds for each compiled training graph."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from torchfix_fx.edits import Edits
from torchfix_fx.patch import Target

_MODULE = "torch._functorch._aot_autograd.runtime_wrappers"
TARGET = Target(f"{_MODULE}:RuntimeWrapper.post_compile", "self, compiled_fn, aot_config, runtime_metadata")


def on_compiled_function(edits: Edits, action: Callable[[Any], None]) -> None:
    wrapper = sys.modules[_MODULE].RuntimeWrapper
    stock_post_compile = wrapper.post_compile

    # The class is local to the function that defines it. This is where its `apply` comes out.
    @edits.replace(wrapper, "post_compile")
    def post_compile(self: Any, compiled_fn: Any, *args: Any, **kwargs: Any) -> Any:
        function = getattr(compiled_fn, "__self__", None)
        if isinstance(function, type) and hasattr(function, "compiled_bw"):
            action(function)
        return stock_post_compile(self, compiled_fn, *args, **kwargs)
