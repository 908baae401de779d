"""Keeps the metadata that a trace stamps on its nodes per thread.

Symptom: nodes carry another thread's stack traces or annotations; on torch 2.16, an annotate block makes
    other threads recompile.
Cause: fx.traceback keeps the current metadata in globals.
Upstream: no report known.
Remove: when they are per thread upstream.
"""

import sys
from collections.abc import Callable
from typing import Any

from torchfix_fx.editing.declaration import Target
from torchfix_fx.editing.edits import Edits
from torchfix_fx.hook import ThreadLocal

MODULE, FLEX = "torch.fx.traceback", "torch._higher_order_ops.flex_attention"


class _FirstMetadata(ThreadLocal):
    """Each thread's first dict: what `from torch.fx.traceback import current_meta` binds on stock torch."""

    def __init__(self) -> None:
        self.current_meta: dict[str, Any] = {}


def apply(edits: Edits) -> None:
    module, first = sys.modules[MODULE], _FirstMetadata()
    first.current_meta = module.current_meta
    idle: dict[str, Callable[[], object]] = {
        "current_meta": lambda: first.current_meta,
        "current_replay_node": lambda: None,
        "should_preserve_node_meta": bool,
        "_should_preserve_node_meta": bool,
    }
    edits.per_thread(module, **{name: value for name, value in idle.items() if hasattr(module, name)})
    if hasattr(sys.modules.get(FLEX), "current_meta"):
        edits.follow(sys.modules[FLEX], first, "current_meta")


TARGETS = [
    Target(f"{MODULE}:current_meta"),
    Target(f"{MODULE}:should_preserve_node_meta"),
    Target(f"{MODULE}:preserve_node_meta", "(enable)?"),
    Target(f"{MODULE}:set_current_meta", "node(, pass_name)?"),
    Target(f"{MODULE}:get_current_meta", ""),
    Target(f"{FLEX}:current_meta", since="2.13"),
]
