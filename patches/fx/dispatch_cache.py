"""Lets a trace meet an operator for the first time while other threads trace.

Symptom: an AssertionError such as "already in dispatch cache"; "Set changed size during iteration" in export.
Cause: the Python dispatcher looks in an operator's cache, and later asserts that it is still empty. Export
    walks the set of operators with a cache, which other traces add to.
Upstream: no report known.
Remove: when the dispatcher no longer asserts that the cache is empty, and export walks a copy of the set.
"""

import sys
from typing import Any

from torchfix_fx.editing import Edits, Target
from torchfix_fx.native import mutex


def apply(edits: Edits) -> None:
    ops = sys.modules["torch._ops"]
    stock_resolve, stock_cached_ops = ops.OpOverload._get_dispatch, ops.get_cached_ops

    @edits.replace(ops.OpOverload, "_get_dispatch")
    def resolve(self: Any, key: Any) -> Any:
        with mutex:  # Only a cache miss comes here, and it runs no user code.
            cached = self._dispatch_cache.get(key)
            return stock_resolve(self, key) if cached is None else cached

    @edits.replace(ops, "get_cached_ops")
    def get_cached_ops() -> Any:
        return stock_cached_ops().copy()


TARGETS = [
    Target("torch._ops:OpOverload._get_dispatch", "self, key"),
    Target("torch._ops:get_cached_ops", ""),
]
