"""Lets a thread capture a CUDA graph of its own while others upload, allocate and synchronize.

Symptom: cudaErrorStreamCaptureInvalidated in the capture, or "operation not permitted when stream is
    capturing" on another thread.
Cause: by default a capture forbids such calls on every thread. Captures share one stream, and a device-wide
    synchronize ruins any of them.
Upstream: no report known.
Remove: when torch captures in the mode "thread_local" by default, and makes device-wide calls wait for a capture.
"""

import sys
import weakref
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch

from torchfix_fx.editing import AroundHook, Edits, Hook, Target, for_the_program
from torchfix_fx.patches.cuda.capture_locks import by_device, capture_lock

MODULE = "torch.cuda.graphs"
EFFECTS = ['Begins a CUDA graph capture in the mode "thread_local" where the program has "global".']

# By the block or the graph that is capturing. One that is dropped unfinished lets go of its lock.
_held = weakref.WeakKeyDictionary[object, ExitStack]()


def _lock_until_it_ends(capture: object, device: int) -> AroundHook:
    with ExitStack() as locks:
        locks.enter_context(capture_lock(device).exclusive())
        yield
        _held[capture] = locks.pop_all()


def _unlock(self: object) -> AroundHook:
    with _held.pop(self, ExitStack()):
        yield


def apply(edits: Edits) -> None:
    _lock_captures(edits)
    _lock_device_wide_calls(edits)


def _lock_captures(edits: Edits) -> None:
    block, graph = sys.modules[MODULE].graph, torch.cuda.CUDAGraph
    stock_begin = graph.capture_begin

    # A block synchronizes before it begins the capture, and has to hold the lock by then.
    @edits.surround(block.__enter__)
    def enter(self: Any) -> AroundHook:
        return _lock_until_it_ends(self, self.capture_stream.device_index)

    @edits.replace(graph, "capture_begin")
    def capture_begin(self: object, pool: object = None, capture_error_mode: str = "global") -> None:
        with Hook(_lock_until_it_ends, edits.patch).run([self, torch.cuda.current_device()]):
            stock_begin(self, pool, "thread_local" if capture_error_mode == "global" else capture_error_mode)

    edits.surround(block.__exit__)(_unlock)
    edits.surround(graph.capture_end)(_unlock)


def _lock_device_wide_calls(edits: Edits) -> None:
    def synchronize() -> None:
        with capture_lock(torch._C._cuda_getDevice()).shared():
            for_the_program(torch._C._cuda_synchronize)

    def synchronize_accelerator(device: int) -> None:
        with capture_lock(device).shared():
            for_the_program(torch._C._accelerator_synchronizeDevice, device)

    def empty_cache(name: str) -> None:
        with ExitStack() as locks:
            for each in list(by_device.values()):
                locks.enter_context(each.shared())
            for_the_program(getattr(torch._C, name))

    edits.redirect(torch.cuda.synchronize, {"torch._C._cuda_synchronize": synchronize})
    edits.redirect(
        torch.accelerator.synchronize, {"torch._C._accelerator_synchronizeDevice": synchronize_accelerator}
    )
    for module, name in ((torch.cuda, "_cuda_emptyCache"), (torch.accelerator, "_accelerator_emptyCache")):
        edits.redirect(module.empty_cache, {f"torch._C.{name}": partial(empty_cache, name)})


TARGETS = [
    Target(f"{MODULE}:CUDAGraph.capture_begin", "self, pool, capture_error_mode"),
    Target(f"{MODULE}:CUDAGraph.capture_end", "self"),
    Target(f"{MODULE}:graph.__enter__", "self"),
    Target(f"{MODULE}:graph.__exit__", "self, args"),
    Target("torch.cuda:synchronize", "device"),
    Target("torch.cuda:empty_cache", ""),
    Target("torch.accelerator:empty_cache", ""),
]
