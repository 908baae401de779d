"""Lets threads load diffusers models at the same time.

Symptom: a model gets another load's dtype; layers built meanwhile are not initialised.
Cause: a load replaces the functions of torch.nn.init, and sets the default dtype, for the whole process.
Upstream: no report known.
Remove: when it does neither.
"""

import sys

from torchfix_fx.editing.declaration import Target
from torchfix_fx.editing.edits import Edits
from torchfix_fx.patches.libraries import default_dtype, swaps

MODULE = "diffusers.models.modeling_utils"
EFFECTS = [swaps.EFFECT + "the functions of torch.nn.init."]


def apply(edits: Edits) -> None:
    module = sys.modules[MODULE]
    model = module.ModelMixin
    swaps.keep_to_thread(edits, module.no_init_weights)
    default_dtype.follow_split_blocks(
        edits, [model.from_pretrained], model._set_default_torch_dtype, module.no_init_weights
    )


TARGETS = [
    Target(f"{MODULE}:no_init_weights", ""),
    Target(f"{MODULE}:ModelMixin.from_pretrained"),
    Target(f"{MODULE}:ModelMixin._set_default_torch_dtype", "cls, dtype"),
]
