"""Confines what an FX trace replaces (nn.Module's methods, math and fx.wrap functions) to that trace.

Symptom: "module is not installed as a submodule" or a Proxy result in eager code; foreign or missing
    nodes in a graph; "CURRENT_PATCHER is None"; hooks that outlive overlapping traces.
Cause: FX's patcher replaces those attributes for the whole process, and is itself kept in a global.
Upstream: no report known.
Remove: when FX keeps its hooks per thread.

FX's patcher is made per thread. Each hook that it would assign is kept with its trace, and a dispatcher takes the
function's place: a plain Python function that calls the hook for the tracing thread, and the original for any other.
The threads that a trace starts share some of its hooks; traces.py says which. FX tells functions apart by identity, so
wherever it compares or records one, it is given the function behind the dispatcher.
"""

import sys
from functools import partial
from typing import Any

from torchfix_fx.editing import AroundHook, Edits, Target, faults, mentions
from torchfix_fx.isolation import dispatchers, thread_values
from torchfix_fx.isolation.blocks import this_thread
from torchfix_fx.isolation.dispatchers import Owner, Slot, View, real_namespace, resolve
from torchfix_fx.native import overrides_lock
from torchfix_fx.patches.fx import traces
from torchfix_fx.patches.fx.traces import Trace

MODULE = "torch.fx._symbolic_trace"
RECORDS = ("_PatchedFnSetItem", "_PatchedFnDel", "_PatchedFnSetAttr")
EFFECTS = [
    "During a trace, puts dispatchers in place of nn.Module's __call__ and __getattr__, and of wrapped functions.",
    "During a trace, changes the class of the math module, so that each thread gets its own functions from it.",
]


class _Record:
    """Takes the place of the records with which FX's patcher puts each hook on and takes it off."""

    __slots__ = ("fields", "on_stock_record", "slot", "stock_kind", "trace")
    slot: Slot
    trace: Trace

    def __init__(self, stock_kind: type, owner: Owner, name: str, original: object, hook: object) -> None:
        self.stock_kind, self.fields = stock_kind, (real_namespace(owner), name, original, hook)

    def patch(self) -> None:
        owner, name, _, hook = self.fields
        try:
            self.slot = self.trace.put(owner, name, hook)
        except Exception as fault:
            if not faults.contain("fx-hooks", fault):
                raise
            self.on_stock_record = self.stock_kind(*self.fields)
            self.on_stock_record.patch()

    def revert(self) -> None:
        if hasattr(self, "on_stock_record"):
            return self.on_stock_record.revert()
        try:
            if hasattr(self, "slot"):
                self.trace.drop(self.slot)
            if not self.trace.values:
                self.trace.end()
        except Exception as fault:  # The end of the trace tries again.
            if not faults.contain("fx-hooks", fault):
                raise


class _Records(list[_Record]):
    """Those of one patcher, which are one block."""

    def __init__(self) -> None:
        self.trace = Trace()

    def append(self, record: _Record) -> None:
        record.trace = self.trace
        super().append(record)


def apply(edits: Edits) -> None:
    fx = sys.modules[MODULE]
    holder, stock_init = thread_values.per_thread(edits, TARGETS)[MODULE], fx._Patcher.__init__
    for record in RECORDS:
        edits.set(fx, record, partial(_Record, getattr(fx, record)))
    edits.register(dispatchers.lenders, traces.lend)
    _look_through_dispatchers(edits, fx)

    @edits.replace(fx._Patcher, "__init__")
    def init(self: Any, *args: Any, **kwargs: Any) -> None:
        stock_init(self, *args, **kwargs)
        self.patches_made = _Records()

    @edits.surround(fx._new_patcher)
    def finish_an_interrupted_cleanup() -> AroundHook:
        values, open_blocks = holder.values, this_thread.own
        outer, earlier = values.CURRENT_PATCHER, list(open_blocks)
        try:
            yield
        finally:
            values.CURRENT_PATCHER = outer
            for block in [block for block in open_blocks if type(block) is Trace and block not in earlier]:
                block.end()


