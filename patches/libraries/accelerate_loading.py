"""Keeps accelerate's init_empty_weights and init_on_device to their block.

Symptom: weights are left on the meta device when models load at once, and so are those of every later layer.
Cause: the block replaces nn.Module.register_parameter for the whole process.
Upstream: no report known.
Remove: when the block leaves nn.Module.register_parameter alone.
"""

import sys

import torch

from torchfix_fx.editing import Edits, Target
from torchfix_fx.isolation.overrides import confine_swaps

MODULE = "accelerate.big_modeling"
EFFECTS = ["While a model is being built, puts a dispatcher in place of nn.Module.register_parameter."]


def apply(edits: Edits) -> None:
    confine_swaps(edits, sys.modules[MODULE].init_on_device, {"nn.Module": torch.nn.Module})


TARGETS = [Target(f"{MODULE}:init_on_device", "device, include_buffers")]
