"""One compile in the background: what the call was, how it is compiled, and how the result gets into Dynamo's cache.

Guarantees: none of the program's functions is called. Dynamo's callback gets a description of the frame, not a frame.
Locks: Dynamo's, from the start of the compile until its result is in the cache, so no reset() comes between.
"""

from __future__ import annotations

import contextvars
import sys
from contextlib import ExitStack, suppress
from types import CellType, FunctionType, SimpleNamespace
from typing import Any, NoReturn

import torch

from torchfix_fx.isolation import compiling_threads, threads
from torchfix_fx.native import ThreadLocal
from torchfix_fx.patches.background import background_backward
from torchfix_fx.patches.background.caller_state import ATTENTION_KERNELS, CallerState
from torchfix_fx.patches.background.snapshot import Snapshot
from torchfix_fx.patches.dynamo import cache_entries, compile_once, imports_in_compiles, python_rewinds
from torchfix_fx.patches.dynamo.checked_compiles import Check
from torchfix_fx.patches.process import switch_interval
from torchfix_fx.patches.streams import stream

# An eager call gives up the GIL at each operator, and waits this long to get it back from the compile.
SWITCH_SECONDS = 20e-6
_FRAME_FIELDS = ("f_code", "f_globals", "f_builtins", "f_lasti", "closure")


class Changed(BaseException):
    """The message names what the program has changed. Dynamo would take an Exception for a fault of the frame's."""


class NeedsCaller(BaseException):
    """Only the calling thread can compile this. The message says why."""


class Skipped(NeedsCaller):
    """Dynamo would skip the code for good. That may be for want of the call's state, so a call has to confirm it."""


class Cancelled(BaseException):
    pass


class _ThisThread(ThreadLocal):
    job: Job | None = None


this_thread = _ThisThread()


class Job(Check):
    rehearses = True

    def __init__(self, callback: Any, frame: Any, frame_state: dict[str, object]) -> None:
        """This much is done by the caller, before its call runs eagerly."""
        self.callback, self.frame_state, self.code = callback, frame_state, frame.f_code
        fields = {name: getattr(frame, name) for name in _FRAME_FIELDS}
        self.frame = SimpleNamespace(**fields, f_lineno=self.code.co_firstlineno, f_back=None)
        self.snapshot, self.caller_state = Snapshot(frame.f_locals), CallerState()
        self.context = contextvars.copy_context()
        self.missed = compile_once.entries_for(callback, frame)
        self.is_cancelled = False
        self.retired: list[object] = []  # The guards that a reset has invalidated meanwhile.
        self.copied: set[int] = set()

    def run(self) -> None:
        """On a thread of its own. Raises Changed, NeedsCaller, Cancelled or the compile's error."""
        this_thread.job, python_rewinds.this_thread.never_rewinds = self, True
        python_rewinds.intercept()
        # A module that warms its model up may be waiting for this very compile.
        imports_in_compiles.this_thread.in_place_of_waiting = _refuse_to_wait
        compiling_threads.enter()
        self.context.run(self._run_as_the_caller)

    def let_go(self) -> None:
        """Of the call's arguments, at once. Dynamo's garbage may refer to this job for a while."""
        for holder in (self.snapshot, self.frame, self.caller_state):
            vars(holder).clear()
        self.context = contextvars.Context()

    def _run_as_the_caller(self) -> None:
        with ExitStack() as stack:
            stack.enter_context(compiling_threads.dynamo_lock.hold(share=compiling_threads.COMPILES))
            stack.enter_context(threads.compile_lock())
            stack.enter_context(switch_interval.shortened(SWITCH_SECONDS))
            stack.enter_context(stream.Use(stream.seeded(0)))
            self.caller_state.take_on(stack)
            stack.enter_context(background_backward.compiled_at_once())
            # A hook that was there only for the call is gone by now, and the graph mustn't serve calls that have it.
            stack.enter_context(torch._dynamo.config.patch(skip_nnmodule_hook_guards=False))
            self._check_the_call()
            self.switches = _switches_of_the_process()
            self.frame.f_locals = self.snapshot.restore() | self._free_variables()
            self.copied = set(map(id, self.snapshot.copies.values()))
            if self._is_compiled_by_now():
                return
            entries = torch._C._dynamo.eval_frame._debug_get_cache_entry_list(self.code)
            result = self.callback(self.frame, next(iter(entries), None), self.frame_state)
            self._check_the_call()
            if result.guarded_code is None:
                raise Skipped("Dynamo would have skipped it in the state that came after the call")
            _add_to_the_cache(self.code, self.callback, result)

    def _free_variables(self) -> dict[str, object]:
        """As they are now, since the trace reads the cells themselves."""
        values = {}
        for name, cell in zip(self.code.co_freevars, self.frame.closure or (), strict=True):
            with suppress(ValueError):  # It is empty.
                values[name] = cell.cell_contents
        return values

    def _check_the_call(self) -> None:
        if self.is_cancelled:
            raise Cancelled
        if not self.caller_state.holds_here():
            raise NeedsCaller("it was called under process-wide settings that have not lasted")
        if not self.snapshot.tensors_are_as_they_were():
            raise Changed("the shape or the type of an argument")

    def _is_compiled_by_now(self) -> bool:
        entries = compile_once.entries_for(self.callback, self.frame)
        serving = [entry for entry in entries if entry.manager.check(self.frame.f_locals)]
        if any(entry.manager is old.manager for entry in serving for old in self.missed):
            raise Changed("the state that the call was made in")
        return bool(serving)

    def meet(self, name: str, value: Any) -> None:
        if self.is_cancelled:
            raise Cancelled
        if id(value) in self.snapshot.copies:  # Dynamo would take it and its copy for two objects.
            raise NeedsCaller("it changes an argument that it also reaches in another way")
        if id(value) in self.switches:
            raise NeedsCaller(f"tracing its {value.__name__} would switch the whole process")
        # The package's own are complete on every thread, and the guards test the caller's values.
        if issubclass(type(value), ThreadLocal) and not type(value).__module__.startswith("torchfix_fx."):
            raise NeedsCaller("it reads a threading.local")
        if name.endswith(".grad") and (value is None or issubclass(type(value), torch.Tensor)):
            raise NeedsCaller("it reads a gradient, which the program may free meanwhile")
        if issubclass(type(value), torch.optim.Optimizer):
            raise NeedsCaller("compiling an optimizer's step changes the optimizer")
        # Its body runs in the compile, where it could read the wrong thread's state.
        is_allowed = callable(value) and torch._dynamo.trace_rules.is_callable_allowed(value)
        if is_allowed and is_the_programs(value):
            raise NeedsCaller("tracing it would call a function that is marked allow_in_graph")

    def guard_identity_of(self, value: object) -> None:
        if id(value) in self.copied:
            raise NeedsCaller("it changes an argument whose identity Dynamo guards")

    def after_a_change(self, what: str, compile_again: object) -> NoReturn:
        raise Changed(what)

    def after_a_trace(self) -> None:
        """The program may have gone back to a state that has its code, as from eval() to train()."""
        self._is_compiled_by_now()