def _look_through_dispatchers(edits: Edits, fx: Any) -> None:
    """FX finds the functions to wrap by their ids, and has to put the real ones in its graphs."""
    stock_check, stock_create = fx._autowrap_check, fx._create_wrapped_func
    stock_patch_wrapped = fx._patch_wrapped_functions
    # FX's wrappers of math have no state. Reusing them saves about the time that this patch adds.
    recorders: dict[int, object] = dict.fromkeys(map(id, filter(callable, dispatchers.MATH.values())))

    @edits.surround(fx.Tracer.__init__)
    def note_real_ids(self: Any, autowrap_functions: Any) -> AroundHook:
        yield
        self._autowrap_function_ids.update(id(resolve(function)) for function in autowrap_functions)
        for module in self._autowrap_search:
            public = (value for name, value in View(vars(module)).items() if name[:1] != "_")
            self._autowrap_function_ids.update(map(id, filter(callable, public)))

    @edits.replace(fx, "_create_wrapped_func")
    def create_wrapped_func(orig_fn: Any) -> Any:
        function = resolve(orig_fn)
        if id(function) not in recorders:
            return stock_create(function)
        recorders[id(function)] = recorders[id(function)] or stock_create(function)
        return recorders[id(function)]

    @edits.replace(fx, "_autowrap_check")
    def autowrap_check(
        patcher: Any, frame_dict: dict[str, Any], function_ids: set[int], **options: Any
    ) -> None:
        if patcher.visit_once(real_namespace(frame_dict)):
            view = View(frame_dict)
            patcher.visited.discard(id(view))  # A dict that has been freed may have had this id.
            stock_check(patcher, view, function_ids, **options)
            patcher.visited.discard(id(view))

    if mentions(stock_patch_wrapped, "importable_fn_ids"):
        edits.redirect(stock_patch_wrapped, {"id": lambda function: id(resolve(function))})

    @edits.replace(fx, "_patch_wrapped_functions")
    def patch_wrapped_functions(patcher: Any, **options: Any) -> None:
        with (
            overrides_lock
        ):  # torch's function tests for a name and then reads it; another trace may remove it between.
            stock_patch_wrapped(patcher, **options)


TARGETS = [
    Target(f"{MODULE}:CURRENT_PATCHER", idle=thread_values.none),
    Target(f"{MODULE}:TracerBase"),
    Target("torch.fx.experimental.proxy_tensor:PythonKeyTracer"),
    Target(f"{MODULE}:Tracer.trace"),
    Target(f"{MODULE}:_Patcher.revert_all_patches"),
    Target(f"{MODULE}:_Patcher.reapply_all_patches"),
    Target(f"{MODULE}:_new_patcher", ""),
    Target(f"{MODULE}:_maybe_revert_all_patches", "(patcher)?"),
    *(Target(f"{MODULE}:{record}.{method}", "self") for record in RECORDS for method in ("patch", "revert")),
    Target(f"{MODULE}:_Patcher.patch", "self, frame_dict, name, new_fn, deduplicate"),
    Target(f"{MODULE}:_Patcher.patch_method", "self, cls, name, new_fn, deduplicate"),
    Target(f"{MODULE}:_Patcher.visit_once", "self, thing"),
    Target(f"{MODULE}:Tracer.__init__", "self, autowrap_modules, autowrap_functions.*"),
    Target(f"{MODULE}:_autowrap_check", "patcher, frame_dict, function_ids(, scan_importable)?"),
    Target(f"{MODULE}:_create_wrapped_func", "orig_fn"),
    Target(f"{MODULE}:_patch_wrapped_functions", "patcher(, aliases)?"),
    Target(f"{MODULE}:_find_proxy", "objects_to_search"),
]
