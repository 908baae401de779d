"""Runs a backward pass on the calling thread, not on autograd's device threads, if it needs that thread's state.

Symptom: on a GPU, one thread's first backward and another's flex_attention compile wait for each other.
Cause: on a GPU, autograd runs every backward pass on one thread for each device. That thread may need the compile
    lock, while the lock's holder is waiting for a backward pass of its own. The device thread also can't see the
    values that the other patches keep per thread.
Upstream: no report known.
Remove: when no other patch requires it, and autograd's device threads no longer run compiles.
"""

import sys

import torch

from torchfix_fx.editing import AroundHook, Edits, Target
from torchfix_fx.isolation import compiling_threads, threads

EFFECTS = ["Turns autograd's multithreading off for a backward pass that needs its thread's own state."]


def _is_tracing() -> bool:
    in_mode = torch._C._len_torch_dispatch_stack() > 0
    in_fx = sys.modules["torch.fx._symbolic_trace"].CURRENT_PATCHER is not None
    return in_mode or in_fx or compiling_threads.is_compiling_here()


def apply(edits: Edits) -> None:
    edits.register(threads.needs_own_backward, _is_tracing)

    @edits.surround(torch.autograd.graph._engine_run_backward)
    def on_this_thread() -> AroundHook:
        for needs_own_backward in threads.needs_own_backward:
            if needs_own_backward():
                with torch.autograd.set_multithreading_enabled(False):
                    yield
                break


TARGETS = [
    Target("torch.autograd.graph:_engine_run_backward", "t_outputs, args, kwargs"),
    Target("torch.fx._symbolic_trace:CURRENT_PATCHER"),
]
