"""Keeps accelerate's init_empty_weights and init_on_device to their thread.

Symptom: weights are left on the meta device when models load at once, and so are those of every later layer.
Cause: the block replaces nn.Module.register_parameter for the whole process.
Upstream: no report known.
Remove: when it no longer does.
"""

import sys

from torchfix_fx.editing.declaration import Target
from torchfix_fx.editing.edits import Edits
from torchfix_fx.patches.libraries import swaps

MODULE = "accelerate.big_modeling"
EFFECTS = [swaps.EFFECT + "nn.Module.register_parameter."]


def apply(edits: Edits) -> None:
    swaps.keep_to_thread(edits, sys.modules[MODULE].init_on_device)


TARGETS = [Target(f"{MODULE}:init_on_device", "device, include_buffers")]
