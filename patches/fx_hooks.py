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

from torchfix_fx import stand_ins
from torchfix_fx.edits import Edits
from torchfix_fx.patch import Patch, Target
from torchfix_fx.stand_ins import Cover, Snapshot

MODULE = "torch.fx._symbolic_trace"


class _LendingCover(Cover):
    """Also lends the hooks to threads that the traced code calls with its proxies."""

    tracer: Any

    def patch(self) -> None:
        super().patch()
        stand_ins.lenders[id(self.tracer)] = (self.tracer, stand_ins.own.table)

    def revert(self) -> None:
        stand_ins.lenders.pop(id(self.tracer), None)
        super().revert()


def _symbolic_tracer_of(hook: Callable[..., Any]) -> Any:
    """The tracer that a module hook calls, unless it is make_fx's, which passes no proxies around."""
    names = getattr(getattr(hook, "__code__", None), "co_freevars", ())
    tracer = (
        hook.__closure__[names.index("self")].cell_contents if hook.__closure__ and "self" in names else None
    )
    return None if any(kind.__name__ == "PythonKeyTracer" for kind in type(tracer).__mro__) else tracer


def apply(edits: Edits) -> None:
    fx = sys.modules[MODULE]
    stock_check, stock_create, stock_patch_wrapped = (
        fx._autowrap_check,
        fx._create_wrapped_func,
        fx._patch_wrapped_functions,
    )
    recorders: dict[int, Callable[..., Any]] = {}
    edits.per_thread(fx, CURRENT_PATCHER=lambda: None)

    @edits.replace(fx._Patcher, "patch")
    def patch(patcher: Any, frame_dict: Any, name: str, new_fn: Any, deduplicate: bool = True) -> None:
        namespace = frame_dict.namespace if type(frame_dict) is Snapshot else frame_dict
        cover = Cover(namespace, name, stand_ins.as_seen_here(new_fn))
        patcher.patches_made.append(cover)
        cover.patch()

    @edits.replace(fx._Patcher, "patch_method")
    def patch_method(patcher: Any, cls: type, name: str, new_fn: Any, deduplicate: bool = True) -> None:
        cover = Cover(cls, name, new_fn)
        if name == "__call__" and (tracer := _symbolic_tracer_of(new_fn)) is not None:
            cover = _LendingCover(cls, name, new_fn)
            cover.tracer = tracer
        patcher.patches_made.append(cover)
        cover.patch()

    # Graphs must name the original. Reusing its stateless recorder pays for the covers' bookkeeping.
    @edits.replace(fx, "_create_wrapped_func")
    def create_wrapped_func(orig_fn: Any) -> Any:
        original = stand_ins.originals.get(id(orig_fn), orig_fn)
        if id(original) not in recorders:
            recorders[id(original)] = stock_create(original)
        return recorders[id(original)]

    @edits.replace(fx, "_autowrap_check")
    def autowrap_check(patcher: Any, frame_dict: Any, function_ids: set[int], **options: Any) -> None:
        if not patcher.visit_once(frame_dict):
            return
        # A tracer made during another thread's trace has noted the ids of stand-ins.
        misread = stand_ins.originals.keys() & function_ids
        function_ids = {*function_ids, *(id(stand_ins.originals[key]) for key in misread)}
        snapshot = Snapshot(frame_dict)
        patcher.visited.discard(id(snapshot))  # An earlier snapshot may have had this address.
        stock_check(patcher, snapshot, function_ids, **options)
        patcher.visited.discard(id(snapshot))

    @edits.replace(fx, "_patch_wrapped_functions")
    def patch_wrapped_functions(patcher: Any, **options: Any) -> None:
        with stand_ins.lock:  # It tests for a name and then reads it; another trace may remove it between.
            stock_patch_wrapped(patcher, **options)


PATCH = Patch(
    "fx-hooks",
    [
        Target(f"{MODULE}:CURRENT_PATCHER"),
        Target(f"{MODULE}:_new_patcher", ""),
        Target(f"{MODULE}:_maybe_revert_all_patches", "(patcher)?"),
        Target(f"{MODULE}:_Patcher.patch", "self, frame_dict, name, new_fn, deduplicate"),
        Target(f"{MODULE}:_Patcher.patch_method", "self, cls, name, new_fn, deduplicate"),
        Target(f"{MODULE}:_Patcher.visit_once", "self, thing"),
        Target(f"{MODULE}:_autowrap_check", "patcher, frame_dict, function_ids(, scan_importable)?"),
        Target(f"{MODULE}:_create_wrapped_func", "orig_fn"),
        Target(f"{MODULE}:_patch_wrapped_functions", "patcher(, aliases)?"),
        Target(f"{MODULE}:_find_proxy", "objects_to_search"),
    ],
    apply,
    requires=("autograd-thread",),
)
