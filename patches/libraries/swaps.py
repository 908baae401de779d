"""Shows what a library swaps while it builds a model to the building thread alone."""

from __future__ import annotations

from collections.abc import Mapping

import torch

from torchfix_fx.editing.edits import Edits
from torchfix_fx.editing.functions import mentions
from torchfix_fx.errors import StandDown
from torchfix_fx.isolation import covering

EFFECT = "While a model is being built, puts stand-ins in place of "


def keep_to_thread(edits: Edits, block: object, **classes: type) -> None:
    """`block` is a context manager that patches torch, or one of these classes, and restores it."""
    ways: Mapping[str, object] = {
        "setattr": covering.set_attribute,
        "getattr": covering.get_attribute,
        "nn.Module": covering.Covering(torch.nn.Module),
        **{name: covering.Covering(kind) for name, kind in classes.items()},
    }
    used = {name: way for name, way in ways.items() if mentions(block, name)}
    if not used:
        raise StandDown(f"{block} doesn't patch in a way that is known")
    edits.redirect(block, used)
    edits.surround(block)(covering.finish_cleanup)
