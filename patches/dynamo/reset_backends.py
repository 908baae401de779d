"""Lets a thread call torch.compile() while another resets Dynamo.

Symptom: "dictionary changed size during iteration" from torch.compiler.reset().
Cause: the reset walks the table of backends, which torch.compile() adds to without a lock.
Upstream: no report known.
Remove: when it walks a copy.
"""

import sys

from torchfix_fx.editing.declaration import Target
from torchfix_fx.editing.edits import Edits

MODULE = "torch._dynamo.eval_frame"


def apply(edits: Edits) -> None:
    module = sys.modules[MODULE]

    def snapshot() -> list[object]:
        return list(module.cached_backends.values())

    edits.redirect(module._reset_guarded_backend_cache, {"cached_backends.values": snapshot})


TARGETS = [Target(f"{MODULE}:cached_backends"), Target(f"{MODULE}:_reset_guarded_backend_cache", "")]
