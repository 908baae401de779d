"""Compiles each backward graph once, without holding up other threads' backward passes.

Symptom: threads reaching their first backward together each compile it, or fail in the attempt. On a GPU,
    every other thread's backward stops for the length of the compile.
Cause: the lazy compile tests and sets without a lock, on whichever thread autograd uses.
Upstream: no report known.
Remove: when AOTAutograd locks it.
"""

import threading
from typing import Any

from torchfix_fx import aot, threads
from torchfix_fx.edits import Edits
from torchfix_fx.patch import Patch


class _Forward(threading.local):
    has_uncompiled_backward = False


_forward = _Forward()


def _will_compile() -> bool:
    pending, _forward.has_uncompiled_backward = _forward.has_uncompiled_backward, False
    return pending and threads.others_exist()


def _compile_once(function: Any) -> None:
    if function.compiled_bw is not None:
        return
    stock_forward, stock_backward, lock = function.forward, function.backward, threads.new_lock()

    def is_compiled() -> bool:
        return function.compiled_bw is not None

    def needless() -> bool:
        # Inductor's backward compile takes the compile lock, so its holder must not wait for one.
        return is_compiled() or threads.is_compiling_here()

    def forward(ctx: Any, *args: Any) -> Any:
        _forward.has_uncompiled_backward |= not is_compiled()
        return stock_forward(ctx, *args)

    def backward(ctx: Any, *args: Any) -> Any:
        with threads.turn(lock, "a backward compile", needless):
            gradients = stock_backward(ctx, *args)
        if is_compiled() and function.backward is backward:  # Warm calls need neither wrapper.
            function.forward, function.backward = staticmethod(stock_forward), staticmethod(stock_backward)
        return gradients

    function.forward, function.backward = staticmethod(forward), staticmethod(backward)


def apply(edits: Edits) -> None:
    aot.on_compiled_function(edits, _compile_once)
    edits.append(threads.needs_own_backward, _will_compile)


PATCH = Patch("backward-once", [aot.TARGET], apply, requires=("autograd-thread",))
