"""Lets a thread call torch.compiler.reset() while others are inside compiled calls.

Symptom: a segmentation fault or a corrupt heap when one thread resets while another serves.
Cause: the reset frees cache entries that C++ is using on other threads.
Upstream: fixed in torch 2.16.
Remove: with support for torch 2.15.

If another thread is inside a call, the entries are invalidated, as torch does when a guarded object dies, and
not freed. The next reset that meets no such thread frees what is left of them.

Recording which threads are inside a call would slow every warm call. So this patch reads their stacks instead, and
keeps invalidated guards alive for a fixed time. Such inference is allowed here because the fault is fixed upstream:
the releases that get this patch have all been read, and won't change. When in doubt, it keeps an entry longer.
"""

import sys
import time
from collections import deque
from functools import partial
from types import CodeType
from typing import Any

from torchfix_fx.editing import AroundHook, Edits, Target
from torchfix_fx.isolation import blocks, compiling_threads, frames, threads
from torchfix_fx.native import thread_id
from torchfix_fx.patches.dynamo import cache_entries, second_thread

DYNAMO, EVAL_FRAME = "torch._dynamo", "torch._dynamo.eval_frame"
KEEP_SECONDS = 60.0  # How long a thread may still be evaluating the guards of an invalidated entry.


def _may_be_inside(stack: frames.Stack) -> bool:
    return not stack.is_whole or any(frames.module_of(frame) == EVAL_FRAME for frame in stack)


class _Reset:
    """Used under the compile lock."""

    def __init__(self) -> None:
        self.others_inside = False
        self.retired: deque[tuple[float, object]] = deque()

    def begin(self) -> None:
        stacks = frames.stacks() if compiling_threads.others() else {}
        self.others_inside = any(
            _may_be_inside(stack) for thread, stack in stacks.items() if thread != thread_id()
        )
        while self.retired and (not self.others_inside or self.retired[0][0] < time.monotonic()):
            self.retired.popleft()

    def clear(self, table: Any) -> None:
        if not self.others_inside:
            table.clear()

    def reset_code(self, code: CodeType) -> None:
        if not self.others_inside:
            return sys.modules[DYNAMO].reset_code(code)
        until = time.monotonic() + KEEP_SECONDS
        return self.retired.extend((until, manager) for manager in cache_entries.retire(code))


def _wait_for_the_reset() -> None:
    with compiling_threads.new_call_lock.hold(share="calls"):
        pass


def apply(edits: Edits) -> None:
    dynamo, reset, lock = sys.modules[DYNAMO], _Reset(), compiling_threads.new_call_lock

    def keep_new_calls_out() -> AroundHook:
        if blocks.own(lock):  # One of the two functions is calling the other, or we are alone.
            return None
        with threads.compile_lock(), lock.hold():  # Both functions begin by taking the first.
            try:
                second_thread.listen(_wait_for_the_reset)
                reset.begin()
                yield
            finally:
                reset.others_inside = False
                second_thread.stop_listening(_wait_for_the_reset)

    edits.surround(dynamo.reset)(keep_new_calls_out)
    edits.surround(dynamo.reset_code_caches)(keep_new_calls_out)
    edits.redirect(dynamo.reset_code_caches, {"reset_code": reset.reset_code})
    # A compile that has just ended may add its entry after the reset, and these have to know of it.
    tables = {
        "orig_code_map": dynamo.orig_code_map,
        "convert_frame.input_codes": dynamo.convert_frame.input_codes,
    }
    edits.redirect(
        dynamo.reset, {f"{name}.clear": partial(reset.clear, table) for name, table in tables.items()}
    )


TARGETS = [
    Target(f"{DYNAMO}:reset", ""),
    Target(f"{DYNAMO}:reset_code_caches", ""),
    Target(f"{DYNAMO}.guards:CheckFunctionManager.invalidate", "self, obj_str"),
    Target("torch:_C._dynamo.eval_frame.set_code_exec_strategy"),
    Target("torch:_C._dynamo.eval_frame._FrameExecStrategy"),
    Target("torch:_C._dynamo.eval_frame._FrameAction.DEFAULT"),
]
