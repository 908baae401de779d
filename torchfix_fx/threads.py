"""Questions about other threads, and the one way in which this package waits for them."""

from __future__ import annotations

import _thread
import gc
import os
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

from torchfix_fx.log import warn_once

PATIENCE_SECONDS = 8.0
_POLL_SECONDS = 0.05

# What patches want done in a forked child. A list, because os.register_at_fork can't be undone.
after_fork: list[Callable[[], object]] = []
# Tests of whether this thread has state that autograd's device threads would not see.
needs_own_backward: list[Callable[[], bool]] = []
_locks: weakref.WeakSet[Any] = weakref.WeakSet()
_inspecting = threading.RLock()
_locks.add(_inspecting)

_TRACING_FRAMES = {
    ("torch.fx._symbolic_trace", "trace"),
    ("torch.fx.experimental.proxy_tensor", "trace"),
    ("torch._dynamo.convert_frame", "_compile"),
    ("torch._dynamo.convert_frame", "fullgraph_capture"),
    ("torch._functorch.aot_autograd", "aot_export_module"),
    ("torch._inductor.compile_fx", "compile_fx_inner"),
    ("torch.export._trace", "wrapper"),
    ("torch.export.exported_program", "run_decompositions"),
    ("torch._export.serde.serialize", "deserialize"),
}


def stacks() -> dict[int, list[FrameType]]:
    """Every thread's frames, innermost first."""
    # Before Python 3.12, a collection inside these calls can switch threads and leave a dangling frame.
    with _inspecting:
        pause_collector = sys.version_info < (3, 12) and gc.isenabled()
        try:
            if pause_collector:
                gc.disable()
            return {ident: list(stack(top)) for ident, top in sys._current_frames().items()}
        finally:
            if pause_collector:
                gc.enable()


def stack(frame: FrameType | None) -> Iterator[FrameType]:
    """A frame and its callers. For another thread's, use stacks()."""
    while frame is not None:
        yield frame
        frame = frame.f_back


def module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def others_exist() -> bool:
    return _thread._count() > 0 or threading.active_count() > 1 or not on_main_thread()


def on_main_thread() -> bool:
    return threading.get_ident() == threading.main_thread().ident


def is_compiling_here() -> bool:
    """Whether this thread holds Dynamo's compile lock."""
    lock = _compile_lock()
    return lock is not None and lock._is_owned()


def _compile_lock() -> Any:
    return getattr(sys.modules.get("torch._dynamo.convert_frame"), "compile_lock", None)


def tracing_thread() -> str | None:
    """The name of a thread, perhaps this one, that is tracing, exporting or compiling."""
    for ident, frames in stacks().items():
        if any((module_of(frame), frame.f_code.co_name) in _TRACING_FRAMES for frame in frames):
            return next(
                (thread.name for thread in threading.enumerate() if thread.ident == ident), "a thread"
            )
    return None


@contextmanager
def turn(lock: Any, purpose: str, needless: Callable[[], bool] = bool) -> Iterator[None]:
    """Hold an RLock, waiting for it only while its holder makes progress and until `needless()`.

    A holder that stands still may be waiting for us. Then the block runs unlocked, as on stock torch.
    """
    held = lock.acquire(blocking=False)
    try:
        seen, deadline = None, time.monotonic() + PATIENCE_SECONDS
        while not held and not needless():
            if (position := _position_of_holder(lock)) != seen:
                seen, deadline = position, time.monotonic() + PATIENCE_SECONDS
            elif time.monotonic() > deadline:
                warn_once(f"stopped waiting for another thread, which is stuck in {purpose}.")
                break
            held = lock.acquire(timeout=_POLL_SECONDS)
        yield
    finally:
        if held:
            lock.release()


def holder_of(lock: Any) -> int:
    """The ident of the thread that holds an RLock, or 0. Only its repr tells."""
    return int(repr(lock).partition("owner=")[2].split()[0])


def _position_of_holder(lock: Any) -> object:
    """A value that changes as the holder gets on. Polling in the user's own code doesn't change it."""
    frames = stacks().get(holder_of(lock), [])
    if frames and "compile_lock" in frames[0].f_code.co_names and _compile_lock() not in (None, lock):
        return _position_of_holder(_compile_lock())  # It is queued behind a compile, and gets on with that.
    for depth, frame in enumerate(frames):
        if module_of(frame).startswith("torch."):
            inner = frames[:depth]
            in_library = all(module_of(each).partition(".")[0] in sys.stdlib_module_names for each in inner)
            if inner and in_library and module_of(frame).startswith("torch._inductor."):
                return object()  # Inductor is waiting for a C++ or Triton compiler.
            return id(frame), frame.f_code, frame.f_lasti
    return None


def new_lock() -> Any:
    """An RLock that is free in a forked child if a thread that didn't come along was holding it."""
    lock = threading.RLock()
    _locks.add(lock)
    return lock


def free_if_orphaned(lock: Any) -> None:
    if not lock._is_owned():
        lock._at_fork_reinit()


def _after_fork() -> None:
    for lock in list(_locks):
        free_if_orphaned(lock)
    for action in after_fork:
        action()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
