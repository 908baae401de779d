"""Keeps a call's adapter_names, and a disable_adapter() block, to the thread that asked and its helpers.

Symptom: a request gets another request's adapter, or none; adapters stay off after two blocks have crossed.
Cause: adapter_names puts hooks on the model's layers for the length of a call. disable_adapter() sets a flag on each.
Upstream: no report known.
Remove: when peft passes the choice of adapter down with each call, and doesn't store it on the layers.

disable_adapter() then leaves `requires_grad` alone, since another thread may be training the adapter. For prompt
learning and adaption prompts it replaces methods and modules, and stays as it is.
"""

import sys
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch

from torchfix_fx.editing import AroundHook, Edits, Return, Target, faults
from torchfix_fx.native import mutex
from torchfix_fx.patches.libraries.module_values import HOLDER, ModuleValues, Values, holding, reach_helpers

MODEL, MIXED = "peft.peft_model", "peft.mixed_model"
LAYERS, WRAPPERS = "peft.tuners.tuners_utils", "peft.utils.other"
# The tuners that take adapter_names. Older releases lack all but the first.
TUNERS = {"lora": "LoraModel", "road": "RoadModel", "glora": "GloraModel"}
LAYER_FLAG, MODEL_FLAG, HOOK = "_disable_adapters", "_adapters_disabled", "hook"
EFFECTS = [
    "Keeps per-thread values in an attribute of each adapter layer that a call or a block has used.",
    "Leaves one forward pre-hook on each layer that has been given adapter_names.",
]
ONLY_LINES_WITH = {f"{tuner}._enable_peft_forward_hooks": ("partial",) for tuner in TUNERS.values()}


class _CallHook(NamedTuple):
    """What peft is about to register for the length of one call."""

    call: ModuleValues
    hook: Callable[..., object]


def _in_a_call() -> AroundHook:
    def bind(function: Callable[..., object], *args: object, **kwargs: object) -> object:
        hook = partial(function, *args, **kwargs)
        # Only the hooks for gradient checkpointing have positional arguments. They have to outlast the call.
        return hook if args else _CallHook(call, hook)

    with ModuleValues() as call:
        yield SimpleNamespace(partial=bind)


def _keep_hook_in_its_call(self: Any, hook: object) -> AroundHook:
    if type(hook) is not _CallHook:
        yield
        return None
    hook.call.give(self, HOOK, hook.hook)
    # It stays, so that no request changes the hooks that other threads are running, or have compiled.
    with mutex:
        if run_own_hooks not in self._forward_pre_hooks.values():
            self.register_forward_pre_hook(run_own_hooks, with_kwargs=True)
    return Return(SimpleNamespace(remove=faults.nothing))


def run_own_hooks(module: object, args: object, kwargs: object = None) -> object:
    """torch passes no `kwargs` while another thread is still registering this."""
    if kwargs is None:
        return None
    for values in holding(module, HOOK)[::-1]:
        # The block of a helper's parent can end at any time.
        if (hook := values.get(HOOK)) is not None:
            args, kwargs = hook(module, args, kwargs)
    return args, kwargs


def _leave_the_hook_out() -> AroundHook:
    """Of a pickle or a copy, which then loads without the package."""
    state = yield
    hooks = state.get("_forward_pre_hooks", {}).copy()
    for key in [key for key, hook in hooks.items() if hook is run_own_hooks]:
        for name in ("_forward_pre_hooks", "_forward_pre_hooks_with_kwargs"):
            state[name] = state[name].copy()
            state[name].pop(key, None)


def _flag(name: str) -> property:
    def read(module: Any) -> bool:
        own = holding(module, name)
        return (own[0] if own else module._torchfix_fx_dict).get(name, False)

    def write(module: Any, value: bool) -> None:
        own = holding(module, name)
        (own[0] if own else module._torchfix_fx_dict)[name] = value

    return property(read, write)


def can_confine(model: Any) -> bool:
    """Whether disable_adapter() only sets flags on this model."""
    return not any(each.is_prompt_learning or each.is_adaption_prompt for each in model.peft_config.values())


def _only_set_the_flag(self: Any, enabled: bool) -> AroundHook:
    # A tuner that extends this method may freeze more weights, and count on it to thaw them again.
    if holding(self, LAYER_FLAG) and self.enable_adapters.__module__ in (LAYERS, WRAPPERS):
        setattr(self, LAYER_FLAG, not enabled)
        return Return(None)
    yield
    return None


def _confine_adapter_names(edits: Edits) -> None:
    edits.surround(torch.nn.Module.register_forward_pre_hook)(_keep_hook_in_its_call)
    edits.surround(torch.nn.Module.__getstate__)(_leave_the_hook_out)
    for package, name in TUNERS.items():
        tuner: Any = getattr(sys.modules.get(f"peft.tuners.{package}.model"), name, None)
        if hasattr(tuner, "_enable_peft_forward_hooks"):
            edits.surround(tuner._enable_peft_forward_hooks, names=["partial"])(_in_a_call)


def _confine_disabling(edits: Edits) -> None:
    model, wrappers = sys.modules[MODEL].PeftModel, sys.modules[WRAPPERS]
    layer = sys.modules[LAYERS].BaseTunerLayer
    flags = {model: MODEL_FLAG, layer: LAYER_FLAG, wrappers.AuxiliaryTrainingWrapper: LAYER_FLAG}
    for kind, name in flags.items():
        edits.set(kind, name, _flag(name))
        # Older releases of Dynamo take a lookup in `__dict__` for one of the attribute, which would never end.
        edits.set(kind, "_torchfix_fx_dict", property(vars))
        edits.set(kind, HOLDER, None)
    for kind in (layer, wrappers.ModulesToSaveWrapper):
        edits.surround(kind.enable_adapters)(_only_set_the_flag)

    def in_a_block(self: Any) -> AroundHook:
        if not can_confine(self):
            return None
        block, flagged, were_off = ModuleValues(), list[tuple[Any, Values]](), set[object]()
        try:
            block.begin()
            for module in self.modules():
                for name in (name for kind, name in flags.items() if isinstance(module, kind)):
                    values = block.give(module, name, getattr(module, name))
                    flagged.append((module, values))
                    if values.get(LAYER_FLAG):
                        were_off.add(module)
            yield
        finally:
            # If only some layers were off, peft warns, and leaves them all on. That has to outlast the block.
            are_on = [module for module, values in flagged if values.get(LAYER_FLAG) is False]
            block.end()
            if not were_off.isdisjoint(are_on):
                for module in are_on:
                    module.enable_adapters(True)

    for kind in (model, sys.modules[MIXED].PeftMixedModel):
        edits.surround(kind.disable_adapter)(in_a_block)


def apply(edits: Edits) -> None:
    reach_helpers(edits)
    _confine_adapter_names(edits)
    _confine_disabling(edits)


TARGETS = [
    Target(f"{MODEL}:PeftModel.disable_adapter", "self"),
    Target(f"{MIXED}:PeftMixedModel.disable_adapter", "self"),
    Target("peft.tuners.lora.model:LoraModel._enable_peft_forward_hooks", "self, args, kwargs"),
    Target(f"{LAYERS}:BaseTunerLayer.enable_adapters", "self, enabled"),
    Target(f"{WRAPPERS}:AuxiliaryTrainingWrapper.enable_adapters", "self, enabled"),
    Target(f"{WRAPPERS}:ModulesToSaveWrapper.enable_adapters", "self, enabled"),
]
