"""Lets threads load diffusers models at the same time.

Symptom: a model gets another load's dtype; layers built meanwhile are not initialised.
Cause: a load replaces the functions of torch.nn.init, and sets the default dtype, for the whole process.
Upstream: no report known.
Remove: when a load leaves torch.nn.init and the default dtype alone.
"""

import sys

from torchfix_fx.editing import Edits, Target
from torchfix_fx.isolation.overrides import confine_swaps
from torchfix_fx.patches.libraries import default_dtype

MODULE = "diffusers.models.modeling_utils"
EFFECTS = ["While a model is being built, puts dispatchers in place of the functions of torch.nn.init."]
ONLY_LINES_WITH = {
    "ModelMixin.from_pretrained": (*default_dtype.NAMES, "_set_default_torch_dtype", "no_init_weights"),
    "ModelMixin._set_default_torch_dtype": (*default_dtype.NAMES, "dtype_orig"),
}


def apply(edits: Edits) -> None:
    module = sys.modules[MODULE]
    model = module.ModelMixin
    confine_swaps(edits, module.no_init_weights, {})
    default_dtype.follow_split_blocks(
        edits, [model.from_pretrained], model._set_default_torch_dtype, module.no_init_weights
    )


TARGETS = [
    Target(f"{MODULE}:no_init_weights", ""),
    Target(f"{MODULE}:ModelMixin.from_pretrained"),
    Target(f"{MODULE}:ModelMixin._set_default_torch_dtype", "cls, dtype"),
]
