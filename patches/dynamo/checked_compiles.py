"""Lets other patches find out whether the program changed anything that a compile depends on while it ran.

Symptom: none by itself. steady-compiles and background-worker use it.
Cause: Dynamo builds its guards last, from the objects as they are by then. After a `model.eval()` on another thread,
    the old graph gets the new guards, for good.
Upstream: no report known.
Remove: when Dynamo builds each guard from the value that it traced.

There are two defences.

1. Each value is outlined when the trace reads it, when a guard is asked for it, when that guard is built, and at the
   end. All of those outlines have to be equal. That also finds a change that is taken back.
2. If the check `rehearses`, the frame is first traced without the backend. The guards of that rehearsal are torch's own
   list of what has to hold still. They are built before the real compile begins, and must still pass when it has
   ended. So a change that lasts is always either over before the real compile, or found.

Not handled: Dynamo reads a few values directly, and then asks for their guards. The first defence misses a change in
    between, and the second misses it if it is taken back.
Locks: none. It all runs under torch's compile lock.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from torchfix_fx.editing import AroundHook, Edits, Failed, Return, Target, faults, for_the_program
from torchfix_fx.native import ThreadLocal
from torchfix_fx.patches.dynamo.outlines import Number, WithKeys, outline

CONVERT, GUARDS = "torch._dynamo.convert_frame", "torch._dynamo.guards"
BUILDER, GRAPH = "torch._dynamo.variables.builder", "torch._dynamo.output_graph"
_ABSENT = "there is no such value"


class Check:
    """A subclass says what a change leads to, and can look at each object that the trace meets."""

    rehearses = False

    def after_a_change(self, what: str, compile_again: Callable[[], Any]) -> Any:
        """Gives the result to use in place of the spoilt one, or raises."""
        raise NotImplementedError

    def meet(self, name: str, value: object) -> None:
        pass

    def guard_identity_of(self, value: object) -> None:
        pass

    def after_a_trace(self) -> None:
        pass


class _Globals:
    """From torch 2.15, Dynamo takes its own globals away again when it gives up on a trace. That is no change."""

    def __init__(self, real: dict[str, Any]) -> None:
        self.real, self.dynamos = real, dict[str, Any]()

    def __getitem__(self, name: str) -> object:
        if name.startswith("__") and name in self.real:
            self.dynamos[name] = self.real[name]
        return self.dynamos[name] if name in self.dynamos else self.real[name]


class _Trace:
    """What one trace has read. A name is Dynamo's expression for a value, such as `L['self'].training`."""

    def __init__(self, check: Check, scope: dict[str, Any], is_rehearsal: bool) -> None:
        self.check, self.scope, self.is_rehearsal = check, scope, is_rehearsal
        self.outlines: dict[str, object] = {}
        self.guarded: set[str] = set()
        self.changed: list[str] = []
        # Others may add to a dict of which the trace reads one item. That matters only if its keys are guarded.
        self.with_other_keys: set[str] = set()
        self.with_guarded_keys: set[str] = set()
        # A number may move if it is an input of the graph: its guards come from the trace, not from its value.
        self.moved: set[str] = set()
        self.is_input: dict[str, bool] = {}  # At every read so far.

    def note(self, name: str, seen: object) -> None:
        if (first := self.outlines.setdefault(name, seen)) == seen:
            return
        if type(first) is WithKeys and type(seen) is WithKeys and first.holder == seen.holder:
            self.with_other_keys.add(name)
        elif type(first) is Number and type(seen) is Number and first.kind is seen.kind:
            self.moved.add(name)
        else:
            self.changed.append(name)

    def look_again(self, name: str) -> None:
        try:
            value = eval(name, self.scope, sys.modules[GUARDS]._get_closure_vars())
        except (AttributeError, LookupError):
            return self.note(name, _ABSENT)
        except Exception as error:
            if faults.is_interruption(error):
                raise
            return None  # Not a value of the program's: Dynamo has names for its own too.
        return self.note(name, outline(value))

    def first_change(self) -> str | None:
        for name in self.guarded:
            self.look_again(name)
        return next(iter(self.changes() or self.with_other_keys & self.with_guarded_keys), None)

    def changes(self) -> list[str]:
        return [*self.changed, *(name for name in self.moved if not self.is_input.get(name))]


class _ThisThread(ThreadLocal):
    trace: _Trace | None = None


_this_thread = _ThisThread()
# The first of these to give a Check has this thread's compile checked.
wanted: list[Callable[[], Check | None]] = []


