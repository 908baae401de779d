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

    if hasattr(dynamo, "fullgraph_capture"):
        stock_capture = dynamo.fullgraph_capture

        @edits.replace(dynamo, "fullgraph_capture", everywhere=True)
        def fullgraph_capture(*args: Any, **kwargs: Any) -> Any:
            with threads.turn(dynamo.compile_lock, "a compile"):
                return stock_capture(*args, **kwargs)


PATCH = Patch(
    "export-compile-lock",
    [
        Target(
            f"{PROGRAM}:_override_composite_implicit_decomp",
            "(ops_to_preserve, decomp_table|cia_ops_to_callable)(, safe)?",
        ),
        Target(f"{DYNAMO}:compile_lock"),
        Target(f"{DYNAMO}:fullgraph_capture", "(frame|mod, args, kwargs).*", since="2.9"),
    ],
    apply,
)
