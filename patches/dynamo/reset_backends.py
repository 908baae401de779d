"""Lets a thread reset Dynamo while others call torch.compile() or compile a backward graph.

Symptom: "dictionary changed size during iteration" or "Cannot clear callbacks" from torch.compiler.reset().
Cause: the reset walks the table of backends, which torch.compile() adds to without a lock. It also asserts that
    no compile has begun, and one of a backward graph begins outside the compile lock.
Upstream: no report known.
Remove: when it walks a copy, and asserts only for its own thread.
"""

import sys

from torchfix_fx.editing.declaration import Target
from torchfix_fx.editing.edits import Edits
from torchfix_fx.isolation import company

MODULE = "torch._dynamo.eval_frame"


def apply(edits: Edits) -> None:
    module = sys.modules[MODULE]

    def snapshot() -> list[object]:
        return list(module.cached_backends.values())

    edits.redirect(module._reset_guarded_backend_cache, {"cached_backends.values": snapshot})

    dynamo = sys.modules["torch._dynamo"]

    def clear_callbacks() -> None:
        try:
            dynamo.callback_handler.clear()
        except AssertionError:  # It has cleared them by then.
            if not company.others():
                raise

    edits.redirect(dynamo.reset, {"callback_handler.clear": clear_callbacks})


TARGETS = [
    Target("torch._dynamo:callback_handler"),
    Target(f"{MODULE}:cached_backends"),
    Target(f"{MODULE}:_reset_guarded_backend_cache", ""),
]
