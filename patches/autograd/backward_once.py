"""Compiles each backward graph once, without holding up backward passes through other graphs.

Symptom: threads reaching their first backward together each compile it, or fail in the attempt. On a GPU,
    every other thread's backward stops for the length of the compile.
Cause: a backward graph is compiled when it is first needed, and no lock keeps a second thread from finding it
    missing too. On a GPU the compile runs on autograd's one thread for that device, which every backward pass
    needs.
Upstream: no report known.
Remove: when AOTAutograd compiles a backward graph under a lock, and not on autograd's device thread.

Until a graph's backward is compiled, threads that need it take turns under a lock of that graph's. A backward pass that
will compile runs on the calling thread, through autograd-thread, and so leaves the device thread free.
"""

from contextlib import nullcontext
from typing import Any

from torchfix_fx.editing import AroundHook, Edits, Hook
from torchfix_fx.isolation import compiling_threads, lock_order, threads
from torchfix_fx.isolation.locks import Lock
from torchfix_fx.native import ThreadLocal
from torchfix_fx.patches.autograd import compiled_functions
from torchfix_fx.patches.autograd.compiled_functions import CompiledFunction

EFFECTS = ["Wraps forward and backward of each compiled training graph, until its backward is compiled."]


class _Forward(ThreadLocal):
    has_uncompiled_backward = False


_forward = _Forward()


def _next_backward_compiles() -> bool:
    """It is asked once for each backward pass, and clears the flag."""
    pending, _forward.has_uncompiled_backward = _forward.has_uncompiled_backward, False
    # A thread that only runs eager code can be held up too, but `more_than_one` doesn't know of it. So a caller
    # other than the main thread counts as a sign of other threads.
    return pending and (compiling_threads.more_than_one or not threads.on_main_thread())


def _compile_once(function: CompiledFunction) -> None:
    if function.compiled_bw is not None:
        return
    stock_forward, stock_backward, lock = function.forward, function.backward, Lock(lock_order.BACKWARD)

    def is_compiled() -> bool:
        return function.compiled_bw is not None

    def forward(ctx: object, *args: object) -> Any:
        _forward.has_uncompiled_backward |= function.compiled_bw is None
        return stock_forward(ctx, *args)

    def take_turns() -> AroundHook:
        # Inductor's backward compile takes the compile lock, so a thread that has that lock mustn't wait here.
        with nullcontext() if compiling_threads.is_compiling_here() else lock.hold(may_pass=is_compiled):
            yield
        if is_compiled() and function.backward is backward:  # Warm calls need neither wrapper.
            function.forward, function.backward = staticmethod(stock_forward), staticmethod(stock_backward)

    def backward(ctx: object, *args: object) -> Any:
        with Hook(take_turns, "backward-once").run():
            return stock_backward(ctx, *args)

    function.forward, function.backward = staticmethod(forward), staticmethod(backward)


def apply(edits: Edits) -> None:
    compiled_functions.on_compiled_function(edits, _compile_once)
    edits.register(threads.needs_own_backward, _next_backward_compiles)


TARGETS, ONLY_LINES_WITH = compiled_functions.TARGETS, compiled_functions.ONLY_LINES_WITH
