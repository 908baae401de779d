"""Compiles each backward graph once, without holding up other threads' backward passes.

Symptom: threads reaching their first backward together each compile it, or fail in the attempt. On a GPU,
    every other thread's backward stops for the length of the compile.
Cause: the lazy compile tests and sets without a lock, on whichever thread autograd uses.
Upstream: no report known.
Remove: when AOTAutograd locks it.
"""

from typing import Any

from torchfix_fx.editing.edits import Edits
from torchfix_fx.hook import ThreadLocal
from torchfix_fx.isolation import company, threads, waits
from torchfix_fx.patches.autograd import compiled_functions
from torchfix_fx.patches.autograd.compiled_functions import CompiledFunction

EFFECTS = ["Wraps forward and backward of each compiled training graph, until its backward is compiled."]


class _Forward(ThreadLocal):
    has_uncompiled_backward = False


_forward = _Forward()


def _will_compile() -> bool:
    pending, _forward.has_uncompiled_backward = _forward.has_uncompiled_backward, False
    # A worker's first backward may hold up a thread that only runs eager code, and so never counts as company.
    return pending and (company.awake or not threads.on_main_thread())


def _compile_once(function: CompiledFunction) -> None:
    if function.compiled_bw is not None:
        return
    stock_forward, stock_backward, lock = function.forward, function.backward, waits.Lock()

    def is_compiled() -> bool:
        return function.compiled_bw is not None

    def needless() -> bool:
        # Inductor's backward compile takes the compile lock, so its holder must not wait for one.
        return is_compiled() or threads.is_compiling_here()

    def forward(ctx: object, *args: object) -> Any:
        _forward.has_uncompiled_backward |= not is_compiled()
        return stock_forward(ctx, *args)

    def backward(ctx: object, *args: object) -> Any:
        with waits.turn(lock, "a backward compile", needless):
            gradients = stock_backward(ctx, *args)
        if is_compiled() and function.backward is backward:  # Warm calls need neither wrapper.
            function.forward, function.backward = staticmethod(stock_forward), staticmethod(stock_backward)
        return gradients

    function.forward, function.backward = staticmethod(forward), staticmethod(backward)


def apply(edits: Edits) -> None:
    compiled_functions.on_compiled_function(edits, _compile_once)
    edits.register(threads.needs_own_backward, _will_compile)


TARGETS = [compiled_functions.TARGET]