def is_the_programs(function: object) -> bool:
    """The functions that these libraries mark for Dynamo, such as tests of versions, read no thread's state."""
    return not f"{getattr(function, '__module__', '')}.".startswith(
        ("torch.", "einops.", "transformers.utils.")
    )


def _switches_of_the_process() -> set[int]:
    """The ids of the functions that Dynamo really calls as it traces them, which would switch the eager calls too."""
    switches = {
        "torch": ["use_deterministic_algorithms"],
        "torch.backends.cuda": ["sdp_kernel", *(f"enable_{kind}_sdp" for kind in ATTENTION_KERNELS)],
        "torch.autograd.forward_ad": ["dual_level", "enter_dual_level"],
        "torch._functorch.eager_transforms": ["jvp_increment_nesting"],
    }
    found = [
        getattr(sys.modules.get(module), name, None) for module, names in switches.items() for name in names
    ]
    return {id(each) for each in found if each is not None}


def _refuse_to_wait(module: str) -> None:
    raise NeedsCaller(f"it imports {module}, which a thread is still running")


def _add_to_the_cache(code: Any, callback: object, result: object) -> None:
    """C++ adds an entry only for a call, and then runs the entry's code.

    So this makes a call that has nothing of the program's: blank arguments, no globals and no builtins. The code fails
    at the first thing that it looks up.
    """
    eval_frame = torch._C._dynamo.eval_frame

    def answer(frame: Any, *_: object) -> object:
        # A finalizer may run on this thread meanwhile.
        return result if frame.f_code is code else cache_entries.run_uncompiled()

    cache_entries.link(answer, callback)
    closure = tuple(CellType(object()) for _ in code.co_freevars)
    blank = FunctionType(code, {"__builtins__": {}}, closure=closure)
    names = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    args = [object() for _ in names[: code.co_argcount]]
    kwargs = dict.fromkeys(names[code.co_argcount :], object())
    with suppress(Exception):
        try:
            eval_frame.set_eval_frame(answer)
            blank(*args, **kwargs)
        finally:
            eval_frame.set_eval_frame(None)
