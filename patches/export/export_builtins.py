"""Shows export's versions of max, min and math.pow to the exporting thread alone.

Symptom: math.pow(2, 3) is the int 8, and max of two tensors is a new tensor, while any thread exports.
Cause: non-strict export assigns to the builtins and math modules.
Upstream: no report known.
Remove: when export stops doing so.
"""

import builtins
import math
import sys

from torchfix_fx.editing.declaration import Target
from torchfix_fx.editing.edits import Edits
from torchfix_fx.isolation.covering import Covering, finish_cleanup

MODULE = "torch._export.non_strict_utils"
EFFECTS = [
    "During an export, puts stand-ins in place of builtins.max and min, and changes the class of math."
]


def apply(edits: Edits) -> None:
    override = sys.modules[MODULE]._override_builtin_ops
    edits.redirect(override, {"builtins": Covering(builtins), "math": Covering(math)})
    edits.surround(override)(finish_cleanup)


TARGETS = [Target(f"{MODULE}:_override_builtin_ops", "")]
