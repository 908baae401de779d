"""Keeps peft's own init_empty_weights to its thread.

Symptom: a layer that another thread builds while an adapter loads has its weights on the meta device.
Cause: the block replaces nn.Module.register_parameter for the whole process.
Upstream: no report known.
Remove: when it no longer does.
"""

import sys

from torchfix_fx.editing.declaration import Target
from torchfix_fx.editing.edits import Edits
from torchfix_fx.hook import ThreadLocal
from torchfix_fx.patches.libraries import swaps

MODULE = "peft.utils.integrations"
EFFECTS = [
    swaps.EFFECT
    + "nn.Module.register_parameter and, if asked to, of register_buffer and torch.zeros and its like."
]


def apply(edits: Edits) -> None:
    module, own_flags = sys.modules[MODULE], ThreadLocal()
    swaps.keep_to_thread(edits, module._init_on_device)
    for block in (module._init_on_device, module._skip_init_on_device):
        edits.redirect(block, {"_init_on_device": own_flags})  # peft keeps a flag on that function.


TARGETS = [
    Target(f"{MODULE}:_init_on_device", "device, include_buffers"),
    Target(f"{MODULE}:_skip_init_on_device", ""),
]
