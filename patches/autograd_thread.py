"""Runs a backward pass on the calling thread while that thread has state of its own.

Symptom: on a GPU, one thread's first backward and another's flex_attention compile wait for each other.
Cause: autograd's device thread needs the compile lock, whose holder is waiting for the device thread.
    That thread also can't see the values that the other patches keep per thread.
Upstream: no report known.
Remove: when no patch requires it and the device thread no longer compiles.
"""

import sys
from typing import Any

import torch

from torchfix_fx import threads
from torchfix_fx.edits import Edits
from torchfix_fx.patch import Patch, Target


def apply(edits: Edits) -> None:
    graph, fx = sys.modules["torch.autograd.graph"], sys.modules["torch.fx._symbolic_trace"]
    stock_run_backward = graph._engine_run_backward

    def is_tracing() -> bool:
        in_mode = torch._C._len_torch_dispatch_stack() > 0
        return in_mode or fx.CURRENT_PATCHER is not None or threads.is_compiling_here()

    @edits.replace(torch.autograd, "_engine_run_backward")
    @edits.replace(graph, "_engine_run_backward")
    def run_backward(*args: Any, **kwargs: Any) -> Any:
        for needs_own_backward in threads.needs_own_backward:
            if needs_own_backward():
                with torch.autograd.set_multithreading_enabled(False):
                    return stock_run_backward(*args, **kwargs)
        return stock_run_backward(*args, **kwargs)

    edits.append(threads.needs_own_backward, is_tracing)


PATCH = Patch(
    "autograd-thread",
    [
        Target("torch.autograd.graph:_engine_run_backward", "t_outputs, args, kwargs"),
        Target("torch.autograd:_engine_run_backward", "t_outputs, args, kwargs"),
        Target("torch.fx._symbolic_trace:CURRENT_PATCHER"),
    ],
    apply,
)
