"""Lets a thread reset Dynamo while others call torch.compile() or compile a backward graph.

Symptom: "dictionary changed size during iteration" or "Cannot clear callbacks" from torch.compiler.reset(); before
    torch 2.10, a KeyError from a backward pass.
Cause: the reset walks the table of backends, to which torch.compile() adds without a lock. The reset also assumes
    that the compile lock excludes every compile, but a backward graph is compiled without that lock.
Upstream: no report known.
Remove: when the reset walks a copy of that table, and allows for other threads' backward compiles.
"""

import sys

import torch

from torchfix_fx.editing import Edits, Target
from torchfix_fx.isolation import compiling_threads

MODULE = "torch._dynamo.eval_frame"


def apply(edits: Edits) -> None:
    _walk_a_copy(edits)
    _pass_backward_compiles(edits)


def _walk_a_copy(edits: Edits) -> None:
    module = sys.modules[MODULE]

    def snapshot() -> list[object]:
        return list(module.cached_backends.values())

    edits.redirect(module._reset_guarded_backend_cache, {"cached_backends.values": snapshot})


def _pass_backward_compiles(edits: Edits) -> None:
    dynamo = sys.modules["torch._dynamo"]

    def clear_callbacks() -> None:
        try:
            dynamo.callback_handler.clear()
        except AssertionError:  # It has cleared them by then.
            if not compiling_threads.others():
                raise

    def clear_times() -> None:
        times = dynamo.utils.compilation_time_metrics
        if not compiling_threads.others():
            times.clear()
        for phase in list(times):  # A compile looks its phase up again as it ends.
            times[phase] = []

    edits.redirect(dynamo.reset, {"callback_handler.clear": clear_callbacks})
    if torch.__version__ < "2.10":
        edits.redirect(dynamo.utils.reset_frame_count, {"compilation_time_metrics.clear": clear_times})


TARGETS = [
    Target("torch._dynamo:callback_handler"),
    Target("torch._dynamo.utils:reset_frame_count", "", until="2.10"),
    Target(f"{MODULE}:cached_backends"),
    Target(f"{MODULE}:_reset_guarded_backend_cache", ""),
]
