"""Keeps a trace in the background from doing what is harmless only while the caller waits.

Dynamo doesn't only read the function that it traces. It really enters some of its `with` blocks, really calls some of
its functions, and looks at the gradient of each tensor. Job.meet refuses the objects that lead to more of the same.
"""

import sys
from collections.abc import Callable
from typing import Any

import torch

from torchfix_fx.editing import AroundHook, Edits, Return, Target
from torchfix_fx.editing.probe import resolve
from torchfix_fx.patches.background.job import NeedsCaller, is_the_programs, this_thread

VARIABLES, META = "torch._dynamo.variables", "torch._subclasses.meta_utils"
# Dynamo's functions that only the calling thread may run, each with the reason.
_FOR_THE_CALLER = {
    Target(f"{VARIABLES}.ctx_manager:SDPAKernelVariable.enter", "self, tx"): (
        "tracing its sdpa_kernel would switch the whole process"
    ),
    Target(f"{VARIABLES}.ctx_manager:CatchWarningsCtxManagerVariable.enter", "self, tx"): (
        "tracing its catch_warnings would switch the whole process"
    ),
}
_CONSTANT_RESULT = Target(f"{VARIABLES}.functions:invoke_and_store_as_constant", "tx, fn, .*")
_CALL_IN_THE_GRAPH = Target(
    f"{VARIABLES}.torch:TorchInGraphFunctionVariable.call_function", "self, tx, args, kwargs"
)


def _refusal(reason: str) -> Callable[[], AroundHook]:
    def refuse() -> AroundHook:
        if this_thread.job:
            raise NeedsCaller(reason)
        yield from ()

    return refuse


def _refuse_a_constant_result(fn: object) -> AroundHook:
    if this_thread.job and is_the_programs(fn):
        raise NeedsCaller("tracing it would call a function that is marked assume_constant_result")
    yield from ()


def _refuse_a_call_in_the_graph(self: Any) -> AroundHook:
    """Dynamo gets a marked method from its class, where Job.meet doesn't see it."""
    if this_thread.job:
        this_thread.job.meet("", self.value)
    yield from ()


def _pretend_there_is_no_gradient(t: object) -> AroundHook:
    """Reading `.grad` crashes if the program's zero_grad() frees it just then. Job.meet refuses code that uses it."""
    if this_thread.job and not isinstance(t, torch._subclasses.FakeTensor):
        return Return(None)
    yield from ()
    return None


def apply(edits: Edits) -> None:
    for target, reason in _FOR_THE_CALLER.items():
        edits.surround(resolve(target.path))(_refusal(reason))
    edits.surround(resolve(_CONSTANT_RESULT.path))(_refuse_a_constant_result)
    edits.surround(resolve(_CALL_IN_THE_GRAPH.path))(_refuse_a_call_in_the_graph)
    edits.surround(sys.modules[META].safe_grad)(_pretend_there_is_no_gradient)
    edits.surround(sys.modules[f"{VARIABLES}.builder"].safe_has_grad)(_pretend_there_is_no_gradient)


TARGETS = [
    *_FOR_THE_CALLER,
    _CONSTANT_RESULT,
    _CALL_IN_THE_GRAPH,
    Target(f"{META}:safe_grad", "t"),
    Target(f"{VARIABLES}.builder:safe_has_grad", "t"),
]