def _around_a_compile(every_argument: dict[str, Any]) -> AroundHook:
    convert, outer = sys.modules[CONVERT], _this_thread.trace
    # A package keeps each trace, the ranks of a group have to trace in step, and an export has no guards to keep.
    if outer or every_argument.get("package") or convert.get_compile_pg() or every_argument["export"]:
        return None
    if (check := next(filter(None, (give() for give in wanted)), None)) is None:
        return None
    compile_again = partial(for_the_program, convert._compile, **every_argument)
    scope = {"L": every_argument["locals"], "G": _Globals(every_argument["globals"])}
    rehearsal = None
    try:
        if check.rehearses:
            trace = _this_thread.trace = _Trace(check, scope, is_rehearsal=True)
            rehearsal = compile_again()
            if rehearsal.guarded_code is None:  # Dynamo leaves this frame alone.
                return Return(rehearsal)
            check.after_a_trace()
        # What the rehearsal has read is forgotten. It may itself have changed things, such as a lazy module.
        trace = _this_thread.trace = _Trace(check, scope, is_rehearsal=False)
        yield
        what = trace.first_change() or (rehearsal and _failing_guard(rehearsal, scope["L"]))
    except (Failed, Exception) as failure:
        is_an_error = isinstance(getattr(failure, "error", failure), Exception)
        if not (what := is_an_error and (trace.first_change() or min(trace.moved, default=None))):
            raise
    finally:
        _this_thread.trace = None
    if what:
        return Return(check.after_a_change(what, compile_again))
    check.after_a_trace()
    return None


def _failing_guard(result: Any, f_locals: dict[str, Any]) -> str | None:
    verdict = result.guarded_code.guard_manager.check_verbose(f_locals)
    return (
        None
        if verdict.result
        else next(iter(verdict.verbose_code_parts), "a guard").partition("  #")[0].strip()
    )


def _name_of(what: Any) -> str:
    """Of a guard, of a source or of a name. A source's name is a method up to torch 2.9."""
    source = getattr(what, "originating_source", what)
    try:
        name = getattr(source, "name", source)
        return str(name() if callable(name) else name)
    except NotImplementedError:
        return ""


def _on_read(self: Any, value: object) -> AroundHook:
    if trace := _this_thread.trace:
        name = _name_of(self.source)
        trace.check.meet(name, value)
        if name:
            trace.note(name, outline(value))
            if type(value) in (int, float):
                is_input = isinstance((yield), torch._dynamo.variables.SymNodeVariable)
                trace.is_input[name] = is_input and trace.is_input.get(name, True)


def _on_asking_for_a_guard(guard: Any) -> AroundHook:
    if (trace := _this_thread.trace) and (name := _name_of(guard)):
        trace.guarded.add(name)
        if getattr(guard.create_fn, "__name__", "") not in ("TYPE_MATCH", "ID_MATCH"):
            trace.with_guarded_keys.add(name)
        trace.look_again(name)
    yield from ()


def _on_building_a_guard(every_argument: dict[str, Any]) -> AroundHook:
    if trace := _this_thread.trace:
        value, (_, what, *_) = (yield), every_argument.values()
        if (name := _name_of(what)) in trace.outlines:
            trace.note(name, outline(value))


def _on_guarding_an_identity(obj: object) -> AroundHook:
    if trace := _this_thread.trace:
        trace.check.guard_identity_of(obj)
    yield from ()


def _spare_the_backend(gm: Any) -> AroundHook:
    if (trace := _this_thread.trace) and (trace.is_rehearsal or trace.changes()):
        return Return(gm.forward)
    yield from ()
    return None


def apply(edits: Edits) -> None:
    guards = sys.modules[GUARDS]
    edits.surround(sys.modules[CONVERT]._compile)(_around_a_compile)
    edits.surround(sys.modules[BUILDER].VariableBuilder.__call__)(_on_read)
    edits.surround(sys.modules["torch._guards"].GuardsSet.add)(_on_asking_for_a_guard)
    edits.surround(guards.GuardBuilder.get)(_on_building_a_guard)
    edits.surround(guards.CheckFunctionManager.id_ref)(_on_guarding_an_identity)
    edits.surround(sys.modules[GRAPH].OutputGraph.call_user_compiler)(_spare_the_backend)


TARGETS = [
    Target(
        f"{CONVERT}:_compile", "code, globals, locals, builtins, closure, compiler_fn, one_graph, export, .*"
    ),
    Target(f"{CONVERT}:get_compile_pg", ""),
    Target(f"{BUILDER}:VariableBuilder.__call__", "self, value"),
    Target("torch._guards:GuardsSet.add", "self, guard.*"),
    Target(f"{GUARDS}:GuardBuilder.get", "self, (name|guard_or_source), closure_vars"),
    Target(f"{GUARDS}:CheckFunctionManager.id_ref", "self, obj, obj_str"),
    Target(f"{GUARDS}:_get_closure_vars"),
    Target(f"{GRAPH}:OutputGraph.call_user_compiler", "self, gm.*"),
]
