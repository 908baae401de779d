"""Gives a new thread a CUDA context inside `torch.cuda.device`, as the thread that first used the GPU has there.

Symptom: "invalid device context" from a kernel library that calls the driver, on a thread's first use of the GPU.
Cause: every thread starts on device 0, so torch sees nothing to switch, and the driver's context stays unset.
Upstream: https://github.com/pytorch/pytorch/issues/195256
Remove: when every supported release has the upstream fix.

It makes current the context that the thread's next kernel would. It creates none, and replaces none.
"""

import ctypes
import functools
from typing import Any

import torch

from torchfix_fx.editing import AroundHook, Edits, Target
from torchfix_fx.native import ThreadLocal

EFFECTS = ["Loads libcuda with ctypes, to ask whether a thread has a current context."]


class _Thread(ThreadLocal):
    has_context = False


_thread = _Thread()


@functools.cache
def _driver() -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None


def _enter_with_context(self: Any) -> AroundHook:
    if not _thread.has_context and self.idx is not None and self.idx >= 0:
        yield
        if torch.cuda.is_initialized() and (driver := _driver()) is not None:
            _make_current(driver, self.idx)


def _make_current(driver: ctypes.CDLL, device: int) -> None:
    context = ctypes.c_void_p()
    driver.cuCtxGetCurrent(ctypes.byref(context))
    if context.value:
        _thread.has_context = True
    elif torch._C._cuda_hasPrimaryContext(device):
        torch._C._cuda_setDevice(device)


def apply(edits: Edits) -> None:
    if torch.version.cuda is not None:
        edits.surround(torch.cuda.device.__enter__)(_enter_with_context)
        edits.surround(torch.accelerator.device_index.__enter__)(_enter_with_context)


TARGETS = [
    Target("torch.cuda:device.__enter__", "self"),
    Target("torch.accelerator:device_index.__enter__", "self"),
]
