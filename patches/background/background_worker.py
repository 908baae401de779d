"""Lets a call that needs a compile run eagerly, while another thread compiles for it.

Symptom: a request with a new shape waits for its compile, and so does each request that needs one after it.
Cause: Dynamo compiles in the call, under one lock.
Upstream: torch's own asynchronous mode leaves the trace in the call.
Remove: when torch can itself compile on another thread while calls run eagerly.

    the caller:  a miss -> snapshot of the arguments -> backlog.py -> runs eagerly
    the job:     takes on the caller's state -> Dynamo's own callback, checked -> Dynamo's own cache

Guarantees: a warm call runs none of this. What can't be compiled in the background is compiled in the call, as on
    stock torch, with a warning and a finding.
Assumes: C++ keeps the callback's answer until the frame has ended. So the answer's life tells that the call is running.
"""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable
from types import CodeType
from typing import Any, NamedTuple

import torch

from torchfix_fx import events
from torchfix_fx.editing import AroundHook, Edits, Return, Target
from torchfix_fx.isolation import compiling_threads, frames
from torchfix_fx.log import warn_once
from torchfix_fx.native import ThreadLocal
from torchfix_fx.patches.background import caller_state, interruptions, job, trace_effects
from torchfix_fx.patches.background.backlog import Backlog, Pending
from torchfix_fx.patches.background.job import Changed, Job, NeedsCaller, Skipped
from torchfix_fx.patches.dynamo import (
    cache_entries,
    checked_compiles,
    compile_once,
    fullgraph_count,
    outlines,
    python_rewinds,
)
from torchfix_fx.patches.dynamo.steady_compiles import until_steady

CONVERT = "torch._dynamo.convert_frame"
EFFECTS = [
    "Starts a thread for each compile in the background, and at exit stops the one that is running.",
    "Lowers Python's switch interval to 0.02 ms during such a compile.",
    "Makes a fork wait for the compile that is running in the background.",
]
ATTEMPTS = 3  # After so many spoilt compiles in a row, the function's next is made in the call.
# An attribute of Dynamo's callback: True for the background, and False for a use of Dynamo that can't be skipped.
IN_BACKGROUND = "_torchfix_fx_in_background"
_TORCH_COMPILE = ("torch", "torch._dynamo.eval_frame", CONVERT, "torch.nn.modules.module")
# Run eagerly, their functions would build a dense attention matrix.
_NEVER_EAGER = ("torch.nn.attention.flex_attention", "torchfix_fx.flex")


def _no_call() -> None:
    return None


class _ThisThread(ThreadLocal):
    asks_for_background = False
    # Gives the callback's answer, while that call runs.
    eager_call: Callable[[], Any] = staticmethod(_no_call)
    checks_its_compile = False


class _Function(NamedTuple):
    """Many models share one piece of code, such as a decorator's, and each has a record of its own."""

    code: int
    models: tuple[int, ...]
    backend: int
    fullgraph: bool


class _Setbacks(NamedTuple):
    in_a_row: int = 0
    reason_for_inline: str | None = None
    may_be_skipped: bool = False


this_thread = _ThisThread()
takes_every_compile = False  # background-compile sets it.
_setbacks: dict[object, _Setbacks] = {}


def _note_the_end(function: object, error: BaseException | None) -> None:
    count = _setbacks.pop(function, _Setbacks()).in_a_row + 1
    if error is None:
        return
    if isinstance(error, Skipped):
        _setbacks[function] = _Setbacks(count, str(error), may_be_skipped=True)
        return
    if isinstance(error, Changed):
        reason, is_final = f"{error} changed meanwhile", count >= ATTEMPTS
    elif isinstance(error, NeedsCaller):
        reason, is_final = str(error), True
    else:
        # A bad request fails eagerly too, and its caller has had that error. The next request shouldn't pay for it.
        is_bad_request = isinstance(error, torch._dynamo.exc.TorchRuntimeError)
        reason = f"the compile raised {type(error).__name__}"
        is_final = count >= ATTEMPTS or not is_bad_request
    _setbacks[function] = _Setbacks(count, reason if is_final else None)
    events.emit("compile-discarded", reason=reason)


