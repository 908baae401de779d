"""Keeps compiles apart from the two steps of export that change the compiler's own tables.

Symptom: a strict export or run_decompositions fails beside a compile, or leaves operators decomposing
    differently.
Cause: from torch 2.9, strict export runs Dynamo without its lock; run_decompositions swaps the kernels of
    operators for the whole process. Neither can be made per thread from Python.
Upstream: no report known.
Remove: when torch takes the lock in both.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torchfix_fx import threads
from torchfix_fx.edits import Edits
from torchfix_fx.patch import Patch, Target

DYNAMO, PROGRAM = "torch._dynamo.convert_frame", "torch.export.exported_program"


def apply(edits: Edits) -> None:
    dynamo, program = sys.modules[DYNAMO], sys.modules[PROGRAM]
    stock_override = program._override_composite_implicit_decomp

    @edits.replace(program, "_override_composite_implicit_decomp", everywhere=True)
    @contextmanager
    def override(operators: Any, *args: Any, **kwargs: Any) -> Iterator[None]:
        locked = threads.turn(dynamo.compile_lock, "a compile", needless=lambda: not operators)
        with locked, stock_override(operators, *args, **kwargs):
            yield

    def lock_around(owner: Any, name: str, everywhere: bool = False) -> None:
        stock_step = getattr(owner, name)

        @edits.replace(owner, name, everywhere=everywhere)
        def step(*args: Any, **kwargs: Any) -> Any:
            with threads.turn(dynamo.compile_lock, "a compile"):
                return stock_step(*args, **kwargs)

    if hasattr(dynamo, "fullgraph_capture"):
        lock_around(dynamo, "fullgraph_capture", everywhere=True)
        lock_around(dynamo.CheckFunctionManager, "__init__")  # It evaluates guards in a shared scope.


PATCH = Patch(
    "export-compile-lock",
    [
        Target(
            f"{PROGRAM}:_override_composite_implicit_decomp",
            "(ops_to_preserve, decomp_table|cia_ops_to_callable)(, safe)?",
        ),
        Target(f"{DYNAMO}:compile_lock"),
        Target(f"{DYNAMO}:CheckFunctionManager.__init__", "self, f_code, output_graph.*", since="2.9"),
        Target(f"{DYNAMO}:fullgraph_capture", "(frame|mod, args, kwargs).*", since="2.9"),
    ],
    apply,
)
