"""Lets threads use the TorchScript-based ONNX exporter at the same time, by taking turns.

Symptom: a bare AssertionError or a wrong opset in one export; is_in_onnx_export() true in other threads' code.
Cause: the exporter keeps its state in one object and in C++.
Upstream: no report known.
Remove: with that exporter.
"""

import sys

from torchfix_fx.editing.declaration import Target
from torchfix_fx.editing.edits import Edits
from torchfix_fx.hook import ThreadLocal
from torchfix_fx.patches.export import torchscript_turns

OLD, NEW = "torch.onnx.utils", "torch.onnx._internal.torchscript_exporter.utils"


class _OwnFlag(ThreadLocal):
    value = False

    def __get__(self, state: object, owner: type | None = None) -> bool:
        return self.value

    def __set__(self, state: object, value: bool) -> None:
        self.value = value


def apply(edits: Edits) -> None:
    exporter = sys.modules.get(NEW) or sys.modules[OLD]
    edits.surround(exporter._export)(torchscript_turns.take_turns)
    edits.set(type(exporter.GLOBALS), "_in_onnx_export", _OwnFlag())


TARGETS = [
    Target(f"{OLD}:_export", "model, args, f.*", until="2.9"),
    Target(f"{OLD}:GLOBALS._in_onnx_export", until="2.9"),
    Target(f"{NEW}:_export", "model, args, f.*", since="2.9"),
    Target(f"{NEW}:GLOBALS._in_onnx_export", since="2.9"),
]
