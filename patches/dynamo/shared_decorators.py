"""Gives each thread its own setting back after @error_on_graph_break(...) and @override_cudagraphs(...).

Symptom: after such a function, graph breaks stay forbidden on a thread that allowed them, or the reverse.
Cause: the value to restore is kept on the decorator, which all callers share.
Upstream: no report known.
Remove: when these decorators keep the value to restore per thread.
"""

import sys
from typing import Any

from torchfix_fx.editing import AroundHook, Edits, Target, mentions
from torchfix_fx.isolation.shared_managers import OwnSetting

DECORATORS, UTILS = "torch._dynamo.decorators", "torch._dynamo.utils"


def apply(edits: Edits) -> None:
    decorators = sys.modules[DECORATORS]
    _restore(edits, decorators.ErrorOnGraphBreakDecoratorContextManager, "error_on_graph_break")
    if hasattr(sys.modules[UTILS], "_get_cudagraph_override"):
        _restore(edits, decorators.CudagraphOverrideContextManager, "cudagraph_override")


def _restore(edits: Edits, kind: Any, name: str) -> None:
    read, write = (getattr(sys.modules[UTILS], f"_{verb}_{name}") for verb in ("get", "set"))
    setting = OwnSetting(lambda _: read(), lambda _, value: write(value), mentions(kind.__exit__, "pop"))

    @edits.surround(kind.__enter__)
    def save(self: object) -> AroundHook:
        setting.save(self)
        yield

    @edits.surround(kind.__exit__)
    def restore(self: object) -> AroundHook:
        yield
        setting.restore(self)


TARGETS = [
    Target(f"{DECORATORS}:ErrorOnGraphBreakDecoratorContextManager.__enter__", "self"),
    Target(f"{DECORATORS}:CudagraphOverrideContextManager.__enter__", "self", since="2.14"),
    Target(f"{UTILS}:_get_error_on_graph_break", ""),
    Target(f"{UTILS}:_set_error_on_graph_break", "value"),
    Target(f"{UTILS}:_get_cudagraph_override", "", since="2.14"),
    Target(f"{UTILS}:_set_cudagraph_override", r"\w+", since="2.14"),
]
