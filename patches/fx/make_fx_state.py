"""Gives each thread's make_fx its own tracer and decomposition table.

Symptom: a graph, or the branches of its torch.cond, is traced with another thread's decompositions.
Cause: proxy_tensor keeps the running trace in globals.
Upstream: the table is per thread from torch 2.12; the tracer is not.
Remove: when the tracer is too.
"""

import sys
from collections.abc import Callable
from contextvars import ContextVar

from torchfix_fx.editing.declaration import Target
from torchfix_fx.editing.edits import Edits

MODULE = "torch.fx.experimental.proxy_tensor"
IDLE: dict[str, Callable[[], object]] = {
    "_CURRENT_MAKE_FX_TRACER": lambda: None,
    "CURRENT_DECOMPOSITION_TABLE": dict,
    "ORIGINAL_ATEN": lambda: None,
}


def apply(edits: Edits) -> None:
    module = sys.modules[MODULE]
    present = {name: idle for name, idle in IDLE.items() if name in vars(module)}
    shared = {name: idle for name, idle in present.items() if type(vars(module)[name]) is not ContextVar}
    edits.per_thread(module, **shared)


TARGETS = [
    Target(f"{MODULE}:_CURRENT_MAKE_FX_TRACER"),
    Target(f"{MODULE}:_set_make_fx_tracer", "tracer"),
    Target(f"{MODULE}:CURRENT_DECOMPOSITION_TABLE", until="2.12"),
    Target(f"{MODULE}:decompose", "decomposition_table", until="2.12"),
]
