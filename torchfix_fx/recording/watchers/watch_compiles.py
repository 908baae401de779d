"""Watches compiles, the waits for them, the recompile limit, and torch's error about FX tracing."""

from __future__ import annotations

import sys
import weakref
from types import CodeType
from typing import Any

import torch

from torchfix_fx import events
from torchfix_fx.editing import AroundHook, Contained, Edits, Target
from torchfix_fx.isolation import frames, threads
from torchfix_fx.patches.dynamo.shapes import Frame
from torchfix_fx.recording import activities, journal, places
from torchfix_fx.recording.activities import Activity, Compile
from torchfix_fx.recording.watchers import calls, watch_traces

CONVERT, EVAL_FRAME = "torch._dynamo.convert_frame", "torch._dynamo.eval_frame"
AOT = "torch._functorch.aot_autograd"


class _WatchedLock:
    """Takes the place of the compile lock where Dynamo's callback takes it."""

    def __enter__(self) -> None:
        lock = threads.compile_lock()
        if not lock.acquire(blocking=False):
            events.emit("wait-began", holder=threads.compile_lock_holder(), purpose="a compile")
            try:
                lock.acquire()
                events.emit("wait-ended")
            except BaseException:
                if lock._is_owned():
                    lock.release()
                events.emit("wait-ended")
                raise

    def __exit__(self, *error: object) -> None:
        threads.compile_lock().release()


def _note_fx_error() -> None:
    message = f"could not call compiled {calls.name_of_callee()}, because of FX's tracing flag,"
    if tracing := activities.of_others("trace"):
        stack = places.lines_of(frames.stack_of(tracing[0].thread))
        activities.note_overlap("fx-error", message, tracing[0], other_stack=stack)
    elif last := watch_traces.last_trace:
        text = f"{message} which traces have left set. The last was on {last.thread_name}"
        found = journal.finding("fx-error", text, places.here())
        journal.add(found._replace(other_thread=last.thread_name, other_place=last.place))


class _WatchedSetting:
    """A compiled call reads this setting only when it has found the flag set, and raises if it is on."""

    @property
    def error_on_nested_fx_trace(self) -> bool:
        raises = sys.modules["torch._dynamo.config"].error_on_nested_fx_trace
        with Contained("watch-compiles"):
            if raises and not activities.own("trace"):
                _note_fx_error()
        return bool(raises)


def apply(edits: Edits) -> None:
    convert = sys.modules[CONVERT]
    edits.redirect(convert.CatchErrorsWrapper.__call__, {"compile_lock": _WatchedLock()})
    setting = {"config.error_on_nested_fx_trace": "error_on_nested_fx_trace"}
    edits.redirect_to(sys.modules[EVAL_FRAME]._TorchDynamoContext.__call__, _WatchedSetting(), setting)
    _watch_compiles(edits, convert)
    _watch_limit(edits, convert)
    if torch.__version__ < "2.6":  # Here, since watch-traces mustn't wait for Dynamo's import.
        edits.surround(sys.modules[AOT].aot_export_module)(watch_traces.hear_calls_outside_the_trace)


def _first_line(reason: object) -> str:
    return str(reason).partition("\n")[0].partition("  # ")[0][:200]


def _watch_compiles(edits: Edits, convert: Any) -> None:
    counts = weakref.WeakKeyDictionary[CodeType, int]()
    guard_failures = sys.modules["torch._dynamo.utils"].guard_failures  # torch's own record of them.

    @edits.surround(convert.ConvertFrameAssert.__call__)
    def watch_compile(self: Any, frame: Frame) -> AroundHook:
        code, work = frame.f_code, Compile(frame.f_code, calls.name_of_frame(frame), self._one_graph)
        failures_before, is_nested = len(guard_failures.get(code, ())), activities.own("export") is not None
        with activities.doing(work, is_finding=False):
            result = yield
            # Dynamo also looks at frames that it then leaves alone.
            if getattr(getattr(result, "guarded_code", result), "code", None) is None or is_nested:
                return None
            counts[code] = counts.get(code, 0) + 1
            work.detail = f", compile {counts[code]}"
            if failures := guard_failures.get(code, [])[failures_before:]:
                work.detail += f", after this guard failed: {_first_line(failures[0])}"
        activities.record(work)

    @edits.surround(sys.modules["torch._guards"].compile_context)
    def watch_backward_compile() -> AroundHook:
        caller = next(
            frame
            for frame in frames.callers()
            if frames.package_of(frame) != "contextlib" and frame.f_code.co_name != "compile_context"
        )
        if frames.module_of(caller).endswith(".runtime_wrappers") and not activities.own("compile"):
            with activities.doing(Activity("backward-compile", "compiling a backward graph", places.here())):
                yield


def _watch_limit(edits: Edits, convert: Any) -> None:
    name = (
        "exceeds_recompile_limit"
        if hasattr(convert, "exceeds_recompile_limit")
        else "exceeds_cache_size_limit"
    )
    stock_exceeds = getattr(convert, name)

    @edits.replace(convert, name)
    def exceeds(*args: Any) -> tuple[bool, str]:
        exceeded, limit = stock_exceeds(*args)
        if exceeded and isinstance(work := activities.own("compile"), Compile) and not work.fullgraph:
            message = f"hit {limit} in {work.name}, and new shapes now run uncompiled"
            journal.add(journal.finding("recompile-limit", message, work.place, subject=work.name))
        return exceeded, limit


TARGETS = [
    Target(f"{CONVERT}:CatchErrorsWrapper.__call__"),
    Target(f"{CONVERT}:ConvertFrameAssert.__call__"),
    Target(f"{EVAL_FRAME}:_TorchDynamoContext.__call__"),
    Target("torch._guards:compile_context", "context"),
    Target("torch._dynamo.utils:guard_failures"),
    Target(f"{AOT}:aot_export_module", until="2.6"),
]
