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

from torchfix_fx import threads
from torchfix_fx.edits import Edits
from torchfix_fx.patch import Patch, Target

MODULE = "torch._dynamo.eval_frame"


def _can_bypass(model: Any) -> bool:
    """Whether calling the model only calls a forward that Dynamo compiles, with other threads about."""
    steps = ("__call__", "_wrapped_call_impl", "_call_impl")
    if not threads.others_exist() or not isinstance(model, torch.nn.Module):
        return False
    if any(getattr(getattr(model, step), "__func__", None) is not getattr(torch.nn.Module, step) for step in steps):
        return False
    state = vars(torch.nn.modules.module) | vars(model)
    extras = ("ward_hooks", "ward_pre_hooks", "_compiled_call_impl", "_is_fsdp_managed_module")
    return (
        type(getattr(model.forward, "__func__", None)) is FunctionType
        and not any(value for name, value in state.items() if name.endswith(extras))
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
        if not _can_bypass(model):
            eval_frame.remove_from_cache(model)

    def optimize_assert(*args: Any, **kwargs: Any) -> Callable[[Any], Any]:
        optimize = eval_frame.optimize_assert(*args, **kwargs)
        return lambda model: optimize(_with_own_code(model.forward) if _can_bypass(model) else model)

    edits.redirect(
        eval_frame.export, {"remove_from_cache": remove_from_cache, "optimize_assert": optimize_assert}
    )


PATCH = Patch(
    "export-own-code",
    [
        Target(f"{MODULE}:export", "f, .*"),
        Target(f"{MODULE}:remove_from_cache", "f"),
        Target("torch._dynamo.trace_rules:check", "obj, is_inlined_call"),
    ],
    apply,
    until="2.10",
)
