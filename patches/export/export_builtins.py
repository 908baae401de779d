"""Shows export's versions of max, min and math.pow to that export alone.

Symptom: math.pow(2, 3) is the int 8, and max of two tensors is a new tensor, while any thread exports.
Cause: non-strict export assigns to the builtins and math modules.
Upstream: no report known.
Remove: when export no longer assigns to builtins and math.
"""

import builtins
import math
import sys

from torchfix_fx.editing import Edits, Target
from torchfix_fx.isolation.overrides import confine_swaps

MODULE = "torch._export.non_strict_utils"
EFFECTS = [
    "During an export, puts dispatchers in place of builtins.max and min, and changes the class of math."
]


def apply(edits: Edits) -> None:
    confine_swaps(edits, sys.modules[MODULE]._override_builtin_ops, {"builtins": builtins, "math": math})


TARGETS = [Target(f"{MODULE}:_override_builtin_ops", "")]
