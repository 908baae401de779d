"""Warns once when a second thread runs CUDA graphs, unless `cuda-graphs` has made that safe.

Symptom: with mode="reduce-overhead", a thread silently gets another's outputs.
Cause: see `cuda-graphs`, which applies only to the releases on which it has been run on a GPU.
Upstream: https://github.com/pytorch/pytorch/issues/123177
Remove: when `cuda-graphs` covers every supported release.
"""

import sys
from collections.abc import Callable
from typing import Any

import torch

from torchfix_fx.editing import AroundHook, Edits, Return, Target
from torchfix_fx.log import warn_once
from torchfix_fx.patches.cuda import graph_users

TREES = "torch._inductor.cudagraph_trees"
MESSAGE = (
    'a second thread is running CUDA graphs (mode="reduce-overhead" or "max-autotune"). On this torch, threads can '
    "get each other's outputs. Run graphs from one thread, or set TORCHFIX_FX_ENABLE=graphs-on-one-thread."
)


def apply(edits: Edits) -> None:
    if graph_users.each_has_its_own:
        return
    first = graph_users.FirstUser()

    @edits.surround(sys.modules[TREES].cudagraphify_impl)
    def notice_callers() -> AroundHook:
        graphed: Callable[[Any], Any] = yield

        def run(inputs: Any) -> Any:
            # In a backward pass this may be autograd's thread, which works for the forward's.
            if not first.is_here and torch._C._current_graph_task_id() == -1 and not first.claim():
                warn_once(MESSAGE)
            return graphed(inputs)

        return Return(run)


TARGETS = [Target(f"{TREES}:cudagraphify_impl", "model, inputs, static_input_idxs, args, kwargs")]
