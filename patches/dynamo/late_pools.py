"""Lets Inductor build kernels for a thread that is still at work after the main thread has returned.

Symptom: "cannot schedule new futures after interpreter shutdown".
Cause: Inductor builds kernels in thread pools. Python closes every pool as the main thread returns, and only then
    waits for the other threads.
Upstream: no report known.
Remove: when Inductor falls back on building kernels by itself.

A job that its pool refuses for that reason runs at once on the calling thread, as it would with compile_threads=1.
"""

import functools
import sys
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, thread
from types import ModuleType
from typing import Any

from torchfix_fx.editing import Edits, Target

MODULES = [f"torch._inductor.{name}" for name in ("async_compile", "select_algorithm")]
ONLY_LINES_WITH = {"AlgorithmSelectorCache.make_precompile_fn": ("ThreadPoolExecutor", "executor")}


class _LastingPool(ThreadPoolExecutor):
    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> "Future[Any]":
        try:
            return super().submit(fn, *args, **kwargs)
        except RuntimeError:
            if not thread._shutdown:
                raise
        future: Future[Any] = Future()
        try:
            future.set_result(fn(*args, **kwargs))
        except Exception as error:
            future.set_exception(error)
        return future


@functools.cache
def _lasting(pool: type) -> type:
    return type(pool.__name__, (_LastingPool, pool), {})


class _Pools:
    """Builds on the class that the module has at the time, since config-in-pools puts its own there."""

    def __init__(self, module: ModuleType) -> None:
        self.module = module

    @property
    def ThreadPoolExecutor(self) -> object:
        pool = self.module.ThreadPoolExecutor
        # A test may have put a mock there.
        is_a_pool = isinstance(pool, type) and issubclass(pool, ThreadPoolExecutor)
        return _lasting(pool) if is_a_pool else pool


def apply(edits: Edits) -> None:
    for module in map(sys.modules.__getitem__, MODULES):
        edits.redirect_in_module(module, _Pools(module), "ThreadPoolExecutor")


TARGETS = [Target(f"{module}:ThreadPoolExecutor") for module in MODULES]
