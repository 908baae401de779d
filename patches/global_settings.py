"""Keeps a compile from undoing the default dtype, determinism and TF32 settings that other threads make.

Symptom: such a setting silently goes back, or the compile fails with "Global state changed".
Cause: a compile saves those process-wide settings, and restores them at its end.
Upstream: no report known.
Remove: when a compile restores only its own changes.

A compile that such a change overlapped may have traced with either value, so it is done again.
"""

import sys
import threading
from collections.abc import Callable
from typing import Any

from torchfix_fx import threads
from torchfix_fx.edits import Edits
from torchfix_fx.functions import mentions
from torchfix_fx.patch import Patch, Target, in_torch, resolve

DYNAMO = "torch._dynamo.convert_frame"
ATTEMPTS = 5
DTYPE, DETERMINISM, TF32 = "dtype", "determinism", "tf32"
# The public setters: which setting each one changes, and by which call.
SETTERS = [
    ("torch:set_default_dtype", DTYPE, "_C._set_default_dtype"),
    ("torch:set_default_tensor_type", DTYPE, "_C._set_default_tensor_type"),
    ("torch:use_deterministic_algorithms", DETERMINISM, "_C._set_deterministic_algorithms"),
    ("torch:set_deterministic_debug_mode", DETERMINISM, "_C._set_deterministic_algorithms"),
    ("torch:set_float32_matmul_precision", TF32, "_C._set_float32_matmul_precision"),
    ("torch.backends.cuda:cuBLASModule.__setattr__", TF32, "torch._C._set_cublas_allow_tf32"),
    ("torch.backends.cuda:cuBLASModule.__setattr__", TF32, "torch._C._set_fp32_precision_setter"),
]
# The calls with which a compile restores them, in one release or another.
RESTORERS = {
    "torch.set_default_dtype": DTYPE,
    "torch.use_deterministic_algorithms": DETERMINISM,
    "torch._C._set_deterministic_algorithms": DETERMINISM,
    "torch._C._set_cublas_allow_tf32": TF32,
    "torch._C._set_fp32_precision_setter": TF32,
    "torch.backends._set_fp32_precision_state": TF32,
}


class _Journal:
    """Which thread last wrote each setting, and how often others changed one during a compile."""

    def __init__(self, dynamo: Any) -> None:
        self.dynamo, self.lock = dynamo, threads.new_lock()
        self.writers: dict[str, int] = {}
        self.disturbances = 0

    def noting(self, setting: str, write: Callable[..., Any]) -> Callable[..., Any]:
        def noted(*args: Any, **kwargs: Any) -> Any:
            with self.lock:
                before = self.dynamo.GlobalStateGuard()
                result = write(*args, **kwargs)
                self.writers[setting] = threading.get_ident()
                self.disturbances += not before.check() and not threads.is_compiling_here()
                return result

        return noted

    def sparing(self, setting: str, restore: Callable[..., Any]) -> Callable[..., None]:
        def restore_own(*args: Any, **kwargs: Any) -> None:
            with self.lock:
                if self.writers.get(setting, threading.get_ident()) == threading.get_ident():
                    restore(*args, **kwargs)

        return restore_own


def apply(edits: Edits) -> None:
    dynamo = sys.modules[DYNAMO]
    journal, stock_convert = _Journal(dynamo), dynamo.ConvertFrameAssert.__call__
    for path, setting, call in SETTERS:
        if mentions(resolve(path), call):
            edits.redirect(resolve(path), {call: journal.noting(setting, in_torch(call))})
    used = [call for call in RESTORERS if mentions(dynamo.preserve_global_state, call)]
    sparing: dict[str, object] = {call: journal.sparing(RESTORERS[call], in_torch(call)) for call in used}
    edits.redirect(dynamo.preserve_global_state, sparing)

    @edits.replace(dynamo.ConvertFrameAssert, "__call__")
    def convert(self: Any, *args: Any, skip: int = 0) -> Any:
        for _ in range(ATTEMPTS - 1):
            state, disturbances = dynamo.GlobalStateGuard(), journal.disturbances
            try:
                result = stock_convert(self, *args, skip=skip + 1)
            except Exception:
                # The guard also covers settings that have no Python setter, such as the thread count.
                if journal.disturbances == disturbances and (state.check() or not threads.others_exist()):
                    raise
            else:
                if journal.disturbances == disturbances:
                    return result
        return stock_convert(self, *args, skip=skip + 1)


PATCH = Patch(
    "global-settings",
    [
        Target(f"{DYNAMO}:preserve_global_state", "fn"),
        Target(f"{DYNAMO}:ConvertFrameAssert.__call__", "self, frame, cache_entry, hooks, frame_state, skip"),
        Target(f"{DYNAMO}:GlobalStateGuard"),
        Target("torch:set_default_dtype", "d"),
        Target("torch:use_deterministic_algorithms", "mode, warn_only"),
        Target("torch.backends.cuda:cuBLASModule.__setattr__", "self, name, value"),
    ],
    apply,
)
