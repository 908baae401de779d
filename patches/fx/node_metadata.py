"""Keeps the metadata that a trace stamps on its nodes per thread.

Symptom: nodes carry another thread's stack traces or annotations; on torch 2.16, an annotate block makes
    other threads recompile.
Cause: fx.traceback keeps the current metadata in globals.
Upstream: no report known.
Remove: when fx.traceback keeps the current metadata per thread.

The user's own annotate and preserve_node_meta blocks reach their helpers. Those of a compile or an export don't.
"""

import sys
from typing import Any

import torch

from torchfix_fx.editing import AroundHook, Edits, Target
from torchfix_fx.editing.functions import parameters_of
from torchfix_fx.isolation import compiling_threads
from torchfix_fx.isolation.thread_values import Inherited, false, none, per_thread
from torchfix_fx.native import ThreadLocal

MODULE, FLEX = "torch.fx.traceback", "torch._higher_order_ops.flex_attention"


class _FirstMetadata(ThreadLocal):
    """Each thread's first dict: what `from torch.fx.traceback import current_meta` binds on stock torch."""

    def __init__(self) -> None:
        self.current_meta: dict[str, Any] = {}


_first = _FirstMetadata()


def apply(edits: Edits) -> None:
    module = sys.modules[MODULE]
    _first.current_meta = module.current_meta
    holder = per_thread(edits, TARGETS)[MODULE]
    metadata, preserving = Inherited(holder, "current_meta"), Inherited(holder, "should_preserve_node_meta")
    if hasattr(sys.modules.get(FLEX), "current_meta"):
        edits.redirect_in_module(sys.modules[FLEX], _first, "current_meta")

    def is_the_users() -> bool:
        return not (compiling_threads.is_compiling_here() or torch.compiler.is_compiling())

    def preserve(enable: bool) -> AroundHook:
        with preserving.block(lambda: enable, is_the_users()), metadata.block(dict, reaches_helpers=False):
            yield

    def annotate(annotation_dict: dict[str, Any]) -> AroundHook:
        annotations = {**module.current_meta.get("custom", {}), **dict(annotation_dict)}
        with metadata.block(lambda: {"custom": dict(annotations)}, is_the_users()):
            yield

    takes_enable = parameters_of(module.preserve_node_meta.__wrapped__)  # Not in the oldest releases.
    edits.surround(module.preserve_node_meta)(preserve if takes_enable else lambda: preserve(True))
    if hasattr(module, "annotate"):
        edits.surround(module.annotate)(annotate)


TARGETS = [
    Target(f"{MODULE}:current_meta", idle=lambda _: _first.current_meta),
    Target(f"{MODULE}:current_replay_node", since="2.10", idle=none),
    Target(f"{MODULE}:should_preserve_node_meta", idle=false),
    Target(f"{MODULE}:_should_preserve_node_meta", since="2.11", idle=false),
    Target(f"{MODULE}:preserve_node_meta", "(enable)?"),
    Target(f"{MODULE}:annotate", "annotation_dict", since="2.10"),
    Target(f"{MODULE}:set_current_meta", "node(, pass_name)?"),
    Target(f"{MODULE}:get_current_meta", ""),
    Target(f"{FLEX}:current_meta", since="2.13"),
]
