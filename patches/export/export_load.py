"""Lets threads run torch.export.load at the same time.

Symptom: "_CURRENT_DESERIALIZER is already set", or a bare AssertionError.
Cause: the running deserializer is a global.
Upstream: https://github.com/pytorch/pytorch/issues/195099
Remove: when that issue's fix is in every supported release.
"""

import sys

from torchfix_fx.editing.declaration import Target
from torchfix_fx.editing.edits import Edits
from torchfix_fx.errors import StandDown

MODULE = "torch._export.serde.serialize"


def apply(edits: Edits) -> None:
    if sys.modules[MODULE]._CURRENT_DESERIALIZER is not None:
        raise StandDown("_CURRENT_DESERIALIZER is not a plain, unset global")
    edits.per_thread(sys.modules[MODULE], _CURRENT_DESERIALIZER=lambda: None)


TARGETS = [
    Target(f"{MODULE}:_CURRENT_DESERIALIZER"),
    Target(f"{MODULE}:_reconstruct_fake_tensor", "serialized_tensor_meta, is_parameter"),
]
