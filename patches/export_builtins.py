"""Shows export's versions of max, min and math.pow to the exporting thread alone.

Symptom: math.pow(2, 3) is the int 8, and max of two tensors is a new tensor, while any thread exports.
Cause: non-strict export assigns to the builtins and math modules.
Upstream: no report known.
Remove: when export stops doing so.
"""

import builtins
import math
import sys

from torchfix_fx.edits import Edits
from torchfix_fx.patch import Patch, Target
from torchfix_fx.stand_ins import Covering

MODULE = "torch._export.non_strict_utils"


def apply(edits: Edits) -> None:
    modules: dict[str, object] = {"builtins": Covering(builtins), "math": Covering(math)}
    edits.redirect(sys.modules[MODULE]._override_builtin_ops, modules)


PATCH = Patch("export-builtins", [Target(f"{MODULE}:_override_builtin_ops", "")], apply, since="2.8")
