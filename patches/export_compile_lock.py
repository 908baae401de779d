"""Keeps compiles apart from strict export's run of Dynamo.

Symptom: a strict export fails beside a compile, or makes the compile fail.
Cause: strict export runs Dynamo, which is not thread-safe, without its lock.
Upstream: no report known.
Remove: when torch takes the lock there.
"""

import sys
from typing import Any

from torchfix_fx import threads
from torchfix_fx.edits import Edits
from torchfix_fx.patch import Patch, Target

DYNAMO = "torch._dynamo.convert_frame"


def apply(edits: Edits) -> None:
    dynamo = sys.modules[DYNAMO]

    def lock_around(owner: Any, name: str, everywhere: bool = False) -> None:
        stock_step = getattr(owner, name)

        @edits.replace(owner, name, everywhere=everywhere)
        def step(*args: Any, **kwargs: Any) -> Any:
            with threads.turn(dynamo.compile_lock, "a compile"):
                return stock_step(*args, **kwargs)

    lock_around(dynamo, "fullgraph_capture", everywhere=True)
    lock_around(dynamo.CheckFunctionManager, "__init__")  # It evaluates guards in a shared scope.


PATCH = Patch(
    "export-compile-lock",
    [
        Target(f"{DYNAMO}:compile_lock"),
        Target(f"{DYNAMO}:CheckFunctionManager.__init__", "self, f_code, output_graph.*"),
        Target(f"{DYNAMO}:fullgraph_capture", "(frame|mod, args, kwargs).*"),
    ],
    apply,
    since="2.9",
)
