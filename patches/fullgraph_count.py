"""Keeps one thread's fullgraph=True call from changing how other threads' calls run.

Symptom: "torch.compile with fullgraph=True found no compiled frames" from a warm function; code after a
    graph break silently runs eagerly while any other thread is inside a fullgraph call.
Cause: for the length of such a call, C++ counts frames and skips nested ones, for the whole process.
Upstream: fixed in torch 2.15.
Remove: with support for torch 2.14.

That state can't be made per thread from Python, so it is only used while the program has one thread.
"""

import _thread
import sys
from types import SimpleNamespace
from typing import Any

from torchfix_fx.edits import Edits
from torchfix_fx.patch import Patch, Target

MODULE = "torch._dynamo.eval_frame"
_other_threads = _thread._count  # These wrappers run on every fullgraph call, and this takes 30 ns.


def apply(edits: Edits) -> None:
    eval_frame = sys.modules[MODULE]
    if hasattr(eval_frame, "set_fullgraph_compiled_frame_count"):
        _patch_counter(edits, eval_frame)
    else:
        _patch_override(edits, eval_frame)


def _patch_override(edits: Edits, eval_frame: Any) -> None:
    stock_override, none = eval_frame._get_eval_frame_override, eval_frame._EvalFrameOverride.NONE

    @edits.replace(eval_frame, "_get_eval_frame_override")
    def get_override() -> Any:
        return none if _other_threads() else stock_override()


def _patch_counter(edits: Edits, eval_frame: Any) -> None:
    stock_set = eval_frame.set_fullgraph_compiled_frame_count
    own = (
        eval_frame.dynamo_tls if hasattr(eval_frame, "get_skip_reasons") else SimpleNamespace(skip_reasons=())
    )
    counting_thread = None
    stock_set(-1)  # A call that is under way will end through the wrapper, which leaves the counter alone.

    def has_no_compiled_code(function: Any) -> bool:
        code = getattr(function, "__code__", None)
        forwards_to_module = getattr(code, "co_name", "_call_impl").endswith("_call_impl")
        return not forwards_to_module and not eval_frame._debug_get_cache_entry_list(code)

    # A call passes 0 to start counting and -1 to stop, and gets the count before.
    @edits.replace(eval_frame, "set_fullgraph_compiled_frame_count")
    def set_count(count: int) -> Any:
        nonlocal counting_thread
        if count == 0:
            if _other_threads():
                return -1
            counting_thread = _thread.get_ident()
        elif counting_thread and counting_thread == _thread.get_ident():
            counting_thread = None
        elif own.skip_reasons and has_no_compiled_code(sys._getframe(1).f_locals.get("fn")):
            return 0
        else:
            return 1
        return stock_set(count)


PATCH = Patch(
    "fullgraph-count",
    [
        Target(f"{MODULE}:_debug_get_cache_entry_list"),
        Target(f"{MODULE}:_get_eval_frame_override", "", until="2.12"),
        Target(f"{MODULE}:set_fullgraph_compiled_frame_count", since="2.12"),
        Target(f"{MODULE}:dynamo_tls.skip_reasons", since="2.13"),
    ],
    apply,
    since="2.11",
    until="2.15",
)
