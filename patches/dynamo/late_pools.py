"""Lets Inductor build kernels for a thread that is still at work after the main thread has returned.

Symptom: "cannot schedule new futures after interpreter shutdown".
Cause: Inductor builds kernels in thread pools. Python closes every pool as the main thread returns, and only then
    waits for the other threads.
Upstream: no report known.
Remove: when Inductor falls back on building kernels by itself.

A job that its pool refuses for that reason gets a thread of its own. It can't run on the caller's, since
Inductor submits jobs while it holds the file locks that they need.
"""

import functools
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, thread
from types import ModuleType
from typing import Any

from torchfix_fx import events
from torchfix_fx.editing import Edits, Target

MODULES = [f"torch._inductor.{name}" for name in ("async_compile", "select_algorithm")]
ONLY_LINES_WITH = {"AlgorithmSelectorCache.make_precompile_fn": ("ThreadPoolExecutor", "executor")}


class _LastingPool(ThreadPoolExecutor):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._late_workers = threading.Semaphore(self._max_workers)

    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> "Future[Any]":
        try:
            return super().submit(fn, *args, **kwargs)
        except RuntimeError:
            if not thread._shutdown:
                raise
        # No hook is in the way, so this is how a report learns that the patch has mattered.
        if events.on_use:
            events.on_use("late-pools")
        future: Future[Any] = Future()
        threading.Thread(target=self._run_late, args=(future, lambda: fn(*args, **kwargs))).start()
        return future

    def _run_late(self, future: "Future[Any]", job: Callable[[], object]) -> None:
        with self._late_workers:
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(job())
                except BaseException as error:
                    future.set_exception(error)


@functools.cache
def _lasting(pool: type) -> type:
    """A subclass's own `submit` comes first, so that what it adds to a job also reaches a late one."""
    bases = (_LastingPool,) if pool is ThreadPoolExecutor else (pool, _LastingPool)
    return type(pool.__name__, bases, {})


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
