"""Watches traces and exports, and what other threads do meanwhile."""

from __future__ import annotations

import sys
from typing import Any

import torch

from torchfix_fx.editing import AroundHook, Edits, Target
from torchfix_fx.engine import lifecycle
from torchfix_fx.isolation import dispatchers, frames
from torchfix_fx.isolation.overrides import Overrides
from torchfix_fx.recording import activities, places
from torchfix_fx.recording.activities import Activity
from torchfix_fx.recording.watchers import calls

FX = "torch.fx._symbolic_trace"
WORK = ("trace", "compile", "backward-compile", "export")
last_trace: Activity | None = None


def _stock_would_refuse_calls() -> bool:
    if "fx-tracing-flag" not in lifecycle.applied:
        return False
    # From torch 2.9 an export, and on 2.13 a compile, hides the flag behind another that is shared.
    return not (hasattr(sys.modules[FX], "is_fx_symbolic_tracing") and torch.compiler.is_compiling())


def _note_crossing(trace: Activity, other: Activity) -> None:
    if "fx-hooks" in lifecycle.applied:
        activities.note_overlap("fx-hooks", "kept a trace's hooks to itself", other, trace.place)
    else:
        message = "began a trace under another's hooks and flag,"
        stack = places.lines_of(frames.stack_of(other.thread))
        activities.note_overlap("crossed-traces", message, other, trace.place, other_stack=stack)


def _watch_trace(root: object) -> AroundHook:
    global last_trace
    outer = activities.own(*WORK)
    if outer is None:
        name = calls.name_of(root)
        trace = Activity("trace", f"tracing {name}", places.here(), name=name)
    else:
        trace = Activity("trace", f"tracing, as part of {outer.description}", outer.place)
    last_trace = trace
    is_outermost = not activities.own("trace")
    if is_outermost and (others := activities.of_others("trace")):
        _note_crossing(trace, others[0])

    def note_call() -> None:
        message = f"called compiled {calls.name_of_callee()}, which stock torch would have refused,"
        activities.note_overlap("fx-tracing-flag", message, trace)

    with activities.doing(trace, is_finding=outer is None):
        if is_outermost and _stock_would_refuse_calls():
            with calls.on_others_calls(note_call):
                yield
        else:
            yield


def _watch_export(mod: Any) -> AroundHook:
    modules = set(map(id, mod.modules())) if isinstance(mod, torch.nn.Module) else set()
    name = calls.name_of(mod)
    export = Activity("export", f"exporting {name}", places.here(), modules, name)
    with activities.doing(export, is_finding=not activities.own(*WORK)):
        yield


def hear_calls_outside_the_trace() -> AroundHook:
    """torch 2.5 runs a module on fake weights once before it traces, and so before FX has a dispatcher there."""
    if "fx-hooks" in lifecycle.applied and activities.own("export"):
        with Overrides(reach="nobody") as block:
            block.put(torch.nn.Module, "__call__", torch.nn.Module.__call__)
            yield


def _note_module_call(slot: dispatchers.Slot, module: object) -> None:
    """Hears the calls that pass an export's dispatcher for nn.Module.__call__."""
    if slot.name == "__call__" and module is not None:
        for export in activities.of_others("export"):
            if isinstance(export.subject, set) and id(module) in export.subject:
                message = f"called a {calls.name_of(module)} whose weights were fake"
                activities.note_overlap("called-during-export", message, export)


def _watch_flag_read() -> AroundHook:
    others = activities.of_others(
        "export", *(["compile"] if hasattr(torch.compiler, "_compile_session_context") else [])
    )
    if others and "compiling-flags" in lifecycle.applied and not activities.own(*WORK):
        message = "got False from is_compiling(), where stock torch would have said True,"
        activities.note_overlap("compiling-flags", message, others[0])
    yield


def apply(edits: Edits) -> None:
    edits.surround(sys.modules[FX].Tracer.trace)(_watch_trace)
    edits.surround(torch.export.export)(_watch_export)
    edits.surround(torch.compiler.is_compiling)(_watch_flag_read)
    edits.register(dispatchers.lenders, _note_module_call, first=True)  # One that answers ends the round.


TARGETS = [
    Target(f"{FX}:Tracer.trace"),
    Target("torch.export:export"),
    Target("torch.compiler:is_compiling", ""),
]
