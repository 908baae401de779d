"""Lets threads load transformers models at the same time.

Symptom: untied weights, garbage logits or the wrong dtype when loads overlap, and in every later load.
Cause: a load replaces tie_weights, torch.linspace, nn.Module.register_parameter and the functions of
    torch.nn.init, and sets the default dtype, for the whole process.
Upstream: no report known.
Remove: when it does none of that.

It knows the layouts of transformers 4, from 4.52, and of transformers 5.
"""

import sys
from typing import Any

import torch

from torchfix_fx.editing.declaration import Target
from torchfix_fx.editing.edits import Edits
from torchfix_fx.editing.functions import mentions
from torchfix_fx.editing.hooks import Steps
from torchfix_fx.errors import StandDown
from torchfix_fx.isolation import covering
from torchfix_fx.patches.libraries import default_dtype, swaps

MODULE = "transformers.modeling_utils"
EFFECTS = [
    swaps.EFFECT + "torch.nn.init's functions, torch.linspace, nn.Module.register_parameter, and "
    "PreTrainedModel's tie_weights and init_weights."
]


def apply(edits: Edits) -> None:
    module = sys.modules[MODULE]
    if hasattr(module, "local_torch_dtype"):
        _patch_version_5(edits, module)
    else:
        _patch_version_4(edits, module)
    choose_dtype = _either(module, "_get_dtype", "_get_torch_dtype")
    edits.redirect(choose_dtype, {"torch.get_default_dtype": default_dtype.as_seen_here})


def _patch_version_5(edits: Edits, module: Any) -> None:
    init = sys.modules["transformers.initialization"]
    blocks = [init.guard_torch_init_functions, init.no_init_weights]
    if hasattr(init, "no_tie_weights"):  # Not in 5.0.
        blocks.append(init.no_tie_weights)
    for block in blocks:
        swaps.keep_to_thread(edits, block, PreTrainedModel=module.PreTrainedModel)
    if hasattr(init, "meta_device_safe_creation_ops"):
        edits.redirect(init.meta_device_safe_creation_ops, {"torch": covering.Covering(torch)})
        edits.surround(init.meta_device_safe_creation_ops)(covering.finish_cleanup)

    @edits.surround(module.local_torch_dtype)
    def take_turns(dtype: Any) -> Steps:
        if getattr(dtype, "is_floating_point", False):  # Otherwise the library raises.
            with default_dtype.block(dtype):
                yield


def _patch_version_4(edits: Edits, module: Any) -> None:
    model = module.PreTrainedModel
    edits.per_thread(module, _init_weights=lambda: True)
    swaps.keep_to_thread(edits, module.no_init_weights)
    if accelerate := sys.modules.get("transformers.integrations.accelerate"):
        swaps.keep_to_thread(edits, accelerate.init_on_device)
    setter = _either(model, "_set_default_dtype", "_set_default_torch_dtype")
    loaders = [model.from_pretrained, model._from_config]
    default_dtype.follow_split_blocks(edits, loaders, setter, module.no_init_weights)
    reads = {"torch.get_default_dtype": default_dtype.as_seen_here}
    if mentions(model.from_pretrained, *reads):
        edits.redirect(model.from_pretrained, reads)
    restoring = _either(module, "restore_default_dtype", "restore_default_torch_dtype")
    edits.redirect(restoring, {**reads, "torch.set_default_dtype": default_dtype.set_unless_claimed})


def _either(owner: object, name: str, older_name: str) -> object:
    if (found := getattr(owner, name, None) or getattr(owner, older_name, None)) is None:
        raise StandDown(f"{MODULE} has no {name}")
    return found


TARGETS = [
    Target(f"{MODULE}:PreTrainedModel.from_pretrained"),
    Target(f"{MODULE}:PreTrainedModel.tie_weights"),
]
