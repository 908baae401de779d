"""Keeps what AOTAutograd switches while it traces from reaching other threads, or from sticking.

Symptom: torch.cuda.set_rng_state does nothing while any thread compiles, so checkpointed dropout gets
    wrong gradients; anomaly detection stays on after a compile overlaps an export.
Cause: AOTAutograd mocks that function and flips that switch for the whole process.
Upstream: no report known.
Remove: when it does neither.
"""

import sys
from typing import Any

import torch

from torchfix_fx import switches
from torchfix_fx.edits import Edits
from torchfix_fx.functions import mentions
from torchfix_fx.patch import Patch, Target
from torchfix_fx.stand_ins import Cover

AOT = "torch._functorch.aot_autograd"
OLD_WRAPPERS = "torch._functorch._aot_autograd.traced_function_transforms"
WRAPPERS = "torch._functorch._aot_autograd.graph_capture_wrappers"


def apply(edits: Edits) -> None:
    aot, wrappers = sys.modules[AOT], sys.modules.get(WRAPPERS) or sys.modules[OLD_WRAPPERS]
    stock_mock = aot.patch

    def mock(target: str, *args: Any, **kwargs: Any) -> Any:
        if target.startswith("torch.cuda.") and len(args) == 1:
            return Cover(vars(torch.cuda), target.removeprefix("torch.cuda."), args[0])
        return stock_mock(target, *args, **kwargs)

    for module in (aot, wrappers):
        edits.replace(module, "patch")(mock)
    detect_anomaly = switches.nested(edits, torch.autograd.detect_anomaly)
    for function in (wrappers.create_joint, wrappers.create_functional_call):
        if mentions(function, "detect_anomaly"):
            edits.redirect(function, {"torch.autograd.detect_anomaly": detect_anomaly})


PATCH = Patch(
    "aot-switches",
    [
        Target(f"{AOT}:patch"),
        Target(f"{OLD_WRAPPERS}:create_functional_call", "mod, params_spec, params_len.*", until="2.9"),
        Target(f"{WRAPPERS}:create_functional_call", "mod, params_spec, params_len.*", since="2.9"),
    ],
    apply,
)
