"""Lets threads make the process's first vmap call at the same time.

Symptom: an error that a kernel is already registered from Python for FuncTorchBatched.
Cause: the lock around vmap's set-up is itself created at first use, so two threads can each make one.
Upstream: from torch 2.13 a second registration is allowed.
Remove: with support for torch 2.12.
"""

import sys
import threading

from torchfix_fx.editing import Edits, Target

MODULE = "torch._functorch.predispatch"


def apply(edits: Edits) -> None:
    lock = threading.Lock()
    the_same_lock = edits.with_fallback(lambda: lock, threading.Lock)
    edits.redirect(sys.modules[MODULE].lazy_load_decompositions, {"threading.Lock": the_same_lock})


TARGETS = [Target(f"{MODULE}:lazy_load_decompositions", "")]
