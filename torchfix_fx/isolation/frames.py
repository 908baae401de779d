"""Reads threads' stacks.

That is for messages, and for deciding when a wait gives up or the engine refuses to start. Only patches for
releases that will never change again may let a result depend on it.
"""

import inspect
import sys
import threading
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import Any, NamedTuple

from torchfix_fx.editing.collector import collector_paused
from torchfix_fx.isolation import cpu_clocks, gil
from torchfix_fx.native import thread_id

_MACHINERY = (
    "torchfix_fx.editing.",
    "torchfix_fx.isolation.",
    "torchfix_fx.patches.",
    "torchfix_fx.recording.",
)
SUSPENDS = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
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


class Snapshot(NamedTuple):
    """Where a frame was. Holding the frame itself would keep its tensors alive after it has returned."""

    f_code: CodeType
    f_globals: dict[str, Any]
    f_lasti: int
    f_lineno: int
    address: int


class Stack(list[Snapshot]):
    """Innermost first. The outer frames of a thread that is running may be missing, and without the GIL they are."""

    is_whole = True


def stacks() -> dict[int, Stack]:
    return {thread: _read(thread, top) for thread, top in _top_frames().items()}


def stack_of(thread: int) -> Stack:
    top = _top_frames().get(thread)
    return Stack() if top is None else _read(thread, top)


def _top_frames() -> dict[int, FrameType]:
    with collector_paused():
        tops = sys._current_frames()
    del tops[thread_id()]  # This very frame, which would keep the others alive in a cycle.
    return {**tops, thread_id(): sys._getframe(2)}


def _read(thread: int, top: FrameType) -> Stack:
    # Without the GIL, following f_back while its thread runs can crash the interpreter.
    stack, is_resting = (
        Stack(),
        None if gil.is_on() or thread == thread_id() else cpu_clocks.rest_test(thread),
    )
    with collector_paused():
        for frame in _outwards(top):
            stack.append(_snapshot(frame))
            if is_resting and not is_resting():
                stack.is_whole = False
                break
    if stack[-1].f_code.co_flags & SUSPENDS:  # It has yielded meanwhile, and so has lost its caller.
        stack.is_whole = False
    return stack


def _snapshot(frame: FrameType) -> Snapshot:
    return Snapshot(frame.f_code, frame.f_globals, frame.f_lasti, frame.f_lineno, id(frame))


def callers() -> Iterator[FrameType]:
    """This thread's frames, innermost first, without those of the patches and their tools."""
    return (frame for frame in _outwards(sys._getframe(1)) if not module_of(frame).startswith(_MACHINERY))


def _outwards(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def module_of(frame: FrameType | Snapshot) -> str:
    return str(frame.f_globals.get("__name__"))


def package_of(frame: FrameType | Snapshot) -> str:
    return module_of(frame).partition(".")[0]


def name_of(thread: int) -> str:
    return next((each.name for each in threading.enumerate() if each.ident == thread), f"thread {thread}")


def tracing_thread() -> str | None:
    """The name of a thread, perhaps this one, that is tracing, exporting or compiling."""
    for thread, frames in stacks().items():
        if any((module_of(frame), frame.f_code.co_name) in _TRACING_FRAMES for frame in frames):
            return name_of(thread)
    return None
