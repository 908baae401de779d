"""Lets threads start importing Dynamo and Inductor at the same time, from any end.

Symptom: an ImportError or AttributeError about a partially initialized module, which lasts for good.
Cause: those packages import each other. Python locks each module by itself, and breaks the resulting
    deadlock by handing one thread a half-run module.
Upstream: no report known.
Remove: when the packages no longer form a cycle.

torch's modules that are not yet imported share one of Python's own module locks instead. Python still
detects any deadlock that involves it, and nothing is imported early.
"""

import sys
from typing import Any

from torchfix_fx import threads
from torchfix_fx.edits import Edits
from torchfix_fx.patch import Patch, Target

MODULE = "importlib._bootstrap"


def is_finished(name: str) -> bool:
    module = sys.modules.get(name)
    return module is not None and not getattr(getattr(module, "__spec__", None), "_initializing", False)


def apply(edits: Edits) -> None:
    bootstrap = sys.modules[MODULE]
    stock_get_lock, shared = bootstrap._get_module_lock, [bootstrap._ModuleLock("torch.*")]

    @edits.replace(bootstrap, "_get_module_lock")
    def get_module_lock(name: str) -> Any:
        # An import that began before this patch keeps the lock that it has.
        if not name.startswith("torch.") or name in bootstrap._module_locks or is_finished(name):
            return stock_get_lock(name)
        return shared[0]

    def renew() -> None:
        shared[0] = bootstrap._ModuleLock("torch.*")

    edits.append(threads.after_fork, renew)


PATCH = Patch(
    "import-order",
    [
        Target(f"{MODULE}:_get_module_lock", "name"),
        Target(f"{MODULE}:_ModuleLock"),
        Target(f"{MODULE}:_module_locks"),
    ],
    apply,
)
