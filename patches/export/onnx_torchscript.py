"""Lets threads use the TorchScript-based ONNX exporter at the same time, by taking turns.

Symptom: a bare AssertionError or a wrong opset in one export; is_in_onnx_export() true in other threads' code.
Cause: the exporter keeps its state in one object and in C++.
Upstream: no report known.
Remove: when torch drops the TorchScript-based exporter.
"""

import sys

from torchfix_fx.editing import Edits, Target
from torchfix_fx.isolation.thread_values import ThreadAttribute
from torchfix_fx.patches.export import torchscript_turns

OLD, NEW = "torch.onnx.utils", "torch.onnx._internal.torchscript_exporter.utils"


def apply(edits: Edits) -> None:
    exporter = sys.modules.get(NEW) or sys.modules[OLD]
    edits.surround(exporter._export)(torchscript_turns.lock.around())
    edits.set(type(exporter.GLOBALS), "_in_onnx_export", ThreadAttribute("_in_onnx_export", idle=bool))


TARGETS = [
    Target(f"{OLD}:_export", "model, args, f.*", until="2.9"),
    Target(f"{OLD}:GLOBALS._in_onnx_export", until="2.9"),
    Target(f"{NEW}:_export", "model, args, f.*", since="2.9"),
    Target(f"{NEW}:GLOBALS._in_onnx_export", since="2.9"),
]
