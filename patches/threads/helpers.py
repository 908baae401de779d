"""Passes the state of an open trace, export or load on to the threads and pool jobs that it starts: its helpers.

Symptom: none on stock torch. Without this, a thread that a trace or a load starts would miss its state.
Cause: Python doesn't record who started a thread, or who submitted a job.
Upstream: not a fault of torch.
Remove: with the last patch that needs it.
"""

import sys
import weakref
from types import MethodType
from typing import Any

from torchfix_fx.editing import Contained, Edits, Target
from torchfix_fx.isolation.blocks import Handover, this_thread

EXECUTOR = "concurrent.futures.thread"
started_in_a_block = weakref.WeakSet[object]()


class _Bootstrap:
    """`Thread.start` fetches this method for the new thread to run. Other libraries wrap `start` and `run`."""

    def __init__(self, method: Any) -> None:
        self.method = method

    def __get__(self, thread: object, kind: type | None = None) -> Any:
        stock = self.method.__get__(thread, kind)

        def run_as_helper(_: object) -> None:
            with handover.taken(by_new_thread=True):
                stock()

        with Contained("helpers"):
            if thread is not None and (handover := Handover()):
                started_in_a_block.add(thread)
                return MethodType(run_as_helper, thread)  # Debuggers look for the thread there.
        return stock


def apply(edits: Edits) -> None:
    thread_class = sys.modules["threading"]._MainThread.__base__  # A test may have mocked the public name.
    edits.set(thread_class, "_bootstrap", _Bootstrap(vars(thread_class)["_bootstrap"]))
    _follow_jobs(edits)


def _follow_jobs(edits: Edits) -> None:
    job = sys.modules[EXECUTOR]._WorkItem
    stock_init, stock_run = job.__init__, job.run

    @edits.replace(job, "__init__")
    def submit(self: Any, *args: Any, **kwargs: Any) -> None:
        stock_init(self, *args, **kwargs)
        self._torchfix_fx_handover = Handover()

    @edits.replace(job, "run")
    def run(self: Any, *args: Any) -> None:
        handover = vars(self).pop("_torchfix_fx_handover", None)  # The job may be older than this patch.
        try:
            if handover is None or not (this_thread.helped or handover):
                return stock_run(self, *args)
            with handover.taken():
                return stock_run(self, *args)
        finally:
            del self  # A job's exception leads to this frame, and this would lead back to the exception.


TARGETS = [Target("threading:_MainThread._bootstrap"), Target(f"{EXECUTOR}:_WorkItem.run")]
