"""Hands a compile's settings on to the thread pools that Inductor builds kernels in.

Symptom: none on stock torch. With config-patch alone, those pools would miss options= and mode=.
Cause: the pools' threads read settings that config-patch keeps to the compiling thread.
Upstream: not a fault of torch.
Remove: with config-patch.
"""

import sys
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import copy_context
from typing import Any

from torchfix_fx.edits import Edits
from torchfix_fx.patch import Patch, Target

MODULES = [f"torch._inductor.{name}" for name in ("async_compile", "autotune_process", "select_algorithm")]


class _InheritingPool(ThreadPoolExecutor):
    def submit(self, fn: Any, /, *args: Any, **kwargs: Any) -> "Future[Any]":
        return super().submit(copy_context().run, fn, *args, **kwargs)


def apply(edits: Edits) -> None:
    for module in MODULES:
        edits.set(sys.modules[module], "ThreadPoolExecutor", _InheritingPool)


PATCH = Patch(
    "config-in-pools",
    [Target(f"{module}:ThreadPoolExecutor") for module in MODULES],
    apply,
    until="2.12",
    requires=("config-patch",),
)
