"""Keeps one thread's fullgraph=True call from changing how other threads' calls run.

Symptom: "torch.compile with fullgraph=True found no compiled frames" from a warm function; code after a
    graph break silently runs eagerly while any other thread is inside a fullgraph call.
Cause: during such a call, Dynamo's C++ counts the frames that run compiled, and compiles no nested ones. It keeps
    the count and that rule for the whole process, so they take in other threads' calls.
Upstream: fixed in torch 2.15.
Remove: with support for torch 2.14.

That state can't be made per thread from Python. Once a second thread has made a compiled call it is left
unused, and this patch does its two jobs for each thread.

It reads frames by name, and the wording of Dynamo's reasons. That is no guess here: the fault is fixed upstream, so the
few releases that get this patch have all been read, and won't change.
"""

import sys
from typing import Any

from torchfix_fx.editing import AroundHook, Edits, Return, Target, for_the_program
from torchfix_fx.isolation import compiling_threads, frames
from torchfix_fx.patches.dynamo import cache_entries, python_rewinds

MODULE, CONVERT = "torch._dynamo.eval_frame", "torch._dynamo.convert_frame"
# A call sets the counter to START and later to OFF, and gets the value before.
START, OFF, SOME_FRAMES, NO_FRAMES = 0, -1, 1, 0
# After any other skip, a frame further in may have run compiled.
SKIPS_EVERY_FRAME = ("dispatch mode present", "tracing is disabled")


def apply(edits: Edits) -> None:
    eval_frame = sys.modules[MODULE]
    if hasattr(eval_frame, "set_fullgraph_compiled_frame_count"):
        _leave_counter_off(edits, eval_frame)
    else:
        _leave_override_off(edits, eval_frame)
    _skip_nested_frames(edits)


def _leave_override_off(edits: Edits, eval_frame: Any) -> None:
    stock_set, none = eval_frame.set_eval_frame_override, eval_frame._EvalFrameOverride.NONE
    edits.register(compiling_threads.on_second_thread, lambda: stock_set(none))

    @edits.replace(eval_frame, "set_eval_frame_override")
    def set_override(override: object) -> object:
        if not compiling_threads.more_than_one:
            compiling_threads.enter()
        return stock_set(none if compiling_threads.more_than_one else override)


def _leave_counter_off(edits: Edits, eval_frame: Any) -> None:
    stock_set = eval_frame.set_fullgraph_compiled_frame_count
    edits.register(compiling_threads.on_second_thread, lambda: stock_set(OFF))

    def compiled_nothing() -> bool:
        """Whether Dynamo is skipping every new frame, and has no code for the function that is being called."""
        reasons = getattr(eval_frame.dynamo_tls, "skip_reasons", None)
        if not reasons or not any(skip in reason for reason in reasons for skip in SKIPS_EVERY_FRAME):
            return False
        code = getattr(next(frames.callers()).f_locals.get("fn"), "__code__", None)
        # It only passes the call on.
        if code is None or sys.modules["torch._dynamo.trace_rules"].check(code):
            return False
        return not eval_frame._debug_get_cache_entry_list(code)

    @edits.replace(eval_frame, "set_fullgraph_compiled_frame_count")
    def set_count(count: int) -> object:
        if count == START and not compiling_threads.more_than_one:
            compiling_threads.enter()
        if not compiling_threads.more_than_one:
            return stock_set(count)
        if count == START:
            return OFF
        return NO_FRAMES if compiled_nothing() else SOME_FRAMES


def _refuse_nested_compile() -> None:
    raise RuntimeError("Dynamo: expected not to compile nested code in a call with fullgraph=True")


def is_below_compiled_code() -> bool:
    for frame in frames.callers():
        if frame.f_code in sys.modules["torch._dynamo.utils"].orig_code_map:
            return True
        if frame.f_code.co_name == "compile_wrapper" and frames.module_of(frame) == MODULE:
            break
    return False


def _skip_nested_frames(edits: Edits) -> None:
    """What a fullgraph call's compiled code calls, such as a hook or a logging function, runs as it is."""
    convert, dynamo = sys.modules[CONVERT], sys.modules["torch._dynamo"]

    # Such a frame comes here in every warm call, so it is answered before the compile lock.
    @edits.surround(convert.CatchErrorsWrapper.__call__, part="compile_lock")
    def skip(self: Any) -> AroundHook:
        if not (
            compiling_threads.more_than_one and vars(self).get("_one_graph") and is_below_compiled_code()
        ):
            return None
        if not dynamo.config.error_on_dynamo_callback_in_fullgraph_compiled_code:
            return Return(python_rewinds.skip_the_next(cache_entries.run_uncompiled()))
        if (yield).guarded_code is not None:
            for_the_program(_refuse_nested_compile)
        return None


TARGETS = [
    Target(f"{MODULE}:_debug_get_cache_entry_list"),
    Target(f"{MODULE}:set_eval_frame_override", until="2.12"),
    Target(f"{MODULE}:set_fullgraph_compiled_frame_count", since="2.12"),
    Target(f"{MODULE}:dynamo_tls.skip_reasons", since="2.13"),
    Target("torch._dynamo.utils:orig_code_map"),
    Target(f"{CONVERT}:CatchErrorsWrapper.__call__", "self, frame, cache_entry, frame_state"),
]
