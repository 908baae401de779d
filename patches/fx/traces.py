"""The block of an FX trace, and which calls of other threads belong to it.

Guarantees: a symbolic trace's helper gets its hooks for math, for the traced module and for calls with its
    proxies. Any other thread gets them only for a call of the traced module, or of a wrapped function, that has
    those proxies. No thread gets them while it compiles. make_fx passes no proxies around, and lends nothing.
Locks: the mutex, for the table of traces.
Not handled: another thread computes with the real weights. If it then adds its result to the graph, a warning says so.
"""

from __future__ import annotations

import sys
from contextlib import suppress
from typing import Any

from torchfix_fx.isolation import compiling_threads, frames
from torchfix_fx.isolation.blocks import this_thread
from torchfix_fx.isolation.dispatchers import MATH, Owner, Slot
from torchfix_fx.isolation.overrides import Overrides
from torchfix_fx.log import warn_once
from torchfix_fx.native import mutex, thread_id

FX = "torch.fx._symbolic_trace"
_symbolic: dict[int, Trace] = {}  # By the tracer's id.


class Trace(Overrides):
    """The hooks of one of FX's patchers."""

    only_lends = True  # Its helpers don't simply see them: `lend` decides.
    tracer: Any = None
    module_ids = frozenset[int]()  # Hashing a module could run the user's code.
    # The threads that are no helpers, and have read the traced module's attributes.
    outsiders = frozenset[int]()

    def put(self, owner: Owner, name: str, replacement: object) -> Slot:
        if name == "__call__" and (tracer := _symbolic_tracer_of(replacement)) is not None:
            self.module_ids = frozenset(map(id, getattr(tracer, "submodule_paths", None) or ()))
            self.tracer, _symbolic[id(tracer)] = tracer, self
        return super().put(owner, name, replacement)

    def end(self) -> None:
        with mutex:
            if _symbolic.get(id(self.tracer)) is self:
                del _symbolic[id(self.tracer)]
            if self.outsiders:
                vars(self.tracer).pop("create_arg", None)
            self.tracer, self.outsiders = None, frozenset()
        super().end()

    def traces(self, module: object) -> bool:
        return id(module) in self.module_ids

    def note_outsider(self) -> None:
        """Most are serving the module meanwhile. One that goes on to add a tensor to the graph was working for it."""

        def create_arg(value: object) -> object:
            if thread_id() in self.outsiders and type(value) is sys.modules["torch"].Tensor:
                warn_once(
                    f"the thread {frames.name_of(thread_id())!r} put a constant into another thread's symbolic trace, "
                    "perhaps made from the module's weights. Start that thread inside the trace, or use an executor."
                )
            return type(tracer).create_arg(tracer, value)

        with mutex:
            if (tracer := self.tracer) is not None and (self.outsiders or "create_arg" not in vars(tracer)):
                self.outsiders |= {thread_id()}
                tracer.create_arg = create_arg


def _symbolic_tracer_of(hook: Any) -> Any:
    """The tracer that a hook closes over. torch_geometric, for one, uses the patcher with a hook of its own."""
    of_make_fx = sys.modules["torch.fx.experimental.proxy_tensor"].PythonKeyTracer
    for cell in getattr(hook, "__closure__", None) or ():
        with suppress(ValueError):  # The cell is empty.
            if issubclass(kind := type(cell.cell_contents), sys.modules[FX].TracerBase):
                return None if issubclass(kind, of_make_fx) else cell.cell_contents
    return None


def lend(slot: Slot, instance: object) -> Any:
    """What a thread with no override of this slot should call, or None for the original."""
    if not _symbolic or compiling_threads.is_compiling_here():
        return None
    helped = [block for block in reversed(this_thread.helped) if type(block) is Trace and block.tracer]
    for trace in helped:
        if (slot.owner is MATH or trace.traces(instance)) and (hook := trace.values.get(slot)) is not None:
            return hook
    tracing_it = [trace for trace in list(_symbolic.values()) if trace.traces(instance)]
    for trace in tracing_it:
        if thread_id() not in trace.outsiders:
            trace.note_outsider()
    is_method = isinstance(slot.owner, type)
    if slot.owner is MATH or (is_method and not (slot.name == "__call__" and (helped or tracing_it))):
        return None

    def call(*args: Any, **kwargs: Any) -> Any:
        proxy = sys.modules[FX]._find_proxy(args, kwargs)
        if proxy is None or (trace := _symbolic.get(id(proxy.tracer))) is None:
            return slot.resolve()(*args, **kwargs)
        try:
            this_thread.own.append(trace)  # For this call, the thread is part of the trace.
            return slot.resolve()(*args, **kwargs)
        finally:
            with suppress(ValueError):
                this_thread.own.remove(trace)

    return call
