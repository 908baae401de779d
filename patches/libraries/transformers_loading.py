"""Lets threads load transformers models at the same time.

Symptom: untied weights, garbage logits or the wrong dtype when loads overlap, and in every later load. One
    load's allow_all_kernels=True lets other threads run kernels from any repository.
Cause: a load replaces tie_weights, torch.linspace, nn.Module.register_parameter and the functions of
    torch.nn.init, and sets the default dtype and ALLOW_ALL_KERNELS, for the whole process.
Upstream: no report known.
Remove: when a load no longer replaces functions or changes settings for the whole process.

It knows the layouts of transformers 4, from 4.52, and of transformers 5.
"""

import sys
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch

from torchfix_fx.editing import AroundHook, Edits, Target, faults, mentions
from torchfix_fx.errors import StandDown
from torchfix_fx.isolation.overrides import confine_swaps
from torchfix_fx.isolation.thread_values import Inherited, false, per_thread
from torchfix_fx.patches.libraries import default_dtype

MODULE, KERNELS = "transformers.modeling_utils", "transformers.integrations.hub_kernels"
EFFECTS = [
    "While a model is being built, puts dispatchers in place of torch.nn.init's functions, torch.linspace, "
    "nn.Module.register_parameter, and PreTrainedModel's tie_weights and init_weights."
]
ONLY_LINES_WITH = {
    "PreTrainedModel.from_pretrained": default_dtype.NAMES,
    "PreTrainedModel.tie_weights": (),
    "_get_dtype": default_dtype.NAMES,
}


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
    model = {"PreTrainedModel": module.PreTrainedModel}
    confine_swaps(edits, init.guard_torch_init_functions, {})
    confine_swaps(edits, init.no_init_weights, model)
    if hasattr(init, "no_tie_weights"):  # Not in 5.0.
        confine_swaps(edits, init.no_tie_weights, model)
    if hasattr(init, "meta_device_safe_creation_ops"):
        confine_swaps(edits, init.meta_device_safe_creation_ops, {"torch": torch})
    if hasattr(module, "allow_all_hub_kernels"):
        _confine_trust_in_kernels(edits, module.allow_all_hub_kernels)

    @edits.surround(module.local_torch_dtype, names=["torch.set_default_dtype"])
    def take_turns(dtype: Any) -> AroundHook:
        if getattr(dtype, "is_floating_point", False):  # Otherwise the library raises.
            with default_dtype.block(dtype):  # It does the setting and the restoring.
                yield SimpleNamespace(torch_set_default_dtype=faults.nothing)


def _confine_trust_in_kernels(edits: Edits, allow_all: object) -> None:
    holder = per_thread(edits, [Target(f"{KERNELS}:ALLOW_ALL_KERNELS", idle=false)])[KERNELS]
    allowed = Inherited(holder, "ALLOW_ALL_KERNELS")

    @edits.surround(allow_all)
    def reach_helpers() -> AroundHook:
        with allowed.block(lambda: True):
            yield


def _patch_version_4(edits: Edits, module: Any) -> None:
    model = module.PreTrainedModel
    holder = per_thread(edits, [Target(f"{MODULE}:_init_weights", idle=lambda _: True)])[MODULE]
    initialising = Inherited(holder, "_init_weights")
    confine_swaps(edits, module.no_init_weights, {})
    if accelerate := sys.modules.get("transformers.integrations.accelerate"):
        confine_swaps(edits, accelerate.init_on_device, {"nn.Module": torch.nn.Module})

    @edits.surround(module.no_init_weights)
    def reach_helpers() -> AroundHook:
        with initialising.block(lambda: False):
            yield

    setter = _either(model, "_set_default_dtype", "_set_default_torch_dtype")
    loaders = [model.from_pretrained, model._from_config]
    default_dtype.follow_split_blocks(edits, loaders, setter, module.no_init_weights)
    reads = {"torch.get_default_dtype": default_dtype.as_seen_here}
    if mentions(model.from_pretrained, *reads):
        edits.redirect(model.from_pretrained, reads)
    restoring = _either(module, "restore_default_dtype", "restore_default_torch_dtype")
    # The helper may outlast its parent's load.
    own_read = partial(default_dtype.as_seen_here, as_helper=False)
    edits.redirect(
        restoring, {"torch.get_default_dtype": own_read, "torch.set_default_dtype": default_dtype.restore}
    )


def _either(owner: object, name: str, older_name: str) -> object:
    if (found := getattr(owner, name, None) or getattr(owner, older_name, None)) is None:
        raise StandDown(f"{MODULE} has no {name}")
    return found


TARGETS = [
    Target(f"{MODULE}:PreTrainedModel.from_pretrained"),
    Target(f"{MODULE}:PreTrainedModel.tie_weights"),
]
