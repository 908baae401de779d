"""Shows a trace's hooks on nn.Module, math and fx.wrap functions to the tracing thread alone.

Symptom: "module is not installed as a submodule" or a Proxy result in eager code; foreign or missing
    nodes in a graph; "CURRENT_PATCHER is None"; hooks that outlive overlapping traces.
Cause: FX's patcher replaces those attributes for the whole process, and is itself kept in a global.
Upstream: no report known.
Remove: when FX dispatches its hooks per thread.
"""

import sys
from collections.abc import Callable
from typing import Any

from torchfix_fx.editing.declaration import Target
from torchfix_fx.editing.edits import Edits
from torchfix_fx.editing.functions import mentions
from torchfix_fx.editing.hooks import Steps
from torchfix_fx.isolation import stand_ins
from torchfix_fx.isolation.stand_ins import Cover, seen
from torchfix_fx.patches.fx import lending

MODULE = "torch.fx._symbolic_trace"
EFFECTS = [
    "During a trace, puts stand-ins in place of nn.Module's __call__ and __getattr__, and of wrapped functions.",
    "During a trace, changes the class of the math module, which then answers each thread for itself.",
]
Namespace = dict[str, Any]


class _Snapshot(Namespace):
    """A namespace as this thread sees it, safe to walk while other traces add globals to it."""

    def __init__(self, namespace: Namespace) -> None:
        with stand_ins.lock:
            super().__init__(namespace)
            self.update({name: slot.seen() for name, slot in stand_ins.open_slots(namespace).items()})
        self.namespace = namespace


def _cover_global(namespace: Namespace, name: str, original: object, hook: object) -> Cover:
    return Cover(namespace.namespace if isinstance(namespace, _Snapshot) else namespace, name, hook)


def _cover_method(owner: type, name: str, original: object, hook: Callable[..., Any]) -> Cover:
    return lending.ModuleCallCover(owner, name, hook) if name == "__call__" else Cover(owner, name, hook)


def apply(edits: Edits) -> None:
    fx = sys.modules[MODULE]
    values = edits.per_thread(fx, CURRENT_PATCHER=lambda: None)
    # The patcher's logic stays. Only its records, which do the patching, are ours.
    edits.set(fx, "_PatchedFnSetItem", _cover_global)
    edits.set(fx, "_PatchedFnDel", _cover_global)
    edits.set(fx, "_PatchedFnSetAttr", _cover_method)
    edits.register(stand_ins.lenders, lending.lend)
    _look_through_stand_ins(edits, fx)

    @edits.surround(fx._new_patcher)
    def finish_cleanup() -> Steps:
        outer = values.CURRENT_PATCHER
        try:
            with stand_ins.finishing_cleanup():
                yield
        finally:
            values.CURRENT_PATCHER = outer


def _look_through_stand_ins(edits: Edits, fx: Any) -> None:
    """FX finds the functions to wrap by their ids, and has to put the real ones in its graphs."""
    stock_check, stock_create = fx._autowrap_check, fx._create_wrapped_func
    stock_patch_wrapped = fx._patch_wrapped_functions
    # Reusing math's recorders, which have no state, pays for the covers' bookkeeping.
    recorders: dict[int, object] = dict.fromkeys(map(id, filter(callable, stand_ins.MATH.values())))

    @edits.surround(fx.Tracer.__init__)
    def note_real_ids(self: Any, autowrap_modules: Any, autowrap_functions: Any) -> Steps:
        yield
        for function in autowrap_functions:
            self._autowrap_function_ids.add(id(seen(function)))
        for module in self._autowrap_search:
            slots = stand_ins.open_slots(vars(module)).copy()
            self._autowrap_function_ids.update(id(slots[name].seen()) for name in slots if name[0] != "_")

    @edits.replace(fx, "_create_wrapped_func")
    def create_wrapped_func(orig_fn: Any) -> Any:
        function = seen(orig_fn)
        if id(function) not in recorders:
            return stock_create(function)
        recorders[id(function)] = recorders[id(function)] or stock_create(function)
        return recorders[id(function)]

    @edits.replace(fx, "_autowrap_check")
    def autowrap_check(patcher: Any, frame_dict: Namespace, function_ids: set[int], **options: Any) -> None:
        if patcher.visit_once(frame_dict):
            snapshot = _Snapshot(frame_dict)
            patcher.visited.discard(id(snapshot))  # A dead namespace may have had this address.
            stock_check(patcher, snapshot, function_ids, **options)
            patcher.visited.discard(id(snapshot))

    if mentions(stock_patch_wrapped, "importable_fn_ids"):
        edits.redirect(stock_patch_wrapped, {"id": lambda function: id(seen(function))})

    @edits.replace(fx, "_patch_wrapped_functions")
    def patch_wrapped_functions(patcher: Any, **options: Any) -> None:
        with stand_ins.lock:  # It tests for a name and then reads it; another trace may remove it between.
            stock_patch_wrapped(patcher, **options)


TARGETS = [
    Target(f"{MODULE}:CURRENT_PATCHER"),
    Target(f"{MODULE}:_new_patcher", ""),
    Target(f"{MODULE}:_maybe_revert_all_patches", "(patcher)?"),
    Target(f"{MODULE}:_PatchedFnSetItem.revert", "self"),
    Target(f"{MODULE}:_PatchedFnDel.revert", "self"),
    Target(f"{MODULE}:_PatchedFnSetAttr.revert", "self"),
    Target(f"{MODULE}:_Patcher.patch", "self, frame_dict, name, new_fn, deduplicate"),
    Target(f"{MODULE}:_Patcher.patch_method", "self, cls, name, new_fn, deduplicate"),
    Target(f"{MODULE}:_Patcher.visit_once", "self, thing"),
    Target(f"{MODULE}:Tracer.__init__", "self, autowrap_modules, autowrap_functions.*"),
    Target(f"{MODULE}:_autowrap_check", "patcher, frame_dict, function_ids(, scan_importable)?"),
    Target(f"{MODULE}:_create_wrapped_func", "orig_fn"),
    Target(f"{MODULE}:_patch_wrapped_functions", "patcher(, aliases)?"),
    Target(f"{MODULE}:_find_proxy", "objects_to_search"),
]
