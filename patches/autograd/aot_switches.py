"""Keeps two process-wide changes that AOTAutograd makes while it traces from reaching other threads.

Symptom: torch.cuda.set_rng_state does nothing while any thread compiles, so checkpointed dropout gets
    wrong gradients; the process freezes during a compile while two other threads use one parameter with
    gradients on; anomaly detection stays on after a compile overlaps an export.
Cause: while it traces, AOTAutograd replaces torch.cuda.set_rng_state with a mock, and turns anomaly detection on.
    Both hold for the whole process.
Upstream: no report known.
Remove: when AOTAutograd traces without mocking set_rng_state and without turning anomaly detection on.
"""

import sys
import unittest.mock
from typing import Any

import torch

from torchfix_fx.editing import AroundHook, Edits, Target, context, context_with_fallback, mentions
from torchfix_fx.isolation import compiling_threads, switches
from torchfix_fx.isolation.overrides import Overrides
from torchfix_fx.patches.autograd import anomaly_mode

AOT = "torch._functorch.aot_autograd"
OLD_WRAPPERS = "torch._functorch._aot_autograd.traced_function_transforms"
WRAPPERS = "torch._functorch._aot_autograd.graph_capture_wrappers"
EFFECTS = [
    "Puts a dispatcher in place of torch.cuda.set_rng_state while AOTAutograd mocks it.",
    "Once a second thread is at work, keeps AOTAutograd from turning anomaly detection on.",
]


@context
def _mocked_here(target: str, replacement: object) -> AroundHook:
    with Overrides(reach="nobody") as block:
        block.put(vars(torch.cuda), target.removeprefix("torch.cuda."), replacement)
        yield


def apply(edits: Edits) -> None:
    aot, wrappers = sys.modules[AOT], sys.modules.get(WRAPPERS) or sys.modules[OLD_WRAPPERS]
    mocked_here = context_with_fallback(edits.patch, _mocked_here, unittest.mock.patch)

    def mock(target: str, *args: Any, **kwargs: Any) -> Any:
        if target.startswith("torch.cuda.") and len(args) == 1:
            return mocked_here(target, args[0])
        return unittest.mock.patch(target, *args, **kwargs)

    vars(mock).update(vars(unittest.mock.patch))  # For patch.object and its like.
    for module in (aot, wrappers):
        edits.set(module, "patch", mock)
    nested = switches.nested(anomaly_mode.detect_anomaly)
    detect_anomaly = context_with_fallback(edits.patch, nested, torch.autograd.detect_anomaly)
    for function in (wrappers.create_joint, wrappers.create_functional_call):
        if mentions(function, "detect_anomaly"):
            edits.redirect(function, {"torch.autograd.detect_anomaly": detect_anomaly})
    edits.register(compiling_threads.on_second_thread, anomaly_mode.turn_off)

    def set_up_hooks(roots: list[Any]) -> None:
        anomaly_mode.fill_in_stack_traces(roots)
        wrappers.setup_stacktrace_preservation_hooks(roots)

    edits.redirect(wrappers.create_joint, {"setup_stacktrace_preservation_hooks": set_up_hooks})
    edits.redirect(wrappers.create_joint, {"torch.autograd.grad": anomaly_mode.grad})


TARGETS = [
    Target(f"{AOT}:patch"),
    Target("torch._functorch._aot_autograd.logging_utils:setup_stacktrace_preservation_hooks", "roots"),
    Target("torch.fx.experimental.proxy_tensor:get_proxy_mode", ""),
    Target(f"{OLD_WRAPPERS}:create_functional_call", "mod, params_spec, params_len.*", until="2.9"),
    Target(f"{WRAPPERS}:create_functional_call", "mod, params_spec, params_len.*", since="2.9"),
]