backlog = Backlog(_note_the_end)


def _mark_callback(self: object) -> AroundHook:
    """torch itself calls torch.compile to capture a function, as for torch.cond. Eager code is no substitute there."""
    yield
    modules = [frames.module_of(frame) for frame in frames.callers()]
    depth = next((depth for depth, module in enumerate(modules) if module not in _TORCH_COMPILE), 0)
    if "torch" not in modules[:depth] or modules[depth].startswith("torch."):
        vars(self)[IN_BACKGROUND] = False
    elif this_thread.asks_for_background or takes_every_compile:
        vars(self)[IN_BACKGROUND] = True


def _on_a_miss(self: Any, frame: Any, frame_state: dict[str, object]) -> AroundHook:
    # A compiled function inside an eager call would have been part of that call's graph.
    is_nested = this_thread.eager_call() is not None
    if not vars(self).get(IN_BACKGROUND, is_nested) or compiling_threads.is_compiling_here():
        return None
    if frame.f_globals.get("__name__") in _NEVER_EAGER:
        return None
    if answer := _answer_that_needs_no_compile(self, frame):
        return Return(python_rewinds.skip_the_next(answer))
    function = _function_of(self, frame)
    setbacks = _setbacks.get(function, _Setbacks())
    # Confirming a skip takes only a trace, so it is put off until it needn't wait for another compile.
    is_put_off = setbacks.may_be_skipped and bool(backlog.pending)
    obstacle = caller_state.obstacle(compile_once.backend_of(self))
    if reason := obstacle or (None if is_put_off else setbacks.reason_for_inline):
        yield from _compile_inline(frame, function, setbacks, reason)
        return None
    compiling_threads.expect_a_second()
    answer = cache_entries.run_eagerly_once()
    if not is_nested:
        if not is_put_off:
            _ask_for_a_compile(self, frame, frame_state, function, answer)
        answer.callback, this_thread.eager_call = self, weakref.ref(answer)
    return Return(python_rewinds.skip_the_next(answer))


def _ask_for_a_compile(
    callback: Any, frame: Any, state: dict[str, object], function: _Function, call: object
) -> None:
    modes = (torch.is_grad_enabled(), torch._C._dispatch_tls_local_exclude_set().raw_repr())
    kind_of_call = (modes, _kind_of(frame.f_locals, depth=3))
    if backlog.has_room_for(function, kind_of_call):
        new = Job(callback, frame, state)
        # A job may have ended since C++ looked in the cache.
        if not any(entry.manager.check(frame.f_locals) for entry in new.missed):
            backlog.add(Pending(function, kind_of_call, new, _name_of(frame), call))


def _compile_inline(frame: Any, function: _Function, setbacks: _Setbacks, reason: str) -> AroundHook:
    def report() -> None:
        warn_once(f"{_name_of(frame)} is compiled in the call, not in the background, because {reason}.")
        events.emit("compiled-inline", name=_name_of(frame), reason=reason)

    if not setbacks.may_be_skipped:
        report()
    try:
        # What kept changing may go on doing so.
        this_thread.checks_its_compile = setbacks.in_a_row >= ATTEMPTS
        result = yield
    finally:
        this_thread.checks_its_compile = False
    if setbacks.may_be_skipped and result.guarded_code is not None:
        report()
    # After an error, each call compiles and raises again, as on stock torch.
    if setbacks.reason_for_inline:
        _setbacks[function] = _Setbacks(setbacks.in_a_row)


