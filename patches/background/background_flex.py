"""Keeps flex_attention compiled inside a call that runs eagerly while its own compile is pending.

Symptom: none on stock torch. Without this, such a call would build the dense attention matrix, and run out of memory.
Cause: flex_attention is fused only as a part of a compiled graph.
Upstream: not a fault of torch.
Remove: with background-worker.

The call waits for that compile, which uses the call's own backend.
"""

import sys
import weakref
from collections.abc import Callable
from types import CodeType, FunctionType, SimpleNamespace
from typing import Any

import torch

from torchfix_fx.editing import AroundHook, Edits, Return, Target, for_the_program
from torchfix_fx.editing.functions import layers
from torchfix_fx.editing.rewrite import stock_code
from torchfix_fx.patches.background.background_worker import this_thread

FLEX, CHECKPOINT = "torch.nn.attention.flex_attention", "torch.utils.checkpoint"


def _call_compiled(callback: object, function: FunctionType, arguments: dict[str, Any]) -> Any:
    config, set_callback = torch._dynamo.config, torch._C._dynamo.eval_frame.set_eval_frame
    # The whole model's graph would have held any number of masks and shapes.
    with config.patch(recompile_limit=config.accumulated_recompile_limit):
        try:
            set_callback(callback)
            return function(**arguments)
        finally:
            set_callback(None)


def _keep_compiled(edits: Edits) -> None:
    flex = layers(sys.modules[FLEX].flex_attention)[-1]

    def with_code(code: CodeType) -> FunctionType:
        return FunctionType(code, flex.__globals__, closure=flex.__closure__)

    stock = with_code(stock_code(flex.__code__))
    # Dynamo counts compiles by code, and these mustn't use up those of the program's torch.compile(flex_attention).
    in_eager_calls = with_code(stock.__code__.replace(co_name="flex_attention_in_an_eager_call"))

    @edits.surround(flex)
    def compile_it(every_argument: dict[str, Any]) -> AroundHook:
        # Dynamo skips a function that has been edited, so it is handed the one that it would have compiled.
        if torch._C._dynamo.eval_frame.get_eval_frame_callback() is not None:
            return Return(for_the_program(stock, **every_argument))
        if (call := this_thread.eager_call()) is not None and not torch.compiler.is_compiling():
            return Return(for_the_program(_call_compiled, call.callback, in_eager_calls, every_argument))
        yield from ()
        return None


class _Replay(SimpleNamespace):
    """Runs a checkpoint's function again, in the backward pass, as a part of the eager call that first ran it."""

    function: Callable[..., Any]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        outer = this_thread.eager_call
        try:
            this_thread.eager_call = weakref.ref(self)
            return self.function(*args, **kwargs)
        finally:
            this_thread.eager_call = outer


def _follow_checkpoints(edits: Edits) -> None:
    def replay_alike(holder: object, name: str) -> None:
        if (call := this_thread.eager_call()) is not None:
            setattr(holder, name, _Replay(function=getattr(holder, name), callback=call.callback))

    @edits.surround(sys.modules[CHECKPOINT]._CheckpointFrame.__init__)
    def without_reentry(self: object) -> AroundHook:
        yield
        replay_alike(self, "recompute_fn")

    @edits.surround(sys.modules[CHECKPOINT].CheckpointFunction.forward)
    def with_reentry(ctx: object) -> AroundHook:
        yield
        replay_alike(ctx, "run_function")


def apply(edits: Edits) -> None:
    _keep_compiled(edits)
    _follow_checkpoints(edits)


TARGETS = [
    Target(f"{CHECKPOINT}:_CheckpointFrame.__init__", "self, recompute_fn, .*"),
    Target(f"{CHECKPOINT}:CheckpointFunction.forward", "ctx, run_function, .*"),
    Target(f"{FLEX}:flex_attention", "query, key, value, .*"),
    Target("torch:_C._dynamo.eval_frame.get_eval_frame_callback"),
]
