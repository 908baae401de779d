"""Lets threads script, trace and load TorchScript at the same time, by taking turns.

Symptom: "Can't redefine method", a class that "already exists", or a crash.
Cause: every scripted module is compiled into one C++ compilation unit, which has no lock.
Upstream: no report known.
Remove: with TorchScript.
"""

import torch

from torchfix_fx.editing.declaration import Target
from torchfix_fx.editing.edits import Edits
from torchfix_fx.isolation import waits

take_turns = waits.taking_turns("TorchScript or an ONNX export")


def apply(edits: Edits) -> None:
    jit = torch.jit  # torch 2.16 has these under their private names only.
    for function in (jit._script.script, jit._serialization.load, jit._trace.trace_module):
        edits.surround(function)(take_turns)


TARGETS = [
    Target("torch.jit._script:script", "obj.*"),
    Target("torch.jit._serialization:load", "f, .*"),
    Target("torch.jit._trace:trace_module", "mod, inputs.*"),
]
