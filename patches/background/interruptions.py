"""What becomes of pending compiles at a fork, at exit, and when the cache of one function is freed.

On stock torch, a program with one thread never does any of these in the middle of a compile.

Locks: Dynamo's, across a fork.
"""

import atexit
import os
import sys
from contextlib import nullcontext
from types import CodeType

from torchfix_fx.editing import Edits, Target, for_the_program
from torchfix_fx.editing.edits import SET
from torchfix_fx.isolation import compiling_threads, forks
from torchfix_fx.patches.background.backlog import Backlog
from torchfix_fx.patches.dynamo import cache_entries

EVAL_FRAME = "torch._dynamo.eval_frame"


def _fork_between_compiles(edits: Edits, backlog: Backlog) -> None:
    """A child would inherit Inductor's half-finished state, and could never compile."""
    stock_fork = os.fork

    # A fork handler would come too late: filelock's runs first, and stops the compile that this waits for.
    @edits.replace(os, "fork")
    def fork() -> int:
        with compiling_threads.dynamo_lock.hold(patch=edits.patch) if backlog.pending else nullcontext():
            return for_the_program(stock_fork)

    edits.register(forks.after_fork, backlog.forget_all)


def _spare_entries_in_use(edits: Edits, backlog: Backlog) -> None:
    stock_reset = sys.modules[EVAL_FRAME].reset_code

    @edits.replace(sys.modules[EVAL_FRAME], "reset_code", everywhere=True)
    def reset_code(code: CodeType) -> None:
        # It can't wait for the job: a finalizer may call it, on any thread.
        if jobs := backlog.cancel_for(code):
            jobs[0].retired += cache_entries.retire(code)
        else:
            stock_reset(code)


def apply(edits: Edits, backlog: Backlog) -> None:
    if hasattr(os, "fork"):
        _fork_between_compiles(edits, backlog)
    _spare_entries_in_use(edits, backlog)
    atexit.register(backlog.close)
    edits.note("", SET, backlog.cancel_all)


TARGETS = [
    Target(f"{EVAL_FRAME}:reset_code"),
    Target("torch._dynamo.guards:CheckFunctionManager.invalidate", "self, obj_str"),
]
