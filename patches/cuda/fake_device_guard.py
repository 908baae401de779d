"""Keeps the dummy CUDA device guard, which fake tensors use where there is no GPU, from dying with a thread.

Symptom: on a machine without a GPU, a segfault in the first compile after the first compiling thread ends.
Cause: C++ registers, for the whole process, an object that belongs to the thread that first asked for it.
Upstream: fixed in torch 2.12.
Remove: with support for torch 2.11.
"""

import sys
import threading

import torch

from torchfix_fx.editing import Edits, Target
from torchfix_fx.isolation import progress, threads

MODULE = "torch._subclasses.fake_tensor"
_registered = threading.Event()
EFFECTS = [
    "With a CUDA build and no GPU, keeps one idle thread of its own once a worker has used fake tensors."
]


def _register_and_stay() -> None:
    torch._C._ensureCUDADeviceGuardSet()
    _registered.set()
    threading.Event().wait()


def _register_on_lasting_thread() -> None:
    if _registered.is_set():
        return
    if threads.on_main_thread() or torch.version.cuda is None:
        torch._C._ensureCUDADeviceGuardSet()
        _registered.set()
    else:
        threading.Thread(target=_register_and_stay, name="torchfix-fx device guard", daemon=True).start()
        _registered.wait(progress.PATIENCE_SECONDS)


def apply(edits: Edits) -> None:
    enter = sys.modules[MODULE].FakeTensorMode.__enter__
    edits.redirect(enter, {"torch._C._ensureCUDADeviceGuardSet": _register_on_lasting_thread})


TARGETS = [Target(f"{MODULE}:FakeTensorMode.__enter__", "self")]
