"""Lets a thread capture a CUDA graph of its own while others upload, allocate and synchronize.

Symptom: cudaErrorStreamCaptureInvalidated in the capture, or "operation not permitted when stream is
    capturing" on another thread.
Cause: by default a capture forbids such calls on every thread. Captures share one stream, and a device-wide
    synchronize ruins any of them.
Upstream: no report known.
Remove: when torch's default is "thread_local", and it keeps those calls apart.
"""

import sys
from contextlib import ExitStack
from typing import Any

import torch

from torchfix_fx.editing import AroundHook, Edits, Target, for_the_program
from torchfix_fx.patches.cuda.capture_locks import by_device, capture_lock

MODULE = "torch.cuda.graphs"
EFFECTS = ['Begins a CUDA graph capture in the mode "thread_local" where the program has "global".']


def apply(edits: Edits) -> None:
    _forbid_on_own_thread_only(edits)
    _lock_captures(edits)
    _lock_device_wide_calls(edits)


def _forbid_on_own_thread_only(edits: Edits) -> None:
    stock_begin = torch.cuda.CUDAGraph.capture_begin

    @edits.replace(torch.cuda.CUDAGraph, "capture_begin")
    def capture_begin(self: object, pool: object = None, capture_error_mode: str = "global") -> None:
        stock_begin(self, pool, "thread_local" if capture_error_mode == "global" else capture_error_mode)


def _lock_captures(edits: Edits) -> None:
    block, held = sys.modules[MODULE].graph, dict[int, ExitStack]()  # By the block's id.

    @edits.surround(block.__enter__)
    def begin(self: Any) -> AroundHook:
        with ExitStack() as locks:
            locks.enter_context(capture_lock(self.capture_stream.device_index).exclusive())
            yield
            held[id(self)] = locks.pop_all()

    @edits.surround(block.__exit__)
    def end(self: Any) -> AroundHook:
        with held.pop(id(self), ExitStack()):
            yield


def _lock_device_wide_calls(edits: Edits) -> None:
    def synchronize() -> None:
        with capture_lock(torch._C._cuda_getDevice()).shared():
            for_the_program(torch._C._cuda_synchronize)

    def synchronize_accelerator(device: int) -> None:
        with capture_lock(device).shared():
            for_the_program(torch._C._accelerator_synchronizeDevice, device)

    def empty_cache() -> None:
        with ExitStack() as locks:
            for each in list(by_device.values()):
                locks.enter_context(each.shared())
            for_the_program(torch._C._cuda_emptyCache)

    edits.redirect(torch.cuda.synchronize, {"torch._C._cuda_synchronize": synchronize})
    edits.redirect(
        torch.accelerator.synchronize, {"torch._C._accelerator_synchronizeDevice": synchronize_accelerator}
    )
    edits.redirect(torch.cuda.empty_cache, {"torch._C._cuda_emptyCache": empty_cache})


TARGETS = [
    Target(f"{MODULE}:CUDAGraph.capture_begin", "self, pool, capture_error_mode"),
    Target(f"{MODULE}:graph.__enter__", "self"),
    Target(f"{MODULE}:graph.__exit__", "self, args"),
    Target("torch.cuda:synchronize", "device"),
    Target("torch.cuda:empty_cache", ""),
]
