"""Lets two traces meet an operator for the first time together.

Symptom: an AssertionError from _get_dispatch, such as "already in dispatch cache".
Cause: the Python dispatcher looks in an operator's cache, and later asserts that it is still empty.
Upstream: no report known.
Remove: when the assertion goes.
"""

import sys
from typing import Any

from torchfix_fx import threads
from torchfix_fx.edits import Edits
from torchfix_fx.patch import Patch, Target


def apply(edits: Edits) -> None:
    overload, lock = sys.modules["torch._ops"].OpOverload, threads.new_lock()
    stock_resolve = overload._get_dispatch

    @edits.replace(overload, "_get_dispatch")
    def resolve(self: Any, key: Any) -> Any:
        with lock:  # Only a cache miss comes here, and it runs no user code.
            cached = self._dispatch_cache.get(key)
            return stock_resolve(self, key) if cached is None else cached


PATCH = Patch("dispatch-cache", [Target("torch._ops:OpOverload._get_dispatch", "self, key")], apply)
