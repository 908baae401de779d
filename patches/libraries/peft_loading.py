"""Keeps peft's own init_empty_weights to its block.

Symptom: a layer that another thread builds while an adapter loads has its weights on the meta device.
Cause: the block replaces nn.Module.register_parameter for the whole process.
Upstream: no report known.
Remove: when the block leaves nn.Module.register_parameter alone.
"""

import sys
from types import SimpleNamespace

import torch

from torchfix_fx.editing import AroundHook, Edits, Target
from torchfix_fx.isolation import blocks
from torchfix_fx.isolation.blocks import Block
from torchfix_fx.isolation.overrides import confine_swaps

MODULE = "peft.utils.integrations"
EFFECTS = [
    "While a model is being built, puts dispatchers in place of nn.Module.register_parameter and, if asked to, of "
    "register_buffer and torch.zeros and its like."
]


class _SkipFlag:
    """Takes the place of the function on which peft keeps this flag. Being inside the block raises it too."""

    @property
    def _skip(self) -> bool:
        return blocks.find(self) is not None or getattr(sys.modules[MODULE]._init_on_device, "_skip", False)


def apply(edits: Edits) -> None:
    module, flag = sys.modules[MODULE], _SkipFlag()
    confine_swaps(edits, module._init_on_device, {"nn.Module": torch.nn.Module})
    edits.redirect(module._init_on_device, {"_init_on_device": flag})

    @edits.surround(module._skip_init_on_device, names=["_init_on_device"])
    def skip() -> AroundHook:
        with Block({flag: True}):
            yield SimpleNamespace(_init_on_device=SimpleNamespace(_skip=False))


TARGETS = [
    Target(f"{MODULE}:_init_on_device", "device, include_buffers"),
    Target(f"{MODULE}:_skip_init_on_device", ""),
]
