"""The second half of helpers: does the same for the jobs of multiprocessing's ThreadPool, which joblib uses.

Symptom: none on stock torch. Without this, a job would miss the state of the block that it was submitted in.
Cause: Python doesn't record who submitted a job.
Upstream: not a fault of torch.
Remove: with helpers.
"""

import sys
from typing import Any

from torchfix_fx.editing import Edits, Target
from torchfix_fx.isolation import blocks
from torchfix_fx.patches.threads import helpers

MODULE = "multiprocessing.pool"


def _as_job(function: Any) -> Any:
    if not callable(function):
        return function
    handover = blocks.Handover()

    def job(*args: Any, **kwargs: Any) -> Any:
        with handover.taken():
            return function(*args, **kwargs)

    # Even with nothing to hand over, the worker may have been started inside somebody's block.
    return job if handover or helpers.started_in_a_block else function


def apply(edits: Edits) -> None:
    pool, thread_pool = sys.modules[MODULE].Pool, sys.modules[MODULE].ThreadPool
    stock_apply, stock_tasks = pool.apply_async, pool._guarded_task_generation

    # The callbacks too, since joblib submits its next jobs from them.
    @edits.replace(pool, "apply_async")
    def apply_async(self: object, *args: Any, **kwargs: Any) -> object:
        if not isinstance(self, thread_pool):
            return stock_apply(self, *args, **kwargs)
        options = {name: _as_job(each) for name, each in kwargs.items()}
        return stock_apply(self, *map(_as_job, args), **options)

    @edits.replace(pool, "_guarded_task_generation")  # Every kind of map goes through it.
    def tasks(self: object, job: object, func: object, *args: Any, **kwargs: Any) -> object:
        return stock_tasks(
            self, job, _as_job(func) if isinstance(self, thread_pool) else func, *args, **kwargs
        )


TARGETS = [Target(f"{MODULE}:Pool.apply_async"), Target(f"{MODULE}:Pool._guarded_task_generation")]
