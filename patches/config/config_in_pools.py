"""The second half of config-patch: hands a compile's settings on to the pools that Inductor builds kernels in.

Symptom: none on stock torch. Without this, those pools would miss options= and mode=.
Cause: the pools' threads read Inductor's settings, and config-patch shows a compile's settings only to the
    compiling thread.
Upstream: not a fault of torch.
Remove: with config-patch.

It is applied later, with Inductor. Turning either half off turns off both.
"""

import sys
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from torchfix_fx.editing import Edits, Target
from torchfix_fx.patches.config import layers

MODULES = [f"torch._inductor.{name}" for name in ("async_compile", "autotune_process", "select_algorithm")]


class _InheritingPool(ThreadPoolExecutor):
    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> "Future[Any]":
        values = layers.in_force()

        def with_those_values() -> Any:
            with layers.Layer(values):
                return fn(*args, **kwargs)

        return super().submit(with_those_values)


def apply(edits: Edits) -> None:
    for module in MODULES:
        edits.set(sys.modules[module], "ThreadPoolExecutor", _InheritingPool)


TARGETS = [Target(f"{module}:ThreadPoolExecutor") for module in MODULES]
