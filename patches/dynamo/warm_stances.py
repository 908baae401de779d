"""Keeps warm calls compiled under the stances that forbid compiling.

Symptom: after the warm-up, calls from several threads raise "Detected recompile" under fail_on_recompile, and
    silently run eagerly under eager_on_recompile.
Cause: a lookup can miss a valid entry that another thread's hit is moving to the front. These stances replace the
    callback in which compile-once looks again.
Upstream: fixed in torch 2.16.
Remove: with support for torch 2.15.

Under any other stance, compiled calls use torch's own function to choose their callback.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from torchfix_fx.editing import AroundHook, Contained, Edits, Target
from torchfix_fx.isolation import compiling_threads
from torchfix_fx.native import mutex
from torchfix_fx.patches.dynamo import cache_entries, compile_once, python_rewinds
from torchfix_fx.patches.dynamo.shapes import Frame

MODULE = "torch._dynamo.eval_frame"
STANCES = ("fail_on_recompile", "eager_on_recompile")
RUN_ONLY = False  # The callback with which C++ runs what it finds, from any backend, and never calls Python.


def _looking_again(on_miss: Callable[..., object], backend: object) -> Callable[..., object]:
    def callback(frame: Frame, cache_entry: object, frame_state: dict[str, object]) -> object:
        with Contained("warm-stances"):
            if found := compile_once.look_again(backend, frame, frame_state):
                return python_rewinds.skip_the_next(found.value)
        return on_miss(frame, cache_entry, frame_state)

    cache_entries.link(callback, backend)
    return callback


def _run_eagerly(*miss: object) -> object:
    """What C++ does by itself in run-only mode. The frames below this one are left to it."""
    types = sys.modules["torch._dynamo.types"]
    strategy = types.FrameExecStrategy(types.FrameAction.DEFAULT, types.FrameAction.RUN_ONLY)
    return python_rewinds.skip_the_next(types.ConvertFrameReturn(strategy, apply_to_code=False))


def apply(edits: Edits) -> None:
    eval_frame, chosen = sys.modules[MODULE], SimpleNamespace()
    stock_callback, run_only = eval_frame._callback_from_stance, _looking_again(_run_eagerly, RUN_ONLY)

    def careful_callback(callback: Any) -> object:
        on_miss = stock_callback(callback)
        if not compiling_threads.more_than_one or on_miss is None:
            return on_miss
        return run_only if on_miss is RUN_ONLY else _looking_again(on_miss, on_miss)

    def follow_the_stance() -> None:
        with mutex:
            # With that option C++ raises at a miss, unless it has been told to only run what it finds.
            is_careful = (
                eval_frame._stance.stance in STANCES and not eval_frame._stance.skip_guard_eval_unsafe
            )
            chosen.callback = careful_callback if is_careful else stock_callback

    follow_the_stance()
    edits.redirect_to(eval_frame._TorchDynamoContext.__call__, chosen, {"_callback_from_stance": "callback"})

    @edits.surround(eval_frame._set_stance)
    def note_stance() -> AroundHook:
        yield
        follow_the_stance()


TARGETS = [
    Target(f"{MODULE}:_callback_from_stance", "callback"),
    Target(f"{MODULE}:_set_stance", "stance"),
    Target(f"{MODULE}:_TorchDynamoContext.__call__", "self, fn"),
    Target("torch._dynamo.types:FrameAction.RUN_ONLY"),
]
