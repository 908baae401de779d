"""Has mock.patch save the calling thread's value of a global that other patches have made per thread.

Symptom: none on stock torch. Without this, a mock that begins during another thread's trace would put that thread's
    flag back into its own, for good.
Cause: mock reads the old value from the module's dict, which holds the last write of any thread.
Upstream: not a fault of torch.
Remove: with the last patch that makes a global per thread.
"""

import sys
from typing import Any

from torchfix_fx.editing import Edits, Target, modules

MODULE = "unittest.mock"


def apply(edits: Edits) -> None:
    patcher = sys.modules[MODULE]._patch
    stock_get = patcher.get_original

    @edits.replace(patcher, "get_original")
    def get_original(self: Any) -> tuple[object, bool]:
        original, is_local = stock_get(self)
        target: Any = getattr(self, "target", None)
        if type(type(target)) is modules.PassesForModule and modules.is_forwarded(
            target.__name__, self.attribute
        ):
            original = getattr(target, self.attribute)
        return original, is_local


TARGETS = [Target(f"{MODULE}:_patch.get_original")]