def _answer_that_needs_no_compile(callback: Any, frame: Any) -> object:
    """Dynamo would skip these frames, but it finds that out under its lock."""
    convert, decorators = sys.modules[CONVERT], sys.modules["torch._dynamo.decorators"]
    is_generator = frame.f_code.co_flags & frames.SUSPENDS and not _is_fullgraph(callback)
    if is_generator or frame.f_code in convert.output_codes or not _has_tensors(frame):
        return convert.ConvertFrameReturn()
    caller = next(each for each in frames.callers() if frames.module_of(each) != CONVERT)
    is_disabled = caller.f_code is getattr(decorators, "_nonrecursive_disable_wrapper_code", None)
    if is_disabled or (_is_fullgraph(callback) and _is_below_compiled_code()):
        return cache_entries.run_uncompiled()
    return None


def _has_tensors(frame: Any) -> bool:
    """Dynamo's own test, without its decorator. That swaps a process-wide hook of `warnings`, and so needs the lock."""
    (cell,) = sys.modules[CONVERT].has_tensor_in_frame.__closure__
    return bool(cell.cell_contents(frame))


def _is_below_compiled_code() -> bool:
    """From torch 2.11, Dynamo skips what the graph of a fullgraph call itself calls, such as a hook."""
    return "2.11" <= torch.__version__ < "2.15" and fullgraph_count.is_below_compiled_code()


def _is_fullgraph(callback: object) -> bool:
    return bool(vars(callback).get("_one_graph"))


def _function_of(callback: object, frame: Any) -> _Function:
    models = tuple(map(id, _models_in(frame)))
    backend = getattr(compile_once.backend_of(callback), "compiler_fn", None)
    return _Function(id(frame.f_code), models, id(backend), _is_fullgraph(callback))


def _models_in(frame: Any) -> list[object]:
    return [each for each in frame.f_locals.values() if issubclass(type(each), torch.nn.Module)]


def _name_of(frame: Any) -> str:
    code: CodeType = frame.f_code
    models = _models_in(frame)
    return type(models[0]).__name__ if models else getattr(code, "co_qualname", code.co_name)


def _kind_of(value: Any, depth: int) -> object:
    """Calls of one kind very likely need the same compile. If they don't, the next one asks for its own."""
    kind = type(value)
    if issubclass(kind, torch.Tensor):
        return outlines.of_a_tensor(value)
    if issubclass(kind, torch.nn.Module):
        return vars(value).get("training")
    if kind in (tuple, list, dict) and depth:
        items = list(value.values() if kind is dict else value)
        return len(items), [_kind_of(each, depth - 1) for each in items[:32]]
    return value if kind in outlines.BY_VALUE else kind


def _check_for_this_thread() -> checked_compiles.Check | None:
    return job.this_thread.job or (until_steady if this_thread.checks_its_compile else None)


def _forget_on_reset() -> AroundHook:
    backlog.cancel_all()
    yield
    backlog.cancel_all()
    _setbacks.clear()


def apply(edits: Edits) -> None:
    dynamo, callback = sys.modules["torch._dynamo"], sys.modules[CONVERT].CatchErrorsWrapper
    edits.surround(callback.__init__)(_mark_callback)
    edits.surround(callback.__call__, part="compile_lock")(_on_a_miss)
    edits.surround(dynamo.reset_code_caches)(_forget_on_reset)
    edits.surround(dynamo.reset)(_forget_on_reset)
    trace_effects.apply(edits)
    interruptions.apply(edits, backlog)
    edits.register(checked_compiles.wanted, _check_for_this_thread, first=True)


TARGETS = [
    Target(f"{CONVERT}:CatchErrorsWrapper.__init__", "self, callback, hooks"),
    Target(f"{CONVERT}:CatchErrorsWrapper.__call__", "self, frame, cache_entry, frame_state"),
    Target(f"{CONVERT}:ConvertFrameAssert.__call__", "self, frame, cache_entry, hooks, frame_state, skip"),
    Target(f"{CONVERT}:has_tensor_in_frame.__closure__"),
    Target(f"{CONVERT}:output_codes"),
    Target("torch._dynamo:reset_code_caches", ""),
    Target("torch._dynamo.types:ConvertFrameReturn"),
    Target("torch._functorch.config:donated_buffer"),
    *trace_effects.TARGETS,
    *interruptions.TARGETS,
]
