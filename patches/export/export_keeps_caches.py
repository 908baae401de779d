"""Stops a strict export from throwing away the compiled code that other threads are running.

Symptom: every compiled function recompiles, or fails in mid-call, when any thread exports with strict=True.
Cause: strict export begins with torch._dynamo.reset(), though it uses none of Dynamo's caches.
Upstream: no report known.
Remove: when strict export no longer resets Dynamo.

Once a second thread has made a compiled call, the compiled code stays. The reset's other effects are kept: recompile
limits start afresh, and functions that Dynamo had given up on are tried again.
"""

import sys

from torchfix_fx.editing import Edits, Target
from torchfix_fx.isolation import compiling_threads, threads
from torchfix_fx.patches.dynamo import cache_entries

MODULE = "torch._dynamo.functional_export"


def _reset_if_alone() -> None:
    dynamo = sys.modules["torch._dynamo"]
    with compiling_threads.dynamo_lock.hold():
        compiling_threads.enter()
        if not compiling_threads.more_than_one:
            # The reset takes the first anyway.
            with threads.compile_lock(), compiling_threads.no_newcomers():
                if not compiling_threads.more_than_one:
                    return dynamo.reset()
        for reference in dynamo.convert_frame.input_codes.seen + dynamo.convert_frame.output_codes.seen:
            if code := reference():
                cache_entries.revive(code)
        dynamo.reset_code_state()  # Which sizes have turned out to be dynamic.
        dynamo.TensorifyState.clear()
        dynamo.utils.warn_once_cache.clear()


def apply(edits: Edits) -> None:
    reset = edits.with_fallback(_reset_if_alone, sys.modules["torch._dynamo"].reset)
    edits.redirect(sys.modules[MODULE]._dynamo_graph_capture_for_export, {"reset": reset})


TARGETS = [
    Target("torch._dynamo:reset_code_state"),
    Target("torch._dynamo:TensorifyState.clear"),
    Target("torch._dynamo.utils:warn_once_cache"),
    Target(f"{MODULE}:_dynamo_graph_capture_for_export", "mod(, constraints, dynamic_shapes)?"),
]
