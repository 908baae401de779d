"""Makes a strict export trace a copy of forward's code, and leave the original's compiled code alone.

Symptom: a segmentation fault, or a recompile, when a thread exports a class that another is compiling,
    running compiled or exporting.
Cause: strict export frees Dynamo's cache for the code of forward, before and after it traces.
Upstream: torch 2.10 exports without that cache.
Remove: with support for torch 2.9.
"""

import sys
from collections.abc import Callable
from types import FunctionType, MethodType
from typing import Any

import torch

from torchfix_fx.editing import Edits, Target
from torchfix_fx.isolation import compiling_threads
from torchfix_fx.patches.dynamo import cache_entries

MODULE = "torch._dynamo.eval_frame"
CALL_STEPS = ("__call__", "_wrapped_call_impl", "_call_impl")
DETOURS = ("ward_hooks", "ward_pre_hooks", "_compiled_call_impl", "_is_fsdp_managed_module")


def _only_calls_forward(model: Any) -> bool:
    """Whether calling the model is exactly a call of a forward that Dynamo compiles."""
    if not isinstance(model, torch.nn.Module):
        return False
    state = vars(torch.nn.modules.module) | vars(model)
    return (
        all(getattr(type(model), step) is getattr(torch.nn.Module, step) for step in CALL_STEPS)
        and state.keys().isdisjoint(CALL_STEPS)
        and not any(value for name, value in state.items() if name.endswith(DETOURS))
        and type(getattr(model.forward, "__func__", None)) is FunctionType
        and not sys.modules["torch._dynamo.trace_rules"].check(model.forward)
    )


def _with_own_code(method: MethodType) -> MethodType:
    old: Any = method.__func__
    new = FunctionType(old.__code__.replace(), old.__globals__, None, old.__defaults__, old.__closure__)
    new.__kwdefaults__ = old.__kwdefaults__
    return MethodType(new, method.__self__)


def apply(edits: Edits) -> None:
    eval_frame = sys.modules[MODULE]

    def remove_from_cache(model: Any) -> None:
        if not any(hasattr(each, "__code__") for each in (model, getattr(model, "forward", None))):
            return eval_frame.remove_from_cache(model)  # It resets Dynamo, whose lock comes before ours.
        with compiling_threads.no_newcomers():
            if not compiling_threads.more_than_one or not _only_calls_forward(model):
                eval_frame.remove_from_cache(model)
            else:
                cache_entries.revive(model.forward.__code__)

    def optimize_assert(*args: Any, **kwargs: Any) -> Callable[[Any], object]:
        optimize = eval_frame.optimize_assert(*args, **kwargs)

        def optimize_copy(model: Any) -> object:
            use_copy = compiling_threads.more_than_one and _only_calls_forward(model)
            return optimize(_with_own_code(model.forward) if use_copy else model)

        return edits.with_fallback(optimize_copy, optimize)

    edits.redirect(
        eval_frame.export, {"remove_from_cache": remove_from_cache, "optimize_assert": optimize_assert}
    )


TARGETS = [
    Target(f"{MODULE}:export", "f, .*"),
    Target(f"{MODULE}:remove_from_cache", "f"),
    Target("torch._dynamo.trace_rules:check", "obj, is_inlined_call"),
]
