"""A part of own-streams: warns of the one way in which Inductor's code draws past the dispatcher.

Symptom: none on stock torch. Without this, `align_random_eager` would quietly draw from the shared stream in a block.
Cause: with that setting, compiled code takes its offsets straight from torch's own CUDA generator.
Upstream: not a fault of torch.
Remove: with own-streams.
"""

import sys
from typing import Any

import torch

from torchfix_fx.editing import AroundHook, Edits, Target
from torchfix_fx.patches.streams.kernels import warn_of_uncovered
from torchfix_fx.patches.streams.stream import SHARED, current

MODULE = "torch._inductor.inductor_prims"


def apply(edits: Edits) -> None:
    @edits.surround(sys.modules[MODULE]._reserve_rng_state)
    def warn(device: Any) -> AroundHook:
        if current() is not SHARED and torch.device(device).type == "cuda":
            warn_of_uncovered("Code that Inductor has compiled with align_random_eager")
        yield


TARGETS = [Target(f"{MODULE}:_reserve_rng_state", "device, used_offset")]
